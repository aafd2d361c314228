#!/bin/bash
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:a100:4
#SBATCH --cpus-per-task=2
#SBATCH --mem=1000
#SBATCH --signal=SIGUSR1@90
#SBATCH --time=2:00:00

echo "world of $((SLURM_NNODES * SLURM_NTASKS_PER_NODE))"
srun --output=rank-%t.txt sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $CUDA_VISIBLE_DEVICES'
srun --label --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort
srun -n 2 sh -c 'exit $((SLURM_PROCID + 4))' 2>/dev/null
echo "status $?"
