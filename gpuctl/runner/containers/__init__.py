"""The stand-ins that keep a job's containers in the job.

bin/NAME/NAME is on a job's PATH, ahead of the real program of that name. It runs start.py, which changes the arguments
and then becomes the real program, as the job's owner. A running job uses these files by name, so they must not move.
"""
