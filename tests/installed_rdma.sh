#!/usr/bin/env bash
# Checks, inside tools/rdma-vm, that the installed wheel does RDMA with its own libraries, whichever others a program has
# loaded. The archive has the same prefix as the wheel. All checks are in one script, so that the machine boots once.
#
#   installed_rdma.sh WHEEL_FOLDER PYTHON UCX_LIB
#
# UCX_LIB has the UCX that stands in for the host's.
set -euo pipefail
wheel=$(realpath "$1") python=$2 host_ucx=$3
prefix=$wheel/remotedram/_prefix
cd "$(dirname "$0")/.."

coproc node { exec "$prefix/bin/rdram" serve --listen 127.0.0.1:0 --memory 16MiB --devices "$RDRAM_TEST_RDMA" --until-input-ends; }
read -r _ address <&"${node[0]}"

# The command needs no library of UCX or rdma-core from outside the prefix.
client=(--addr "$address" --transport ucx --devices "$RDRAM_TEST_RDMA")
head --bytes 200K /dev/urandom >"$TMPDIR/value"
"$prefix/bin/rdram" put k "$TMPDIR/value" "${client[@]}"
"$prefix/bin/rdram" get k "${client[@]}" | cmp - "$TMPDIR/value"
"$prefix/bin/rdram" status "${client[@]}" | grep 'one-sided, rc_verbs'
# shellcheck disable=SC2154 # coproc sets it
if grep -E 'lib(uc[mpst]|ibverbs|rxe|nl-)' "/proc/$node_PID/maps" | grep -vF "$prefix"; then exit 1; fi

# The library that a program links first takes precedence for each symbol, so both orders are tried.
hosts=(-l:libibverbs.so.1 -l:librdmacm.so.1 -l:libmlx5.so.1 -l:libefa.so.1 -l:libnl-3.so.200 -l:libnl-route-3.so.200)
link=(cc "$TMPDIR/program.o" -o "$TMPDIR/program" "-L$prefix/lib" "-Wl,--no-as-needed,-rpath,$prefix/lib")
cc -c "-I$prefix/include" -o "$TMPDIR/program.o" tests/c/with_host_verbs.c
"${link[@]}" "${hosts[@]}" -lrdram
"$TMPDIR/program" "$address" "devices=$RDRAM_TEST_RDMA"
"${link[@]}" -lrdram "${hosts[@]}"
"$TMPDIR/program" "$address" "devices=$RDRAM_TEST_RDMA"

export PYTHONPATH=$wheel PYTHONDONTWRITEBYTECODE=1
"$python" python/tests/fork_on_rdma.py "$address"
"$python" python/tests/host_libraries_on_rdma.py "$address" "$host_ucx"
