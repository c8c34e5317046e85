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

    with pytest.raises(remotedram.InvalidError, match="must be in the host's memory"):
        client.put("k", b"", meta=source)
    with pytest.raises(remotedram.InvalidError, match=r"no device for rocm memory.*found: cuda"):
        client.put("k", remotedram.DeviceBuffer(source.address.value, 8, "rocm"))


if __name__ == "__main__":
    main(*sys.argv[1:])
