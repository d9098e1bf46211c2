"""Options that a script carries in `#PQ`, `#SBATCH` and `#PBS` lines."""
