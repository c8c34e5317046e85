import asyncio
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import remotedram
from remotedram.collective import Group, MismatchError, RankError

TYPES = [*"bhiqBHIQefd", ml_dtypes.bfloat16]
LOOPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}


def on_each(client, size, work, **options):
    def run(rank):
        with Group(client, "job", size, rank, timeout=120, **options) as group:
            return work(group)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def interrupt(call):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        call()
    signal.signal(signal.SIGINT, before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_against_numpy(client, seed):
    def work(group):
        random = np.random.default_rng(seed)
        for dtype in TYPES:
            inputs = (
                (random.normal(size=(3, 5, random.choice([0, 1, 331]))) * 30).astype("int64" if dtype in TYPES[:8] else "d").astype(dtype)
            )
            own = inputs[group.rank]
            assert group.all_gather(own.T).tobytes() == inputs.transpose(0, 2, 1).tobytes()
            assert group.broadcast(own.copy(), root=1).tobytes() == inputs[1].tobytes()
            for op, loop in LOOPS.items():
                want = functools.reduce(loop, inputs)
                np.testing.assert_array_equal(group.all_reduce(own.copy(), op).astype("d"), want.astype("d"))
                np.testing.assert_array_equal(
                    group.reduce_scatter(own, op).astype("d"), np.array_split(want.ravel(), 3)[group.rank].astype("d")
                )
        group.barrier()
        return group.all_gather(group.rank).tolist()

    assert on_each(client, 3, work, scratch=20_000) == [[0, 1, 2]] * 3


def test_errors(client):
    def disagree(group):
        with pytest.raises(MismatchError, match="float16"):
            group.all_reduce(np.ones(3, [np.float16, ml_dtypes.bfloat16][group.rank]))

    on_each(client, 2, disagree)

    def one_is_wrong(wrong, group):
        with pytest.raises(RankError if group.rank == 0 else (remotedram.InvalidError, TypeError)) as raised:
            wrong(group) if group.rank else group.barrier()
        assert group.rank or raised.value.ranks == (1,)

    for wrong in [
        lambda group: group.all_reduce([1, 2]),
        lambda group: group.all_reduce(np.ones(4)[::2]),
        lambda group: group.all_reduce(np.ones(4), "mean"),
        lambda group: group.broadcast(np.frombuffer(bytes(8))),
        lambda group: group.broadcast(np.ones(1), root=2),
        lambda group: group.all_gather(np.ones(1, ">f4")),
        lambda group: group.all_gather(np.ones(1), out=np.ones(3)),
        lambda group: group.reduce_scatter(np.ones(2), out=np.ones(1, "int64")),
    ]:
        on_each(client, 2, functools.partial(one_is_wrong, wrong))
    with pytest.raises(remotedram.DeadlineError, match="ranks 1, 2 did not join") as raised:
        Group(client, "alone", 3, 0, timeout=1)
    assert raised.value.ranks == (1, 2)
    with pytest.raises(remotedram.InvalidError, match="rank 3 is not"):
        Group(client, "job", 3, 3)


def test_ctrl_c_ends_a_join_or_a_call(client):
    interrupt(lambda: Group(client, "alone", 2, 0))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: Group(client, "job", 2, rank), range(2))
    with first, second:
        with pytest.raises(TypeError, match="belongs to its process"):
            pickle.dumps(first)
        interrupt(first.barrier)
        with pytest.raises(RankError, match="rank 0 gave up"):
            for _ in range(2):  # rank 0 did come to one
                second.barrier(timeout=60)


def test_the_example(checkout):
    output = subprocess.run([sys.executable, checkout / "examples/mean.py"], capture_output=True, text=True, check=True, timeout=300).stdout
    assert output == f"mean {(1001 * 500 - 1) / 2}\n"


def test_wait(client):
    with pytest.raises(remotedram.DeadlineError):
        client.wait("k", timeout=0.05)
    threading.Timer(0.05, client.put, ["k", b"v"], {"meta": b"m"}).start()
    info = client.wait("k")
    assert info.meta == b"m"
    threading.Timer(0.05, client.delete, ["k"]).start()
    assert client.wait("k", unless_generation=info.generation) is None
    interrupt(lambda: client.wait("k"))


async def test_wait_in_asyncio(address):
    async with remotedram.AsyncClient(address) as client:
        with pytest.raises(remotedram.DeadlineError):
            await client.wait("k", timeout=0.05)
        info, generation = await asyncio.gather(client.wait("k"), client.put("k", b"v"))
        assert info.generation == generation
        waits = [asyncio.ensure_future(client.wait("many", timeout=120)) for _ in range(5000)]
        await asyncio.sleep(0)
        generation = await client.put("many", b"")
        assert {info.generation for info in await asyncio.gather(*waits)} == {generation}
