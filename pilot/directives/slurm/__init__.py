"""`#SBATCH` lines and `SBATCH_*` variables, as sbatch reads them."""

from pilot.directives.slurm.reader import read_needs

__all__ = ["read_needs"]
