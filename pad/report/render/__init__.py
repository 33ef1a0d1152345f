"""Tables, plots and pages in each output format."""
