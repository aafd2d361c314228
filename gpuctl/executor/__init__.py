"""`gpuctl.Executor`: Python calls as jobs. interface.py has the public classes."""
