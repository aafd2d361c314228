"""`submit --script`: reads a batch script, and turns its #GPUD and #SBATCH lines into ordinary options.

The daemon knows nothing of scripts. The copy travels in the job's payload, and gpuctl/runner/scripts runs it.
"""
