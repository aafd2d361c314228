"""`--on`: the same verbs on other hosts, and on Slurm.

    gpuctl ── ssh ── gpuctl agent ── that host's gpud        hosts.py, running.py | agent.py, relay.py
    gpuctl ── ssh ── bash ── sbatch, srun, squeue            slurm/

Either kind of peer answers `call` in the daemon's shapes, so the views and most verbs need not know of them.
"""
