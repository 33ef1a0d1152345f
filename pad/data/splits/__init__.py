"""Assignment of participants to training, validation and test."""
