# Two "nodes" on this machine: the local backend starts a worker process for each.
queues:
  pair:
    backend: local
    nodes: 2
    cpus: 2

server:
  host: 127.0.0.1
