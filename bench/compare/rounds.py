"""The contestants that are in Python. Each line of input asks for a round, or for a check of every byte."""

import importlib
import itertools
import random
import struct
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import remotedram

ARRAY_BYTES, TENSOR_BYTES = 256 << 20, 16 << 20


class Contestant(NamedTuple):
    get: Callable[[], object]
    put: Callable[[], object]
    verify: Callable[[], bool]
    keys_per_call: int = 1


def client(address: str, size: int, prefix: str, count: str) -> Contestant:
    """Does what package load does, to a set that it has filled."""
    store = remotedram.Client(address)
    buffer = store.alloc(size)
    keys = [(f"{prefix}{number:08x}", struct.pack("<Q", number)) for number in range(int(count))]
    drawn = itertools.cycle(random.choices(keys, k=1_000_000))
    middle = store.get(keys[0][0])[8:-8]
    buffer[8:-8] = middle

    def get() -> None:
        key, stamp = next(drawn)
        if store.get_into(key, buffer)[0] != size or not buffer[:8] == buffer[-8:] == stamp:
            raise ValueError(f"{key} came back with wrong bytes")

    def put() -> None:
        key, stamp = next(drawn)
        buffer[:8] = buffer[-8:] = stamp
        store.put(key, buffer)

    return Contestant(get, put, lambda: all(store.get(key) == stamp + middle + stamp for key, stamp in keys[:10_000]))


def whole_array(read: Callable[[], Any], write: Callable[[Any], object], chunk: int) -> Contestant:
    data = np.random.default_rng(1).integers(1, 2**32, ARRAY_BYTES // 4, "uint32")
    write(data)
    return Contestant(read, lambda: write(data), lambda: np.array_equal(read(), data), ARRAY_BYTES // chunk)


def tensorstore(address: str, chunk: int) -> Contestant:
    metadata = {
        "shape": [ARRAY_BYTES // 4],
        "data_type": "uint32",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk // 4]}},
    }
    spec = {"driver": "zarr3", "kvstore": {"driver": "tsgrpc_kvstore", "address": address}, "metadata": metadata}
    array = importlib.import_module("tensorstore").open(spec, create=True).result()
    return whole_array(lambda: array.read().result(), lambda data: array.write(data).result(), chunk)


def zarr(place: str, chunk: int) -> Contestant:
    store = place if place.startswith("/") else importlib.import_module("remotedram.zarr").ZarrStore(place)
    create = importlib.import_module("zarr").create_array
    array = create(store, shape=(ARRAY_BYTES // 4,), chunks=(chunk // 4,), dtype="uint32", compressors=None)
    return whole_array(lambda: array[:], lambda data: array.__setitem__(slice(None), data), chunk)


def checkpoint(place: str, size: int, threads: str = "") -> Contestant:
    """Saves over the last checkpoint, and loads in place. PyTorch's own writer is given a number of threads."""
    torch, dcp = importlib.import_module("torch"), importlib.import_module("torch.distributed.checkpoint")
    ours = importlib.import_module("remotedram.checkpoint")
    warnings.simplefilter("ignore")

    def tensor(number: int) -> Any:
        return torch.arange(TENSOR_BYTES // 4, dtype=torch.int32).add_(number)

    state = {str(number): tensor(number) for number in range(size // TENSOR_BYTES)}

    def save() -> None:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(place, thread_count=int(threads)) if threads else ours.CheckpointWriter(place))

    def load() -> None:
        dcp.load(state, storage_reader=dcp.FileSystemReader(place) if threads else ours.CheckpointReader(place))

    def verify() -> bool:
        for one in state.values():
            one.zero_()
        load()
        return all(torch.equal(one, tensor(int(name))) for name, one in state.items())

    save()
    return Contestant(load, save, verify)


def run(call: Callable[[], object], seconds: float, keys_per_call: int) -> None:
    clock = time.perf_counter_ns
    times = [clock()]
    end = times[0] + seconds * 1e9
    while times[-1] < end:
        call()
        times.append(clock())
    latencies, keys = np.diff(times), (len(times) - 1) * keys_per_call
    print(keys, keys * 1e9 / (times[-1] - times[0]), *np.percentile(latencies, [50, 99]).astype(int), flush=True)


def main(kind: str, place: str, size: str, *more: str) -> None:
    kinds: dict[str, Callable[..., Contestant]] = {"client": client, "tensorstore": tensorstore, "zarr": zarr, "checkpoint": checkpoint}
    contestant = kinds[kind](place, int(size), *more)
    print("ready", flush=True)
    for op, *seconds in map(str.split, sys.stdin):
        if op == "verify":
            print("ok" if contestant.verify() else "wrong bytes", flush=True)
        else:
            run(getattr(contestant, op), float(seconds[0]), contestant.keys_per_call)


if __name__ == "__main__":
    main(*sys.argv[1:])
