"""What runs inside a job that has a snapshot. Each snapshot has a copy of this folder, the package `_gpud_snapshot`.

It runs in the job's own Python, from 3.7 on, which need not have gpuctl. So its imports are relative, and of the
standard library it loads little that Python has not loaded already.
"""
