defaults:
  - _self_
  - override hydra/launcher: pq

rate: 0.1
gpus: 0

hydra:
  launcher:
    gpus_per_task: ${gpus}  # read for each run, so a sweep can vary it
    time_per_task: 5m
