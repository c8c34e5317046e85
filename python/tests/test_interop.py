"""TensorStore, zarr-python and Go's package chunk read each other's arrays bit for bit."""

import base64
import json
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest
import tensorstore as ts
import zarr

import remotedram
from remotedram.zarr import ZarrStore

TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
CODECS = {"zstd": {"level": 3, "checksum": True}, "gzip": {"level": 5}, "crc32c": {}}


@dataclass
class Case:
    path: str
    shape: list
    chunks: list
    dtype: np.dtype
    fill: object
    codecs: list
    # Go does not create arrays with these.
    shards: list | None
    endian: str
    separator: str
    index_location: str

    def codec_json(self):
        return [{"name": name, "configuration": CODECS[name]} for name in self.codecs]

    def bytes_json(self):
        return {"name": "bytes", "configuration": {"endian": self.endian}}


def draw_case(random, path):
    rank, dtype = random.integers(0, 5), np.dtype(random.choice(TYPES))
    chunks = random.integers(1, 1 + 40 // max(rank, 1), rank)
    if dtype.kind in "iu":
        fill = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max][random.integers(4)]
    else:
        fill = bool(random.integers(2)) if dtype.kind == "b" else [0.0, -1.5, 0.1, "NaN", "-Infinity"][random.integers(5)]
    return Case(
        path=path,
        shape=random.integers(1, chunks * 3 + 1).tolist(),
        chunks=chunks.tolist(),
        dtype=dtype,
        fill=fill,
        codecs=random.permutation(list(CODECS))[: random.integers(0, 3)].tolist(),
        shards=(chunks * random.integers(1, 3, rank)).tolist() if rank and random.random() < 0.4 else None,
        endian=str(random.choice(["little", "little", "big"])),
        separator=str(random.choice(["/", "."])),
        index_location=str(random.choice(["start", "end"])),
    )


def fill_of(case):
    return case.dtype.type(float(case.fill) if isinstance(case.fill, str) else case.fill)


def draw_box(random, shape):
    ends = [sorted(random.integers(0, length + 1, 2).tolist()) if random.random() < 0.7 else (0, length) for length in shape]
    return tuple(slice(start, end) for start, end in ends)


def draw_values(random, dtype, shape):
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    values = np.frombuffer(random.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()
    # zarr-python drops a chunk of NaNs of any bits if its fill value is NaN.
    if values.size and dtype.kind in "fc":
        values[np.isnan(values)] = 1
    return values


class TensorStore:
    def __init__(self, address):
        self.address = address

    def open(self, case, **spec):
        return ts.open({"driver": "zarr3", "kvstore": remotedram.tensorstore_spec(self.address, case.path), **spec}).result()

    def create(self, case):
        codecs = [case.bytes_json(), *case.codec_json()]
        if case.shards:
            sharding = {"chunk_shape": case.chunks, "codecs": codecs, "index_location": case.index_location}
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        metadata = {
            "shape": case.shape,
            "data_type": case.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": case.shards or case.chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": case.separator}},
            "fill_value": [case.fill, 0] if case.dtype.kind == "c" else case.fill,
            "codecs": codecs,
        }
        self.open(case, metadata=metadata, create=True)

    def write(self, case, box, values):
        self.open(case)[box] = values

    def read(self, case, box, _):
        return self.open(case)[box].read().result()


class ZarrPython:
    def __init__(self, address):
        self.store = ZarrStore(address)

    def create(self, case):
        zarr.create_array(
            self.store,
            name=case.path,
            shape=case.shape,
            chunks=tuple(case.chunks),
            shards=case.shards and {"shape": tuple(case.shards), "index_location": case.index_location},
            dtype=case.dtype,
            fill_value=fill_of(case),
            serializer=case.bytes_json(),
            compressors=case.codec_json(),
            chunk_key_encoding={"name": "v2" if case.separator == "." else "default", "separator": case.separator},
        )

    def write(self, case, box, values):
        zarr.open_array(self.store, path=case.path)[box] = values

    def read(self, case, box, _):
        return zarr.open_array(self.store, path=case.path)[box]


class Go:
    def __init__(self, process):
        self.process = process

    def ask(self, verb, case, **fields):
        print(json.dumps({"verb": verb, "path": case.path, **fields}), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        assert answer["error"] == ""
        return base64.b64decode(answer["data"] or "")

    def create(self, case):
        case.shards = None
        spec = {"shape": case.shape, "chunkShape": case.chunks, "dataType": case.dtype.name, "fillValue": case.fill}
        self.ask("create", case, spec=spec, codecs=case.codecs)

    def move(self, verb, case, box, values):
        box = {"start": [s.start for s in box], "shape": list(values.shape)}
        return self.ask(verb, case, box=box, data=base64.b64encode(values.tobytes()).decode())

    def write(self, case, box, values):
        self.move("write", case, box, values)

    def read(self, case, box, like):
        return np.frombuffer(self.move("read", case, box, np.full_like(like, 77)), case.dtype)


@pytest.fixture
def libraries(address, checkout):
    with subprocess.Popen([checkout / "bin/arraytool", address], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield {"tensorstore": TensorStore(address), "zarr": ZarrPython(address), "go": Go(process)}


@pytest.mark.parametrize("creator", ["tensorstore", "zarr", "go"])
def test_each_reads_what_any_wrote(libraries, creator, seed):
    random = np.random.default_rng([seed, len(creator)])
    for number in range(50):
        case = draw_case(random, f"array{number}")
        libraries[creator].create(case)
        model = np.full(case.shape, fill_of(case))
        others = [name for name in libraries if name != creator and not (name == "go" and case.shards)]
        for writer in [creator, *others]:
            box = draw_box(random, case.shape)
            model[box] = values = draw_values(random, case.dtype, np.shape(model[box]))
            libraries[writer].write(case, box, values)
            for name, reader in libraries.items():
                for box in [draw_box(random, case.shape), tuple(slice(0, length) for length in case.shape)]:
                    want = np.asarray(model[box])
                    got = np.asarray(reader.read(case, box, want), case.dtype)
                    assert got.tobytes() == want.tobytes(), f"{name} read {box} wrongly after {writer} wrote: {case}"
