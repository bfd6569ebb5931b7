#!/usr/bin/env bash
# Usage: [KEEL=path/to/keel] sbatch [--nodes=N] slurm.sh RECIPE [key=value ...]
# Five minutes before the time limit, SIGUSR1 makes Keel save and stop. Submit the same line again to carry on.
#SBATCH --job-name=keel
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
set -euo pipefail

# Some versions of srun do not inherit the job's --cpus-per-task.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "${KEEL:-keel}" train "$@"
