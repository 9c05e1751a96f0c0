#!/usr/bin/env bash
# From the repository's root, in an environment that has slidefree:
#   sbatch training_scripts/launch/slurm.sbatch -m slidefree train simpler --data tiles --out encoder --recipe paper
# A job that is requeued or submitted again resumes from its last checkpoint. --out must be on shared storage.
#SBATCH --job-name=slidefree
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=48:00:00
#SBATCH --requeue
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export FIRST_HOST=${hosts%%$'\n'*}
# In single quotes, so that each node fills in its own rank.
srun --kill-on-bad-exit bash -c 'accelerate launch \
    --config_file training_scripts/launch/four_gpus.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_HOST" --main_process_port 29500 \
    "$@"' launch "$@"
