#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --gpus=2
#SBATCH --mem-per-cpu=100

# Each step waits for the other, so they must run side by side.
for name in a b; do
    srun --exact -n1 --gpus=1 sh -c "echo \$CUDA_VISIBLE_DEVICES >$name.gpu; until [ -s a.gpu -a -s b.gpu ]; do sleep 0.1; done" &
done
wait
sort a.gpu b.gpu
rm a.gpu b.gpu
