#!/bin/bash
#SBATCH --job-name=primes
#SBATCH --partition=cpu
#SBATCH --array=1-7:2%2
#SBATCH --time=5
#SBATCH --mem-per-cpu=500
#SBATCH --output=%x-%A_%a.out

cd "$SLURM_SUBMIT_DIR" || exit
limit=$((SLURM_ARRAY_TASK_ID * 1000))
echo "$SLURM_JOB_NAME: task $SLURM_ARRAY_TASK_ID, one of $SLURM_ARRAY_TASK_COUNT" >&2
echo "$(seq 2 $limit | factor | awk 'NF == 2' | wc -l) primes up to $limit"
