#!/bin/bash
# Solves one network on four GPUs, and requeues the job at the time limit. With an environment that
# has the extras cuda and mpi on the PATH:
#   sbatch slurm_gpu.sbatch weights.npy result.h5 --beta 1.5
#SBATCH --job-name=ergonet
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

weights=${1:?the weights file}
output=${2:?the results file}
srun --mpi=pmix ergonet solve "$weights" --device cuda \
    --out "$output" --checkpoint "$output.checkpoint" "${@:3}"
status=$?

# Exit status 75 is a clean stop, with a checkpoint.
if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < 10)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
