"""A trained model and its checkpoint file. Opening one does not import Lightning."""
