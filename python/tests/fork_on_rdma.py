"""Checks, inside tools/rdma-vm, that a child and its child do RDMA with their parent's client, and keep none of its devices.

fork_on_rdma.py ADDRESS
"""

import os
import sys
from pathlib import Path

import remotedram

DEVICES = os.environ["RDRAM_TEST_RDMA"]


def check(client, depth):
    value = os.urandom(1 << 20)
    client.put("k", value)
    assert client.get("k") == value and "one-sided, rc_verbs" in client.path(), client.path()
    assert open_devices()
    if depth == 0:
        return
    if (child := os.fork()) == 0:
        assert not open_devices()
        check(client, depth - 1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    client.put("k", value)
    assert client.get("k") == value


def open_devices():
    return [link for link in Path("/proc/self/fd").iterdir() if str(link.resolve()).startswith("/dev/infiniband/")]


if __name__ == "__main__":
    check(remotedram.Client(sys.argv[1], transport="ucx", devices=DEVICES), 2)
    print("forked children use RDMA")
