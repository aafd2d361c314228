#!/bin/bash
#SBATCH --job-name=train         # a short name for the job
#SBATCH --nodes=1                # node count
#SBATCH --ntasks=1               # total number of tasks
#SBATCH --cpus-per-task=2        # cores per task
#SBATCH --mem-per-cpu=500M       # memory per core
#SBATCH --gres=gpu:1             # GPUs per node
#SBATCH --time=00:05:30          # limit (HH:MM:SS)
#SBATCH --mail-type=begin,end
#SBATCH --partition=main

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
echo "$SLURM_JOB_NAME is job $SLURM_JOB_ID on $SLURM_JOB_NODELIST, in $PWD"
echo "$SLURM_NTASKS task, $OMP_NUM_THREADS threads, $SLURM_MEM_PER_CPU MB each, $SLURM_GPUS_ON_NODE GPU" >&2
printf '[%s]' "$@"
srun printenv SLURM_PROCID
