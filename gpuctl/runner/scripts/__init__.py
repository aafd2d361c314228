"""Runs the script of a `submit --script`, and stands in for the commands of Slurm that such scripts call."""
