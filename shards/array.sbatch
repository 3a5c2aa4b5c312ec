#!/bin/bash
# This script runs one recipe on 32 nodes with 8 GPUs each. Adjust the lines below to your cluster, and submit it
# from the checkout:  sbatch shards/array.sbatch job.yaml
# After a failure or a time limit, submit it again. It then does only what is missing.
#SBATCH --job-name=wdsproc
#SBATCH --array=0-31
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue

exec .venv/bin/wdsproc run "$1" --part auto --scratch "${TMPDIR:-/tmp}"
