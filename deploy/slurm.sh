#!/usr/bin/env bash
#SBATCH --signal=B:USR1@300
# Runs a command beside a secured cluster, with a node on each host of a Slurm job.
#
#   RDRAM_MEMORY=64GiB BACKUP=keys.rdram sbatch --nodes=3 slurm.sh srun --overlap python train.py
#
# All hosts must have rdram on their PATH, and see the folder that the job starts in. Set other flags of
# `rdram serve` through variables, like RDRAM_MEMORY above. Give jobs that share hosts different values of PORT.
#
# BACKUP names a file that carries the keys from one job to the next. Five minutes before the time limit, Slurm sends
# this script SIGUSR1. The command then gets that signal and GRACE seconds to end, which leaves time to save the keys.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: sbatch --nodes=N slurm.sh COMMAND..." >&2; exit 2; }
hosts=${SLURM_JOB_NUM_NODES:?run this with sbatch, or inside salloc}
port=${PORT:-7400} backup=${BACKUP:-} grace=${GRACE:-120}
nodes='' command='' warned=''

running() { kill -0 "$1" 2>/dev/null; }

# await PID SECONDS waits for a process to end, and fails if it is still running after SECONDS.
await() {
  local deadline=$((SECONDS + $2))
  while running "$1"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.2
  done
}

# stop PID SECONDS gives a process SECONDS to end by itself. It then sends SIGTERM, and SIGKILL 10 s later.
stop() {
  await "$1" "$2" || kill -TERM "$1" 2>/dev/null || true
  await "$1" 10 || kill -KILL "$1" 2>/dev/null || true
}

# srun answers SIGTERM by killing its tasks. So the nodes are stopped by closing their standard input instead,
# which lets them save their keys to their data folders.
# shellcheck disable=SC2317,SC2329 # the trap calls it
clean_up() {
  [ -z "$command" ] || stop "$command" 0
  exec 3>&-
  [ -z "$nodes" ] || stop "$nodes" 1200
  rm -rf "$folder"
}

folder=$(mktemp -d "$PWD/.rdram-$SLURM_JOB_ID.XXXXXX")
trap clean_up EXIT
trap 'exit 143' TERM INT
trap 'warned=yes' USR1
rdram secrets "$folder" >/dev/null
addresses=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/:$port/" | paste -sd,)
unset RDRAM_TOKEN RDRAM_ADDR_FILE
export RDRAM_ADDR=$addresses RDRAM_TLS_CA=$folder/ca.pem RDRAM_TOKEN_FILE=$folder/admin.token

# The handover timeout is 0 because all nodes stop together, so no node is left to take over the keys.
mkfifo "$folder/input"
# shellcheck disable=SC2016 # each host's own shell expands its name
srun --overlap --nodes="$hosts" --ntasks="$hosts" --ntasks-per-node=1 --cpu-bind=none --input=all \
  sh -c 'exec rdram serve --advertise "$SLURMD_NODENAME:$0" "$@"' "$port" --listen "0.0.0.0:$port" \
  --secrets "$folder" --bootstrap-expect "$hosts" --join "$addresses" --handover-timeout 0 --until-input-ends <"$folder/input" >&2 &
nodes=$!
exec 3>"$folder/input"

until rdram status --timeout 5s >"$folder/status" 2>&1; do
  if ! running "$nodes" || ((SECONDS > 600)); then
    echo "The cluster did not start:" | cat - "$folder/status" >&2
    stop "$nodes" 0
    exit 1
  fi
  sleep 1
done
[ ! -e "$backup" ] || rdram restore "$backup"
if [ -n "$warned" ]; then
  echo "The time limit is too near to start the command; see sbatch's --time and --signal." >&2
  exit 1
fi

# The command runs in the background, because a shell runs no trap during a foreground command. A signal does
# interrupt wait.
"$@" <&0 3>&- &
command=$!
[ -n "$warned" ] || wait "$command" || true
if running "$command"; then
  echo "The time limit is near, so the command has $grace seconds to end." >&2
  kill -USR1 "$command" 2>/dev/null || true
  stop "$command" "$grace"
fi
code=0
wait "$command" || code=$?
command=''
[ -z "$backup" ] || rdram backup '' "$backup"
exit "$code"
