"""The stand-ins of `pq as-slurm`: a module for each of Slurm's commands, after Slurm 24.11."""
