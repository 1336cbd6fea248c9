"""Starts stages: local ranks, SLURM jobs, containers."""
