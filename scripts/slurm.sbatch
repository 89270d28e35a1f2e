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

# A requeued job keeps its id, so it finds its folder and resumes.
srun --kill-on-bad-exit=1 tdtrain train trainer=ddp "out=outputs/slurm-$SLURM_JOB_ID" "$@"
status=$?

# 143: it saved on the signal that comes two minutes before the time limit. SLURM requeues pre-emptions itself.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
