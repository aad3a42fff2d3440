#!/bin/bash
# Runs a job in the Apptainer image, and requeues it at the time limit:
#   sbatch slurm_container.sbatch ergonet.sif job.toml results
# Apptainer mounts the home and working directories; list any others in APPTAINER_BIND.
#SBATCH --job-name=ergonet
#SBATCH --ntasks=16
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
# Slurm signals the ranks that srun started. With "B:" it would signal only this script.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Without --mpi=pmix the ranks cannot initialise MPI together.
srun --mpi=pmix --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    apptainer exec "${1:?the image}" \
    ergonet run "${2:?the job file}" --out "${3:?the output directory}"
status=$?

# Exit status 75 is a clean stop. The restart limit ends a job with a task that never fits the time limit.
if ((status == 75)); then
    echo "Stopped with points left; submitting the same command again resumes."
    ((${SLURM_RESTART_COUNT:-0} < 10)) && scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
