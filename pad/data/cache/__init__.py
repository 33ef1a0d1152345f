"""Work on each file that is done once, and shared by all runs."""
