#!/bin/bash
# With tdtrain's environment active: sbatch scripts/slurm.sbatch model=axial task=cumsum
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append

# Submitted from inside another job, this one has inherited that job's binding, memory and terminal.
unset "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_PER_@}" "${!SLURM_STEP@}" "${!SLURM_PTY@}"

# A requeued job keeps its id, so it finds its folder and resumes.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    tdtrain train trainer=ddp "out=outputs/slurm-$SLURM_JOB_ID" "$@"
status=$?

# 143: it saved on a signal. If the job is still running, that was the warning of the time limit, and not a
# cancellation, or a pre-emption that SLURM requeues itself.
if [ "$status" -eq 143 ] && [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
