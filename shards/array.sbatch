#!/bin/bash
# One recipe on 32 nodes of 8 GPUs. From the checkout:  sbatch shards/array.sbatch job.yaml
# Submit it again after any failure or time limit. It does only what is missing.
#SBATCH --job-name=wdsproc
#SBATCH --array=0-31
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue

exec .venv/bin/wdsproc run "$1" --part auto --scratch "${TMPDIR:-/tmp}"
