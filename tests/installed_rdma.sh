#!/usr/bin/env bash
# Checks, inside tools/rdma-vm, that an installed prefix does RDMA with no library from outside it.
set -euo pipefail
prefix=$(realpath "$1")
coproc node { exec "$prefix/bin/rdram" serve --listen 127.0.0.1:0 --memory 16MiB --devices "$RDRAM_TEST_RDMA" --until-input-ends; }
read -r _ address <&"${node[0]}"
client=(--addr "$address" --transport ucx --devices "$RDRAM_TEST_RDMA")

"$prefix/bin/rdram" put k "$prefix/lib/remotedram/libibverbs.so.1" "${client[@]}"
"$prefix/bin/rdram" get k "${client[@]}" | cmp - "$prefix/lib/remotedram/libibverbs.so.1"
"$prefix/bin/rdram" status "${client[@]}" | grep 'one-sided, rc_verbs'
# shellcheck disable=SC2154 # coproc sets it
if grep -E 'libuc[mpst]|libibverbs|rdmav' "/proc/$node_PID/maps" | grep -vF "$prefix"; then exit 1; fi
