import os
import random
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import remotedram


@pytest.fixture(scope="session")
def shared_node():
    with remotedram.LocalNode("256MiB") as node:
        yield node


@pytest.fixture
def address(shared_node):
    """That of an empty node."""
    with remotedram.Client(shared_node.address) as client:
        client.delete_prefix("")
    return shared_node.address


@pytest.fixture(params=["shm", "ucx", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def client(address, transport):
    with remotedram.Client(address, transport=transport, devices="none") as client:
        assert client.path().startswith(transport)
        yield client


@pytest.fixture
def frozen(shared_node):
    """Stops the node for a with block."""

    @contextmanager
    def freeze():
        pid = shared_node._process.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, pid, os.WSTOPPED)
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    return freeze


@pytest.fixture
def seed():
    seed = int(os.environ.get("RDRAM_TEST_SEED") or random.getrandbits(32))
    print(f"RDRAM_TEST_SEED={seed}")
    return seed


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def rdram():
    return Path(remotedram.__file__).parent / "_prefix/bin/rdram"
