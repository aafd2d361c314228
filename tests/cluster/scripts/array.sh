#!/usr/bin/env bash
#SBATCH --array=1-7:3%2
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=2
#SBATCH --mem-per-gpu=1G
#SBATCH --time=10
#SBATCH --output=logs/array_%A_%3a.out
#SBATCH --open-mode=append
set -euo pipefail

line=$(sed -n "${SLURM_ARRAY_TASK_ID}p" inputs.txt)
echo "$SLURM_ARRAY_JOB_ID: $line of $SLURM_ARRAY_TASK_COUNT, $SLURM_ARRAY_TASK_MIN to $SLURM_ARRAY_TASK_MAX by $SLURM_ARRAY_TASK_STEP"
