#!/bin/bash
# Build the program first: mpicc -fopenmp hybrid.c -o hybrid
#SBATCH -J hybrid
#SBATCH -p cpu
#SBATCH -C mc
#SBATCH -N 2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH -t 00:10:00
#SBATCH -o %x-%j.out

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
mpirun --bind-to none ./hybrid
