"""Each verb as typer sees it: its arguments, its options and its help. app.py puts them together."""
