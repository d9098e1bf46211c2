#!/bin/sh
echo "Job $PQ_JOB_ID has $PQ_NUM_NODES nodes of queue $PQ_ALLOC, with $PQ_CPUS CPUs on each."
echo "Its hostfile has a line for each of the $PQ_NUM_RANKS ranks that mpirun would start:"
cat "$PQ_HOSTFILE"
