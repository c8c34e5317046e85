"""Runs batches in the library's background, and wakes asyncio's loop when they are done."""

import asyncio
import atexit
import ctypes
import itertools
import select
import weakref

from . import _native
from ._batch import Batch
from ._calls import Call, T
from ._errors import FullError

# Below the library's limit, so that more calls wait instead of failing.
_MAX_IN_FLIGHT = 4096
# Waits count apart, and never queue: what would end them may be queued behind them.
_MAX_WAITS = 32768


class _Queue:
    """One loop's queue, which lives as long as the loop polls it.

    A signal handler may raise between any two lines here, so no step may be the only record of a completion.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = weakref.ref(loop)
        self._library = _native.library()
        handle, fd = ctypes.c_uint64(), ctypes.c_int()
        _native.check(self._library.rdram_queue_open(handle, fd))
        self._handle = handle.value
        self._tags = itertools.count()
        self._room, self._room_for_waits = asyncio.Semaphore(_MAX_IN_FLIGHT), asyncio.Semaphore(_MAX_WAITS)
        self._completions, self._collected = (_native.Completion * 64)(), ctypes.c_size_t()
        self._waiters: dict[int, asyncio.Future[None]] = {}
        # The library may touch a batch's memory until the batch completes or the queue is released.
        self._batches: dict[int, Batch] = {}
        _native.release_with(self, self._handle, self._batches)
        loop.add_reader(fd.value, self._collect)

    def _collect(self) -> None:
        self._deliver()
        _native.check(self._library.rdram_collect(self._handle, self._completions, len(self._completions), self._collected))
        self._deliver()

    def _deliver(self) -> None:
        for done in self._completions[: self._collected.value]:
            if batch := self._batches.get(done.tag):
                batch.message, batch.in_flight = _native.decode(done.message), False
            if (waiter := self._waiters.get(done.tag)) and not waiter.done():
                waiter.set_result(None)
            self._waiters.pop(done.tag, None)
            self._batches.pop(done.tag, None)
        self._collected.value = 0

    async def run(self, client: int, batch: Batch, timeout_ms: int) -> None:
        waits = len(batch.ops) == 1 and batch.ops[0].verb == _native.Verb.WAIT
        if waits and self._room_for_waits.locked():
            raise FullError(f"an event loop may have {_MAX_WAITS} waits at once")
        async with self._room_for_waits if waits else self._room:
            tag, cancelled = next(self._tags), None
            self._batches[tag], batch.in_flight = batch, True
            if status := self._library.rdram_submit(self._handle, client, batch.ops, len(batch.ops), timeout_ms, tag):
                self._batches.pop(tag).in_flight = False
                _native.check(status)
            # A cancelled task still waits, so that nothing touches its buffers once it has ended.
            while batch.in_flight:
                self._waiters[tag] = asyncio.get_running_loop().create_future()
                try:
                    await self._waiters[tag]
                except asyncio.CancelledError as error:
                    cancelled = error
                    self._library.rdram_cancel(self._handle, tag)
                    self._deliver()
            if cancelled is not None:
                raise cancelled

    def leak(self) -> None:
        """Keeps what is in flight at exit from being freed under the library."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._batches))


_queues: weakref.WeakValueDictionary[int, _Queue] = weakref.WeakValueDictionary()


@atexit.register
def _at_exit() -> None:
    # The queues stay open, since other handlers may yet make calls.
    for queue in _queues.values():
        queue.leak()


async def run(client: int, batch: Batch, timeout_ms: int) -> None:
    loop = asyncio.get_running_loop()
    queue = _queues.get(id(loop))
    if queue is None or queue.loop() is not loop:
        queue = _queues[id(loop)] = _Queue(loop)
    await queue.run(client, batch, timeout_ms)


def run_interruptibly(client: int, call: Call[T], timeout_ms: int) -> T:
    """Blocks in Python, where signal handlers run, instead of in the library."""
    library, queue, fd = _native.library(), ctypes.c_uint64(), ctypes.c_int()
    try:
        _native.check(library.rdram_queue_open(queue, fd))
        ready = select.poll()
        ready.register(fd.value, select.POLLIN)
        while True:
            batch, done, count = next(call), _native.Completion(), ctypes.c_size_t()
            _native.check(library.rdram_submit(queue, client, batch.ops, len(batch.ops), timeout_ms, 0))
            while not count.value:
                ready.poll()
                _native.check(library.rdram_collect(queue, done, 1, count))
            batch.message = _native.decode(done.message)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        _native.release(queue.value)  # which cancels the batch, and waits for it
        call.close()
