"""Reading a command line that is unfinished or wrong: for Tab, for hints, and to see whether JSON is wanted."""
