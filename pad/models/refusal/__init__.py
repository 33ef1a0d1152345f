"""The checks by which a model refuses to score an input."""
