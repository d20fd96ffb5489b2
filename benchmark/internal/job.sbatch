#!/usr/bin/env bash
# One task of a job array: runs its line of the file named in $1. A requeued task runs the line again, which resumes.
# launch.py passes the default CPU and memory requests, because Slurm rejects them beside some alternatives.
#SBATCH --job-name=crafter
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export THREAD_COUNT=${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-1}} # --cpus-per-gpu sets only the second
eval "exec $(sed -n "${SLURM_ARRAY_TASK_ID}p" "$1")"
