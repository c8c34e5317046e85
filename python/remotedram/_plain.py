"""Blocking gets and puts with no options. They reuse their op, which spares them half of their time in Python."""

from . import _native
from ._batch import Batch, encode_key
from ._memory import Borrowed
from ._native import Verb
from ._types import Buffer, Info, Key


class _Reusable(Batch):
    def __init__(self, verb: Verb) -> None:
        super().__init__(verb, [b""])
        self._op, self._fills, self._library = self.ops[0], verb == Verb.GET, _native.library()
        self.result = self._op.result

    def run(self, client: int, key: Key, buffer: Buffer, timeout_ms: int) -> None:
        op = self._op
        op.key = encoded = encode_key(key)
        op.key_size = len(encoded)
        borrowed = Borrowed(buffer, writable=self._fills)
        try:
            op.data, op.size, op.memory = borrowed.address, borrowed.size, borrowed.memory
            failed = self._library.rdram_run(client, self.ops, 1, timeout_ms)
            if failed:
                self._keys, self.message = [key], _native.decode(self._library.rdram_last_error())
        finally:
            borrowed.release()
        if failed:
            self.check(0)


# A call takes its op out, so no other thread or signal handler can have the same.
_gets: list[_Reusable] = []
_puts: list[_Reusable] = []


def get_into(client: int, key: Key, buffer: Buffer, timeout_ms: int) -> tuple[int, Info]:
    try:
        get = _gets.pop()
    except IndexError:
        get = _Reusable(Verb.GET).want_meta()
    get.run(client, key, buffer, timeout_ms)
    found = get.result.count, get.info(0)
    _gets.append(get)
    return found


def put(client: int, key: Key, value: Buffer, timeout_ms: int) -> bytes:
    try:
        write = _puts.pop()
    except IndexError:
        write = _Reusable(Verb.PUT)
    write.run(client, key, value, timeout_ms)
    generation = bytes(write.result.generation)
    _puts.append(write)
    return generation
