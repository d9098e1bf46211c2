# Two workers on this machine, which stand for two nodes.
queues:
  pair: {backend: local, nodes: 2, cpus: 4, max_allocations: 1}
