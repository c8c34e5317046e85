"""The package on a node of a later release, with which it shares only the stable gRPC service."""

import os
from pathlib import Path

import fsspec
import numpy as np
import pytest
import zarr

import remotedram
from remotedram.kvcache import BlockCache
from remotedram.zarr import ZarrStore


@pytest.fixture
def later_address(processes):
    program = Path(os.environ["RDRAM_TEST_BUGGY_PROGRAMS"]) / "rdram-later-release"  # `make planted` builds it
    node = processes(program, "serve", "--listen=127.0.0.1:0", "--memory=64MiB", "--devices=none")
    return node.stdout.readline().split()[1]


def test_keys_files_and_arrays_work(later_address):
    data = np.arange(1 << 20, dtype="uint32")
    with remotedram.Client(later_address) as client:
        assert client.path().startswith("grpc")
        client.put("key", data)
        assert client.get("key") == data.tobytes()

    files = fsspec.filesystem("rdram", address=later_address)
    with files.open("/folder/file", "wb") as file:
        file.write(data.tobytes())
    with files.open("/folder/file", "rb") as file:
        file.seek(8)
        assert file.read(4) == data[2].tobytes()

    zarr.create_array(ZarrStore(later_address, "array"), data=data, chunks=(1 << 16,), shards=(1 << 18,))
    np.testing.assert_array_equal(zarr.open_array(ZarrStore(later_address, "array"))[70_000:], data[70_000:])


def test_a_kv_cache_misses_and_says_why(later_address, caplog):
    with remotedram.Client(later_address) as client:
        cache = BlockCache(client, "kv/", model="model", dtype="float16", block_size=16, rank=0)
        hashes, blocks = [bytes(32)], [[np.ones(16, "float16")]]
        assert (cache.store(hashes, blocks), cache.match(hashes), cache.load(hashes, blocks)) == (0, 0, 0)
    assert "upgrade the client" in caplog.text
