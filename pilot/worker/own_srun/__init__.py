"""srun for a job of `pq as-slurm` that runs outside Slurm.

The `launcher` plans a step as the wrapper does. On each of its nodes it starts one `node` process,
through the agent if need be, which starts the ranks and passes on their input, output and ends.
Like the wrappers, these import no library.
"""
