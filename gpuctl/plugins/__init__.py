"""What lets other tools run their trials as jobs. docs/launchers.md describes each."""
