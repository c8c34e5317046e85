import asyncio
import json
import math
import re
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts
import zarr

import remotedram
from remotedram.zarr import ZarrStore

# The bound that docs/storage.md states.
OVERHEAD = 192 << 20


# This is a test of the released build: the race detector of the Go tests takes memory of its own.
@pytest.mark.parametrize(("size", "durability"), [(1000, "async"), (100_000, "none"), (4 << 20, "sync")])
def test_a_node_holds_ten_times_its_memory(tmp_path, size, durability, seed):
    memory, step = 32 << 20, max((4 << 20) // size, 1)
    count = 10 * memory // size + step
    noise = np.random.default_rng(seed).integers(0, 256, size + count, np.uint8)
    batches = [range(first, min(first + step, count)) for first in range(0, count, step)]
    with remotedram.LocalNode(memory, data_dir=tmp_path, durability=durability) as node, remotedram.Client(node.address) as client:
        for batch in batches:
            client.put_many({str(i): noise[i : i + size] for i in batch})
        for batch in batches:
            assert client.get_many([str(i) for i in batch]) == [noise[i : i + size].tobytes() for i in batch]
        peak = int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{node._process.pid}/status").read_text())[1]) << 10
    print(f"resident memory peaked {(peak - memory) >> 20} MiB above --memory")
    assert peak <= memory + OVERHEAD


def test_keys_outlast_their_node(tmp_path):
    with remotedram.LocalNode("4MiB", data_dir=tmp_path, durability="none") as node, remotedram.Client(node.address) as client:
        client.put("k", b"v", ttl=timedelta(days=1), pinned=True)
        client.flush()
        info = client.stat("k")
    with remotedram.LocalNode("4MiB", data_dir=tmp_path) as node, remotedram.Client(node.address) as client:
        assert client.get_with_info("k") == (b"v", info)
        assert [entry.info for entry in client.list()] == [info]
    assert info.pinned and abs(info.expires - time.time() - 86400) < 600


def test_ttl_and_hold(address):
    async def run():
        async with remotedram.AsyncClient(address) as client:
            await client.put_many({"held": b"", "brief": b""}, ttl=1)
            await client.put("lasting", b"", ttl=math.inf)
            assert all(await client.stat_many(["held"], hold=600))
            await asyncio.sleep(1.1)
            assert await client.get_many(["held", "brief", "lasting"]) == [b"", None, b""]
            await client.flush()
            for ttl in (0, -1, math.nan, "1h"):
                with pytest.raises(remotedram.InvalidError, match="ttl"):
                    await client.put("k", b"", ttl=ttl)

    asyncio.run(run())


def test_arrays_refuse_a_cache_unless_told(rdram):
    with remotedram.LocalNode("8MiB", mode="cache") as node:
        array = zarr.create_array(ZarrStore(node.address, "a", allow_loss=True), data=np.arange(4), chunks=(2,))
        with pytest.raises(remotedram.DeniedError, match="allow_loss"):
            zarr.open_array(ZarrStore(node.address, "a"))
        with pytest.raises(remotedram.DeniedError):
            zarr.create_array(ZarrStore(node.address, "b"), shape=(4,), dtype="u1")
        spec = {"driver": "zarr3", "kvstore": remotedram.tensorstore_spec(node.address, "a")}
        with pytest.raises(ValueError, match=r"PERMISSION_DENIED.*--allow-arrays"):
            ts.open(spec).result()
        with pytest.raises(ValueError, match="PERMISSION_DENIED"):
            ts.KvStore.open(spec["kvstore"]).result().write("k", b"v").result()

        subprocess.run([rdram, "policy", "set", "", "--allow-arrays", "--addr", node.address], check=True)
        assert json.loads(subprocess.check_output([rdram, "policy", "--json", "--addr", node.address]))["mode"] == "cache"
        assert np.array_equal(ts.open(spec).result().read().result(), array[:])
