# A site with a CPU and a GPU partition. See what pq would submit: pq alloc check slurm.yaml
defaults:
  backend: slurm
  cpus: 8
  walltime: 2h

queues:
  # Single-node tasks.
  cpu:
    partition: cpu
    constraint: mc

  # A 2-node task buys 2 nodes, and a 3-node or 4-node task buys 4.
  mpi:
    partition: cpu
    nodes: [2, 4]
    max_allocations: 2
    backfill: true  # small tasks may use what the MPI tasks leave idle

  gpu:
    partition: gpu
    nodes: [1, 2]
    gpus: 4
    tags: [a100]
    resources: {scratch_gb: 500}
    walltime: 1h
    budget: 200  # node-hours
    setup: |
      export NCCL_DEBUG=WARN
      ulimit -c 0
