import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import remotedram


@pytest.fixture(scope="module")
def driver(checkout, tmp_path_factory):
    """The variables with which a process finds a CUDA driver."""
    if os.environ.get("RDRAM_TEST_CUDA") == "real":
        return {}
    folder = tmp_path_factory.mktemp("driver")
    for name, source in {"libcuda.so.1": "cuda.c", "libnvidia-ml.so.1": "nvml.c"}.items():
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / name, checkout / "tests/device/pretend" / source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def test_cuda_memory(driver, address, transport):
    command = [sys.executable, Path(__file__).with_name("cuda_user.py"), address, transport]
    ended = subprocess.run(
        command, env=os.environ | driver | {"RDRAM_LOG_LEVEL": "debug"}, check=False, capture_output=True, text=True, timeout=300
    )
    assert ended.returncode == 0, ended.stderr
    assert f"type=cuda device=GPU0 node={address} route={'direct' if transport == 'shm' else 'staged'} reason=" in ended.stderr


def test_a_missing_device_is_an_error(client):
    with pytest.raises(remotedram.InvalidError, match=r"no device for gaudi memory.*found:"):
        client.put("k", remotedram.DeviceBuffer(4096, 8, "gaudi"))
    for arguments in [(4096, 8, "tpu"), (4096, -1), (-1, 8), (2**64 - 1, 8)]:
        with pytest.raises(remotedram.InvalidError):
            remotedram.DeviceBuffer(*arguments)


def test_memory_of_unknown_type_is_refused_or_detected(client):
    client.put("k", b"value")
    # A device's memory looks like this if UCX has no driver for it.
    with mmap.mmap(-1, 4096) as unreadable:
        address = ctypes.addressof(ctypes.c_char.from_buffer(unreadable))
        client.get_into("k", remotedram.DeviceBuffer(address, 5))
        assert unreadable[:5] == b"value"
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(4096), 0) == 0
        for call in (client.put, client.get_into):
            with pytest.raises(remotedram.InvalidError, match="cannot read address"):
                call("k", remotedram.DeviceBuffer(address, 5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.complex64])
def test_torch_tensors(client, dtype):
    source = torch.randn(30, 20).to(dtype)
    for view in (source, source.T, source[3:], source[0, 0], source[:0], source.conj()):
        client.put("k", view)
        assert client.get_into("k", target := torch.empty(view.shape, dtype=dtype))[0] == view.nbytes
        assert torch.equal(target.to(torch.complex64), view.to(torch.complex64))


def test_parameters_are_filled_and_odd_tensors_refused(client):
    client.put("k", torch.ones(4, 4, requires_grad=True))
    client.get_into("k", parameter := torch.nn.Parameter(torch.zeros(4, 4)))
    assert parameter.sum() == 16
    (freed := torch.zeros(4, 4)).untyped_storage().resize_(63)
    for tensor in (freed, torch.zeros(4, 4).T, torch.zeros(4, 4, device="meta"), torch.zeros(4, 4).to_sparse()):
        with pytest.raises(remotedram.InvalidError):
            client.get_into("k", tensor)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_on_the_host(client):
    source, target = np.arange(24).reshape(2, 3, 4), np.zeros(12, int)
    references = sys.getrefcount(target)
    client.put("k", OnlyDLPack(source[1:]))
    client.get_into("k", OnlyDLPack(target))
    leaked = sys.getrefcount(target) - references
    assert target.tolist() == list(range(12, 24)) and not leaked
    target.flags.writeable = False
    for array, text in [(target, "cannot be written"), (source.T, "C-contiguous")]:
        with pytest.raises(remotedram.InvalidError, match=text):
            client.get_into("k", OnlyDLPack(array))


def test_the_preference_for_transports(address):
    assert "tcp/lo" in remotedram.Client(address, transport="ucx", ucx_transports=["dc", "tcp"], ucx_workers=2, gaudi_order=False).path()
    for options, text in [({"ucx_transports": "srd"}, "found: "), ({"ucx_transports": "rc,tpc"}, "tpc"), ({"ucx_workers": 0}, "above 0")]:
        with pytest.raises(remotedram.InvalidError, match=text):
            remotedram.Client(address, **options)
