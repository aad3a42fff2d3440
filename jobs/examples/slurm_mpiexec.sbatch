#!/bin/bash
# As slurm.sbatch, for a Slurm without PMIx. With Ergonet's environment on the PATH:
#   sbatch slurm_mpiexec.sbatch job.toml results
#SBATCH --job-name=ergonet
#SBATCH --ntasks=16
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
# Slurm does not start these ranks, so "B:" signals this script, which forwards it to mpiexec.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

: "${1:?the job file}" "${2:?the output directory}"
mpiexec -n "$SLURM_NTASKS" --bind-to none ergonet run "$1" --out "$2" &
launcher=$!
trap 'signalled=1; kill -USR1 "$launcher"' USR1

# Bash runs a trap immediately only during a wait, which the signal then interrupts.
signalled=1
while ((signalled)); do
    signalled=0
    wait "$launcher"
    status=$?
done

# Exit status 75 is a clean stop. The restart limit ends a job with a task that never fits the time limit.
if ((status == 75)); then
    echo "Stopped with points left; submitting the same command again resumes."
    ((${SLURM_RESTART_COUNT:-0} < 10)) && scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
