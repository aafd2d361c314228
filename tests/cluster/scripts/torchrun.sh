#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-task=2
#SBATCH --cpus-per-task=4
#SBATCH --output=old.log
#SBATCH --export=ALL,STAGE=warmup
#SBATCH --input=inputs.txt

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
read -r first
echo "$first $STAGE"
srun bash -c 'echo torchrun --nnodes $SLURM_NNODES --node-rank $SLURM_PROCID --nproc-per-node $SLURM_GPUS_ON_NODE "$@"' \
    bash --master-addr "${nodes[0]}"
