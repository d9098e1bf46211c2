# Two queues on this machine, so that the example runs without a cluster.
defaults:
  backend: local
  cpus: 2
  max_allocations: 1

queues:
  small: {mem: 300M}
  large: {mem: 1G}

server:
  host: 127.0.0.1
