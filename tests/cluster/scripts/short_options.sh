#!/bin/bash -l

# Directives may have comments and blank lines between them.
#SBATCH -J "two words"
#SBATCH -N 1 -c3
#SBATCH -G a100:2

#SBATCH -t 1-12
#SBATCH --mem 2gb
#SBATCH -o logs/%x-%u-%N-%j.out
#SBATCH -e logs/100%%-%6j.err
##SBATCH --array=0-9
# SBATCH --mem=7G

cd "$SLURM_SUBMIT_DIR"
#SBATCH --time=1
echo "$SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE $SLURM_GPUS_ON_NODE" >"result-$SLURM_JOB_ID.txt"
srun echo out
echo err >&2
exit 3
