"""Checks, inside tools/rdma-vm, that the wheel and the host's own libibverbs or UCX both do RDMA in one process.

    host_libraries_on_rdma.py ADDRESS UCX_LIB

PyTorch loads the host's libibverbs, and MPI the host's UCX. Either may come before or after the wheel's first use.
"""

import ctypes
import multiprocessing
import os
import sys
from pathlib import Path

import remotedram

DEVICES = os.environ["RDRAM_TEST_RDMA"]
RDMA_CORE = ("libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1", "libefa.so.1", "libnl-3.so.200", "libnl-route-3.so.200")
UCP_PARAM_FIELD_FEATURES = 1
UCP_FEATURE_TAG = 1
UCM_EVENT_VM_UNMAPPED = 1 << 17


def use_host_verbs(mode):
    libraries = [ctypes.CDLL(name, mode) for name in RDMA_CORE]
    verbs = libraries[0]
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_open_device.restype = ctypes.c_void_p
    count = ctypes.c_int()
    devices = verbs.ibv_get_device_list(ctypes.byref(count))
    assert count.value >= len(DEVICES.split(","))
    for device in devices[: count.value]:
        assert verbs.ibv_open_device(ctypes.c_void_p(device))
    assert any(file.startswith("/usr/lib") for file in mapped_files("librxe"))


def use_host_ucx(mode):
    folder = Path(sys.argv[2]).resolve()
    ucx = ctypes.CDLL(folder / "libucp.so.0", mode)
    parameters = (ctypes.c_uint64 * 32)(UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG)
    context = ctypes.c_void_p()
    assert ucx.ucp_init_version(1, 17, parameters, None, ctypes.byref(context)) == 0
    assert "rc_verbs/" in describe(ucx, context)
    assert any(file.startswith(str(folder)) for file in mapped_files("libuct_ib"))
    # MPI's cache of registrations is correct only while its UCX learns of each munmap.
    assert ucx.ucm_test_events(UCM_EVENT_VM_UNMAPPED) == 0


def describe(ucx, context):
    """Returns UCX's report of a context, which lists its transports."""
    libc = ctypes.CDLL(None)
    libc.fmemopen.restype = ctypes.c_void_p
    text = ctypes.create_string_buffer(1 << 16)
    stream = ctypes.c_void_p(libc.fmemopen(text, ctypes.c_size_t(len(text)), b"w"))
    ucx.ucp_context_print_info(context, stream)
    libc.fclose(stream)
    return text.value.decode()


def mapped_files(name):
    return [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if name in line]


def use_wheel():
    client = remotedram.Client(sys.argv[1], transport="ucx", devices=DEVICES)
    value = os.urandom(1 << 18)
    client.put("k", value)
    assert client.get("k") == value
    assert "one-sided, rc_verbs" in client.path(), client.path()


def host_first(use_host, mode):
    use_host(mode)
    use_wheel()
    use_host(mode)
    assert succeeds_in_child(use_wheel)


def wheel_first(use_host, mode):
    use_wheel()
    use_host(mode)
    use_wheel()


def succeeds_in_child(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode == 0


def main():
    # This is meant for the host's UCX, and must not make the wheel's install hooks too.
    os.environ["UCX_MEM_EVENTS"] = "y"
    # This process loads none of the libraries, so each child starts without them.
    failed = False
    for use_host in [use_host_verbs, use_host_ucx]:
        for order, mode in [(host_first, "RTLD_LOCAL"), (host_first, "RTLD_GLOBAL"), (wheel_first, "RTLD_GLOBAL")]:
            passed = succeeds_in_child(order, use_host, getattr(os, mode))
            print("ok" if passed else "FAILED", use_host.__name__, order.__name__, mode, flush=True)
            failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
