#!/usr/bin/env bash
# Run a command beside a private SLURM of one node: scripts/with_slurm.sh pytest -m slurm
#
# It needs root, and Debian's slurm-wlm, munge and iproute2. The daemons get namespaces of their own, with no
# network but loopback. So they cannot meet another SLURM, and they alone end when the command does.
set -euo pipefail

if [ -z "${TDTRAIN_PRIVATE_SLURM:-}" ]; then
    for program in unshare ip munged mungekey slurmctld slurmd; do
        command -v "$program" > /dev/null || { echo "$program is missing. See the top of $0." >&2; exit 2; }
    done
    TDTRAIN_PRIVATE_SLURM=$(mktemp -d)
    export TDTRAIN_PRIVATE_SLURM
    trap 'rm -rf "$TDTRAIN_PRIVATE_SLURM"' EXIT
    unshare --net --mount --pid --fork --mount-proc --kill-child "$0" "$@"
    exit
fi

state=$TDTRAIN_PRIVATE_SLURM
unset "${!SLURM_@}" "${!SBATCH_@}"
export SLURM_CONF=$state/slurm.conf
ip link set lo up
ip address add 10.255.255.1/32 dev lo  # getaddrinfo answers only if there is an address besides 127.0.0.1
chmod 755 "$state"
cat > "$SLURM_CONF" <<END
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=16000
PartitionName=main Nodes=localhost Default=YES State=UP
END

mungekey --create --keyfile="$state/munge.key"
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" --pid-file="$state/munge.pid" \
    --log-file="$state/munge.log" --seed-file="$state/munge.seed"
slurmctld -D > "$state/slurmctld.log" 2>&1 &
slurmd -D -N localhost > "$state/slurmd.log" 2>&1 &
for _ in $(seq 60); do
    if [ "$(sinfo --noheader --format=%T 2> /dev/null)" = idle ]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$state"/*.log >&2
echo "SLURM did not start." >&2
exit 1
