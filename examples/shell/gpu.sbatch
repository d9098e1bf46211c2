#!/bin/bash
#SBATCH --job-name=train
#SBATCH --partition=gpu
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
#SBATCH --mem=4G
#SBATCH --time=0-00:10
#SBATCH --output=%x-%j.out

echo "on $(hostname) with $SLURM_CPUS_PER_TASK CPUs and GPUs $CUDA_VISIBLE_DEVICES"
srun sh -c 'echo "process $SLURM_PROCID of $SLURM_NTASKS sees GPUs $CUDA_VISIBLE_DEVICES"'
