# A PBS site. `partition` is PBS's queue, and `constraint` joins each chunk of the select statement.
defaults:
  backend: pbs
  account: my-project
  walltime: 1h

queues:
  cpu:
    partition: workq
    constraint: arch=linux
    nodes: [1, 2]
    cpus: 4

  gpu:
    partition: gpuq
    cpus: 4
    gpus: 2
    max_allocations: 2  # the site's limit of jobs per user
