"""Tables, plots and pages, from the files of a run or a sweep."""
