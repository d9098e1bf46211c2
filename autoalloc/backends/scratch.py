"""The variables in which sites name a batch job's scratch folder. A queue can add others."""

SCRATCH_VARIABLES = ("TMPDIR", "SLURM_TMPDIR", "LOCAL_SCRATCH", "SCRATCHDIR", "PBS_JOBFS")
