#!/bin/sh
#SBATCH -a 0,2,5-6
#SBATCH -n 1
#SBATCH -D logs

echo "task $SLURM_ARRAY_TASK_ID of $SLURM_JOB_NAME in $PWD, from $SLURM_SUBMIT_DIR, with GPUs [$CUDA_VISIBLE_DEVICES]"
srun echo "$SLURM_NTASKS"
