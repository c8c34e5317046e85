"""A program with memory on a CUDA driver, which must be there before UCX loads. It ends without an error if all is well."""

import asyncio
import ctypes
import os
import sys
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pytest

import remotedram
from remotedram._library import PREFIX
from remotedram.kvcache import BlockCache

cuda = ctypes.CDLL("libcuda.so.1")
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class DLTensorStart(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("device_type", c_int))


def get_as_c_would(address, transport, key, target, size):
    """A C program states no type of memory."""
    library, client = ctypes.CDLL(str(PREFIX / "lib/librdram.so")), ctypes.c_uint64()
    options = (ctypes.c_char_p * 3)(f"transport={transport}".encode(), b"devices=none")
    assert library.rdram_connect(address.encode(), options, ctypes.c_int64(-1), byref(client)) == 0
    assert library.rdram_get(client, key, target, c_size_t(size), None) == 0


def call(name, *args):
    assert getattr(cuda, name)(*args) == 0, name


class OnDevice:
    """An array's twin, as another library would hand it over: NumPy's DLPack, with the address and device changed."""

    def __init__(self, array):
        self.like, self.address = array, c_void_p()
        call("cuMemAlloc_v2", byref(self.address), c_size_t(array.nbytes))
        call("cuMemcpy", self.address, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        call("cuCtxSynchronize")

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self):
        capsule = self.like.__dlpack__()
        tensor = DLTensorStart.from_address(capsule_pointer(capsule, b"dltensor"))
        tensor.data, tensor.device_type = self.address.value, 2
        return capsule

    def tobytes(self):
        host = np.empty_like(self.like)
        call("cuMemcpy", c_void_p(host.ctypes.data), self.address, c_size_t(host.nbytes))
        return host.tobytes()


# Each layout gives the place and the size of a block's buffers. All have the same total, so any can load what another has stored.
BLOCK_LAYOUTS = {
    "one on the host": [("host", 64)],
    "one on the device": [("device", 64)],
    "layers on the device": [("device", 4)] * 16,
    "mixed": [("host", 1), ("device", 30), ("device", 3), ("host", 23), ("device", 7)],
}


def new_block(layout, unit, value):
    """Cuts a value into buffers, whose sizes are the layout's times unit. A lone buffer is not put in a list."""
    buffers, offset = [], 0
    for place, units in layout:
        array = np.frombuffer(value, "B", units * unit, offset).copy()
        buffers.append(OnDevice(array) if place == "device" else array)
        offset += array.nbytes
    return buffers if len(buffers) > 1 else buffers[0]


def bytes_of(block):
    return b"".join(buffer.tobytes() for buffer in block) if isinstance(block, list) else block.tobytes()


def check_block_cache(client, unit):
    """Stores a prompt with a block of each layout, and loads it in each rotation of the layouts, so that every pair of them meets."""
    layouts, size = list(BLOCK_LAYOUTS.values()), 64 * unit
    hashes, values = list(BLOCK_LAYOUTS), [os.urandom(size) for _ in layouts]
    with BlockCache(client, "kv/", block_size=unit, timeout=60) as cache:
        sources = [new_block(layout, unit, value) for layout, value in zip(layouts, values, strict=True)]
        assert cache.store(hashes[:1], sources[:1]) == 1
        assert cache.store(hashes[1:], sources[1:], after=hashes[:1]) == len(hashes) - 1
        for turn in range(len(layouts)):
            rotated = layouts[turn:] + layouts[:turn]
            targets = [new_block(layout, unit, bytes(size)) for layout in [*rotated, rotated[0]]]
            assert cache.load([*hashes, "missing"], targets) == len(hashes)
            wrong = [name for name, target, value in zip(hashes, targets, values, strict=False) if bytes_of(target) != value]
            assert not wrong, f"blocks of {size} bytes have other bytes in rotation {turn}: {wrong}"


def main(address, transport):
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), c_int(0))
    call("cuCtxPushCurrent_v2", context)
    client = remotedram.Client(address, transport=transport, devices="none")
    for size in (8, 5 << 20):
        value = os.urandom(size)
        source = OnDevice(np.frombuffer(value, "float32").reshape(2, -1).copy())
        targets = [OnDevice(np.zeros(size, "B")) for _ in range(6)]
        client.put("k", source)
        client.put_parts("parts", [b"head", source, value], meta=b"m")
        assert client.get_many(["k", "parts"]) == [value, b"head" + value + value]

        client.get_into("k", targets[0])
        client.get_parts("parts", [(0, head := bytearray(4)), (4, targets[1])])
        with client.register(targets[2]):
            client.get_many_into({"k": targets[2]})
        client.get_into("k", remotedram.DeviceBuffer(targets[3].address.value, size))
        asyncio.run(remotedram.AsyncClient(address, transport=transport, devices="none").get_into("k", targets[4]))
        get_as_c_would(address, transport, b"k", targets[5].address, size)
        assert head == b"head" and [target.tobytes() == value for target in targets] == [True] * 6

    # The smallest blocks travel in requests and replies. The largest cross the edges of pinned windows and of staging buffers.
    for unit in (1, 1001, 70_001):
        check_block_cache(client, unit)

    with pytest.raises(remotedram.InvalidError, match="must be in the host's memory"):
        client.put("k", b"", meta=source)
    with pytest.raises(remotedram.InvalidError, match=r"no device for rocm memory.*found: cuda"):
        client.put("k", remotedram.DeviceBuffer(source.address.value, 8, "rocm"))


if __name__ == "__main__":
    main(*sys.argv[1:])
