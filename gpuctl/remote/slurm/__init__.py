"""Slurm as a target. Only bash and Slurm's own commands are needed where it runs."""
