#!/bin/bash
# Runs one MPI program in three shapes. It needs a queue with two nodes of at least four CPUs;
# to pretend that this machine is one: pq alloc load queues.yaml
set -e
cd "$(dirname "$0")"
mpicc -O2 -fopenmp pi.c -o pi

pq run --ranks-per-node 2 mpirun ./pi                      # part of one node
pq run --nodes 2 --cpus 2 mpirun ./pi                      # a rank per CPU
pq run --nodes 2 --cpus 4 --ranks-per-node 2 mpirun ./pi   # MPI and OpenMP
