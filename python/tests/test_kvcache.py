import logging
import os
import socket
import subprocess
import time

import numpy as np
import pytest
import torch

import remotedram
from remotedram.kvcache import BlockCache

# A busy machine must not turn a hit into a miss.
PATIENT = 120


def hashes_of(count):
    return [os.urandom(32) for _ in range(count)]


def await_true(condition):
    deadline = time.monotonic() + PATIENT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def cache(address):
    with remotedram.Client(address) as client, BlockCache(client, "kv/", timeout=PATIENT) as cache:
        yield cache


def test_blocks_of_one_buffer_or_of_many(client):
    cache, hashes = BlockCache(client, "kv/", timeout=PATIENT), hashes_of(5)
    layers = torch.randn(3, 5, 20_000, dtype=torch.bfloat16)
    assert cache.match(hashes) == 0
    assert cache.store(hashes[:4], [list(layers[:, i]) for i in range(4)]) == 4
    assert cache.match(hashes) == 4

    joined = torch.zeros(5, 3, 20_000, dtype=torch.bfloat16)
    assert cache.load(hashes, joined) == 4
    assert torch.equal(joined[:4], layers.transpose(0, 1)[:4])
    apart = torch.zeros_like(layers)
    assert cache.load(hashes[2:], [tuple(apart[:, i]) for i in (2, 3, 4)], after=hashes[:2]) == 2
    assert torch.equal(apart[:, 2:4], layers[:, 2:4])


def test_hashes_are_any_bytes_or_text(cache):
    hashes = ["a/b", "é", b"\0", b"\xff" * 1024]
    assert cache.store(iter(hashes), (bytes([i]) for i in range(4))) == 4
    loaded = np.zeros((4, 1), "uint8")
    assert cache.load(hashes, loaded) == 4
    assert loaded.ravel().tolist() == [0, 1, 2, 3]
    assert cache.contains(["other", *hashes[1:]]) == [False, True, True, True]
    assert (cache.match([]), cache.load([], []), cache.store([], []), cache.contains([])) == (0, 0, 0, [])


def test_blocks_that_are_there_are_not_sent(cache):
    assert cache.store(["a"], [b"old"]) == 1
    assert cache.store(["a", "b"], [b"new", b"new"]) == 2
    loaded = [bytearray(3), bytearray(3)]
    assert cache.load(["a", "b"], loaded) == 2
    assert loaded == [b"old", b"new"]


def test_namespaces_never_mix(address):
    for namespace in [
        {},
        {"model": "m"},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
        {"block_size": 16},
        {"rank": 1},
        {"layout": "m"},
    ]:
        with BlockCache(address, "kv/", timeout=PATIENT, **namespace) as cache:
            assert cache.match(["a"]) == 0
            assert cache.store(["a"], [b"x"]) == 1


@pytest.fixture
def unused_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("connected", [True, False])
def test_wrong_arguments_raise_with_or_without_a_node(address, unused_address, connected):
    place = address if connected else unused_address
    for options in [{"rank": -1}, {"timeout": 0}, {"timeout": float("inf")}, {"model": "/" * 700}]:
        with pytest.raises(remotedram.InvalidError):
            BlockCache(place, "kv/", **options)
    with BlockCache(place, "kv/", timeout=PATIENT) as cache:
        for hashes, buffers in [(["a"], []), ([""], [b"x"]), (["a" * 1025], [b"x"]), (["a"], [b""]), (["a"], [[]])]:
            with pytest.raises(remotedram.InvalidError):
                cache.store(hashes, buffers)
        with pytest.raises(remotedram.InvalidError, match="writable"):
            cache.load(["a"], [b"x"])
        with pytest.raises(remotedram.InvalidError, match="writable"):
            cache.register(b"x")
        for hashes in ["abc", [1], [None]]:
            with pytest.raises(TypeError):
                cache.match(hashes)
    with pytest.raises(remotedram.ClosedError):
        cache.match(["a"])


def test_a_cache_starts_before_its_node_and_outlives_it(unused_address, processes, rdram, caplog):
    with BlockCache(unused_address, "kv/") as cache:
        pool = bytearray(b"block")
        cache.register(pool)
        assert (cache.match(["a"]), cache.store(["a"], [pool]), cache.load(["a"], [pool]), cache.contains(["a"])) == (0, 0, 0, [False])
        assert [record.levelno for record in caplog.records if record.name == "remotedram.kvcache"][:1] == [logging.WARNING]

        node = processes(rdram, "serve", "--listen", unused_address, "--memory=16MiB")
        await_true(lambda: cache.store(["a"], [pool]) == 1)
        node.kill()
        node.wait()
        await_true(lambda: cache.match(["a"]) == 0)
        assert (cache.store(["b"], [pool]), cache.load(["a"], [pool])) == (0, 0)


def test_a_frozen_node_is_a_miss(address, frozen):
    with BlockCache(remotedram.Client(address, transport="tcp"), "kv/", timeout=0.2) as cache:
        await_true(lambda: cache.store(["a"], [b"x"]) == 1)
        with frozen():
            assert (cache.match(["a"]), cache.load(["a"], [bytearray(1)]), cache.store(["b"], [b"x"])) == (0, 0, 0)
        await_true(lambda: cache.match(["a"]) == 1)


def test_a_forked_child_uses_its_parents_cache(run, address):
    script = """
        import os, sys
        from remotedram.kvcache import BlockCache

        cache = BlockCache(sys.argv[1], "kv/", timeout=120)
        assert cache.store(["a"], [b"x"]) == 1
        if os.fork() == 0:
            os._exit(cache.store(["a", "b"], [b"x", b"y"]))
        print(os.waitstatus_to_exitcode(os.wait()[1]), cache.match(["a", "b"]))
    """
    assert run(script, address) == "2 2\n"


def test_status_shows_hits(rdram):
    with remotedram.LocalNode("16MiB") as node:
        subprocess.run([rdram, "policy", "set", "kv/", "--mode=cache", "--replicas=1", "--addr", node.address], check=True)
        with BlockCache(node.address, "kv", timeout=PATIENT) as cache:
            assert cache.store(["a", "b"], np.zeros((2, 512), "uint8")) == 2
            assert cache.load(["a", "b", "c"], np.zeros((3, 512), "uint8")) == 2

        def has_row():
            lines = subprocess.check_output([rdram, "status", "--addr", node.address], text=True).splitlines()
            return "kv/ 2 1 1.0 KiB 1.0 KiB" in [" ".join(line.split()) for line in lines]

        await_true(has_row)
