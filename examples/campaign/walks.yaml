# 30 simulations, an analysis for each, and a gather. In this folder: pq submit --file walks.yaml
.common: &common
  time: 5m
  stdout: results/logs/{name}.{task}.log
  stderr: results/logs/{name}.{task}.log

simulate:
  <<: *common
  command: python3 simulate.py {task}
  array: 1-30
  mem: 100M,500M  # the few large cases run again with the second value

analyse:
  <<: *common
  command: python3 analyse.py {task}
  array: 1-30
  after_each: simulate  # case 7 is analysed as soon as case 7 is simulated
  mem: 100M

gather:
  <<: *common
  command: python3 gather.py
  after: analyse
  mem: 100M
