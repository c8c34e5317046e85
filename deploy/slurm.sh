#!/usr/bin/env bash
# Runs a command beside a secured cluster, with a node on each host of a Slurm job. The keys end with the job.
#
#   RDRAM_MEMORY=64GiB sbatch --nodes=3 slurm.sh srun --overlap python train.py
#
# All hosts must have rdram on their PATH, and see the folder that the job starts in. Other flags of
# `rdram serve` are set likewise. PORT keeps apart jobs that share hosts.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: sbatch --nodes=N slurm.sh COMMAND..." >&2; exit 2; }
hosts=${SLURM_JOB_NUM_NODES:?run this with sbatch, or inside salloc} port=${PORT:-7400}

folder=$(mktemp -d "$PWD/.rdram-$SLURM_JOB_ID.XXXXXX") nodes=
trap '[ -z "$nodes" ] || { kill "$nodes"; wait "$nodes"; } 2>/dev/null || true; rm -rf "$folder"' EXIT
trap 'exit 143' TERM INT
rdram secrets "$folder" >/dev/null
addresses=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/:$port/" | paste -sd,)
unset RDRAM_TOKEN RDRAM_ADDR_FILE
export RDRAM_ADDR=$addresses RDRAM_TLS_CA=$folder/ca.pem RDRAM_TOKEN_FILE=$folder/admin.token

# shellcheck disable=SC2016 # each host's own shell expands its name
srun --overlap --nodes="$hosts" --ntasks="$hosts" --ntasks-per-node=1 --cpu-bind=none \
  sh -c 'exec rdram serve --advertise "$SLURMD_NODENAME:$0" "$@"' "$port" --listen "0.0.0.0:$port" \
  --secrets "$folder" --bootstrap-expect "$hosts" --join "$addresses" --handover-timeout 0 >&2 &
nodes=$!

until rdram status --timeout 5s >"$folder/status" 2>&1; do
  if ! kill -0 "$nodes" 2>/dev/null || ((SECONDS > 600)); then
    echo "The cluster did not start:" | cat - "$folder/status" >&2
    exit 1
  fi
  sleep 1
done
"$@"
