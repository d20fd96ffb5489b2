#!/usr/bin/env bash
# Checks the Slurm path from end to end on a temporary one-node cluster on loopback. It submits two short runs, has a
# more urgent job pre-empt one, and compares the result with that of a run that was not interrupted.
# Needs root and Debian's slurm-wlm and munge. It reads and changes nothing of any other Slurm on the machine.
set -euo pipefail
if [[ $(hostname) != localhost ]]; then # Slurm listens wherever the host's name points
  exec unshare --uts bash -c 'hostname localhost && exec bash "$0"' "$0"
fi
benchmark_dir=$(cd "$(dirname "$0")/../benchmark" && pwd)
work_dir=$(mktemp -d)
chmod 755 "$work_dir"
daemons=()
trap 'scancel --me || true; sleep 2; kill "${daemons[@]}" || true; wait; rm -rf "$work_dir"' EXIT

export SLURM_CONF=$work_dir/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=trial
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$work_dir/munge.socket,cred_expire=5
StateSaveLocation=$work_dir
SlurmdSpoolDir=$work_dir/spool
SlurmctldPidFile=$work_dir/slurmctld.pid
SlurmdPidFile=$work_dir/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=cheap Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
CONF

wait_until() { # a timeout in seconds, then a command that must succeed within it
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || { echo "error: timed out on: ${*:2}" >&2 && tail "$work_dir"/*.log >&2 && exit 1; }
    sleep 0.5
  done
}
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

mungekey --create --keyfile "$work_dir/munge.key"
munged --foreground --force --key-file "$work_dir/munge.key" --socket "$work_dir/munge.socket" \
  --pid-file "$work_dir/munge.pid" --seed-file "$work_dir/munge.seed" &>"$work_dir/munged.log" &
daemons+=($!)
wait_until 10 test -S "$work_dir/munge.socket"
slurmctld -D &>"$work_dir/slurmctld.log" &
daemons+=($!)
slurmd -D -N node &>"$work_dir/slurmd.log" &
daemons+=($!)

cd "$work_dir"
flags=(--total-timesteps 16384 --checkpoint-every 2048 --image-size 36 --final-episodes 4 --device cpu --threads 1)
"$benchmark_dir/compare.sh" --seeds 1 --runs uninterrupted -- "${flags[@]}"
"$benchmark_dir/compare.sh" --seeds 1 2 --runs queued --slurm --sbatch=--mem-per-cpu=4G -- "${flags[@]}"
name=$(ls uninterrupted)
wait_until 120 test -e "queued/$name/seed1/checkpoint.pt"
sbatch --partition=urgent --cpus-per-task=2 --output=/dev/null --wrap="sleep 3"
wait_until 600 queue_is_empty

[[ $(grep -c "^Run directory" queued/slurm/*/1.log) == 2 ]] || { echo "error: the run was not requeued" >&2 && exit 1; }
ls "queued/$name"/seed{1,2}/summary.json
cmp {uninterrupted,queued}/"$name/seed1/stats.jsonl"
diff <(grep -v seconds "uninterrupted/$name/seed1/summary.json") <(grep -v seconds "queued/$name/seed1/summary.json")
echo "The pre-empted run was requeued, resumed, and ended exactly as the uninterrupted one."
