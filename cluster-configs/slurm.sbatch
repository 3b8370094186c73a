#!/bin/bash
#SBATCH --job-name=partita
#SBATCH --nodes=4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# On nodes with GPUs, remove one # from the next line.
##SBATCH --gpus-per-node=1
# Keeps the allocation when a node fails, so that the other ranks can take over.
#SBATCH --no-kill

# Partita calls srun itself, once for each rank.
exec partita launch slurm.toml
