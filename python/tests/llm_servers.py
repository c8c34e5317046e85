"""What the tests of the LLM servers' plugins share. The servers themselves are not installed."""

import hashlib
import importlib
import sys
import threading
import time
from types import ModuleType

import pytest

import remotedram
from remotedram.kvcache import BlockCache

# A healthy node never takes this long, even on a busy machine.
PATIENT = 120


def import_plugin(name, stand_ins):
    """Imports a plugin while stand_ins, which maps module names to their attributes, takes the place of its server."""
    modules = {}
    for path, attributes in stand_ins.items():
        parts = path.split(".")
        for length in range(1, len(parts) + 1):
            package = ".".join(parts[:length])
            modules.setdefault(package, ModuleType(package))
        vars(modules[path]).update(attributes)
    with pytest.MonkeyPatch.context() as patch:
        for path, module in modules.items():
            patch.setitem(sys.modules, path, module)
        return importlib.import_module(f"remotedram.kvcache.{name}")


def chain(text):
    """Returns chained hashes for a prompt that has one block for each item of text."""
    hashes = []
    previous = b""
    for item in text:
        previous = hashlib.sha256(previous + str(item).encode()).digest()
        hashes.append(previous)
    return hashes


def content(name, size):
    """Returns the bytes that the model would compute for a block."""
    return hashlib.shake_128(repr(name).encode()).digest(size)


def evict(address, value):
    """Removes the one block that holds value."""
    with remotedram.Client(address) as client:
        (key,) = [entry.key for entry in client.list("kv/") if value in client.get(entry.key)]
        client.delete(key)


def until(condition):
    deadline = time.monotonic() + 2 * PATIENT
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return result


def kill(node):
    node._process.kill()
    node._process.wait()


def record_calls(monkeypatch, method):
    """Returns a list that gets the `after` and the hashes of each call of a BlockCache method. The calls still take effect."""
    calls = []
    original = getattr(BlockCache, method)

    def record(cache, hashes, *buffers, **options):
        calls.append((list(options.get("after", ())), list(hashes)))
        return original(cache, hashes, *buffers, **options)

    monkeypatch.setattr(BlockCache, method, record)
    return calls


def break_calls(monkeypatch, *methods):
    def fail(*args, **kwargs):
        raise RuntimeError("a planted fault")

    for method in methods:
        monkeypatch.setattr(BlockCache, method, fail)


class Gate:
    """Holds the calls of a BlockCache method until it is opened."""

    def __init__(self, monkeypatch, method):
        self.reached = threading.Event()
        self.opened = threading.Event()
        original = getattr(BlockCache, method)

        def hold(*args, **kwargs):
            self.reached.set()
            assert self.opened.wait(PATIENT)
            return original(*args, **kwargs)

        monkeypatch.setattr(BlockCache, method, hold)
