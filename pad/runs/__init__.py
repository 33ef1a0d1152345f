"""A run's directory, its score files, and the rates that are computed from them."""
