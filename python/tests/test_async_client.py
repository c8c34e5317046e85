import asyncio
import gc
import inspect
import os
import pickle

import numpy as np
import pytest

import remotedram


def test_both_clients_have_the_same_calls():
    def calls(kind):
        return {name: inspect.signature(call).parameters for name, call in inspect.getmembers(kind, callable) if name[0] != "_"}

    assert calls(remotedram.AsyncClient) == calls(remotedram.Client)


async def test_every_call(address, transport):
    async with remotedram.AsyncClient(address, transport=transport, devices="none") as client:
        value, copy = np.arange(1 << 18), np.zeros(1 << 18, int)
        generation = await client.put("a", value, meta=b"m")
        info = remotedram.Info(value.nbytes, generation, b"m")
        assert await client.get_into("a", copy) == (value.nbytes, info) and np.array_equal(value, copy)
        assert await client.get_with_info("a") == (value.tobytes(), info)
        assert await client.stat("a") == await client.get_parts("a", [(8, copy[:1])]) == info and copy[0] == 1
        assert await client.view("a", offset=-8) == await client.get("a", offset=-8) == value[-1].tobytes()
        await client.put_parts("b", [b"x", b"y"])
        await client.put_many(dict.fromkeys("cdef", b""))
        assert await client.get_many(["b", "z"]) == [b"xy", None]
        assert await client.get_many_into({"a": copy}) == await client.stat_many(["a"]) == [info]
        with pytest.raises(remotedram.ConflictError, match="delete 'b': condition failed"):
            await client.delete("b", if_generation=generation)
        await client.delete_many(["c"])
        await client.delete_range("d", "e")
        await client.delete_prefix("e")
        assert [entry.key async for entry in client.list()] == ["a", "b", "f"]
    assert await pickle.loads(pickle.dumps(client)).exists("a")


async def test_more_calls_at_once_than_a_queue_holds(address):
    client, keys = remotedram.AsyncClient(address), [str(i) for i in range(6000)]
    await asyncio.gather(*(client.put(key, key.encode()) for key in keys))
    assert await asyncio.gather(*map(client.get, keys)) == [key.encode() for key in keys]


async def test_a_cancelled_call_lets_go_of_its_buffer(address, frozen):
    async with remotedram.AsyncClient(address, transport="grpc") as client:
        await client.put("k", b"value")
        buffer = bytearray(5)
        with frozen():
            task = asyncio.create_task(client.get_into("k", buffer))
            await asyncio.sleep(0.1)
            with pytest.raises(BufferError):
                buffer.append(0)
            while not task.done():
                task.cancel()
                await asyncio.sleep(0)
            assert task.cancelled()
            buffer.append(0)
        assert await client.get("k") == b"value" and buffer == bytes(6)


def test_loops_that_end_leave_no_descriptors(address):
    client = remotedram.AsyncClient(address)

    def descriptors_after(loops):
        for _ in range(loops):
            assert not asyncio.run(client.exists("k"))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    assert descriptors_after(1) >= descriptors_after(50)


async def test_first_calls_share_one_try_at_connecting(address, frozen):
    client = remotedram.AsyncClient(address, timeout=1)
    with frozen():
        errors = await asyncio.gather(*(client.get("k") for _ in range(8)), return_exceptions=True)
    assert isinstance(errors[0], remotedram.UnavailableError) and all(error is errors[0] for error in errors)
    assert not await client.exists("k")
