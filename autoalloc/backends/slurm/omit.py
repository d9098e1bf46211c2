"""The options of pq's own that a queue can do without."""

OMISSIBLE = (
    *("gres", "gpus-per-node", "mem", "exclusive", "cpus-per-task", "ntasks-per-node"),
    *("threads-per-core", "time-min", "exclude", "export", "chdir", "no-requeue", "no-kill"),
    *("ignore-pbs", "parsable"),
)

# The batch script sets these, and the srun wrapper reads them.
OMITTED = "SLURM_PQ_OMIT"
GPUS_OF_STEPS = "SLURM_PQ_STEP_GPUS"  # the option by which a step gets the job's GPUs
