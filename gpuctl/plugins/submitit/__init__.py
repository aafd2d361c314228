"""`submitit.AutoExecutor(cluster="gpud")`.

submitit loads executor.py and environment.py in every program that uses it, so they import the rest only when needed.
"""
