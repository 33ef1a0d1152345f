"""Files, the console, argument validation and the user's code. Nothing here knows about faces."""
