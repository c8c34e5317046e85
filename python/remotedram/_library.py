"""Loads librdram, at its first use in each process.

The library holds a Go runtime, whose threads a fork leaves behind, and the dynamic loader opens a file only once. So a
child loads a copy of the file, which has a runtime of its own. The inherited library is never called again, and has
already closed its sockets.

UCX has a thread and locks too. If an ancestor has used it, the child also loads a copy of UCX. Those libraries find
each other by name, so the copies get new names. Only the UCX that the library links is copied: a wheel that bundles
one may share its process with the host's, which has other names.
"""

import mmap
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from . import _core
from ._errors import ForkError

PREFIX = Path(__file__).parent / "_prefix"
_LIBRARY = PREFIX / "lib" / "librdram.so"

# UCX's own libraries, each after those that it needs. libucm only holds the hooks in libc, which a process has once, and is shared.
_UCX_CORE = ("libucs", "libuct", "libucp")
# tools/bundle-ucx gives the libraries and symbols of a bundled UCX private names.
_IS_BUNDLED = (PREFIX / "lib" / "remotedram").is_dir()
_UCX_SUFFIX = r"rdram\.so" if _IS_BUNDLED else r"so\.0"
_UCX_SYMBOL = "remotedram_ucs_log_init" if _IS_BUNDLED else "ucs_log_init"
_UCX_FILE = re.compile(rf" (/.*/(libuc[pst]\w*)\.{_UCX_SUFFIX}[.\d]*(?: \(deleted\))?)$", re.MULTILINE)
_UCX_NAME = re.compile(rf"libuc[pst]\w*\.({_UCX_SUFFIX})\0".encode())
# libucs reads its settings from this path, which starts at its own folder.
_UCX_SETTINGS = "../etc/ucx/ucx.conf"
# A child cannot use a device that its parent's driver has opened.
_DEVICE_MODULE = re.compile("cuda|rocm|gaudi|_ze|_gda")
_MODULE_INITIALIZER = "ucs_module_global_init"

# The number of libraries that this process and its ancestors have loaded.
_loads = 0
# The file that the first of them came from.
_original: os.stat_result
_lock = threading.RLock()
# Before a fork these run from the last to the first, so no library is loaded between the pause and its end.
os.register_at_fork(before=_core.pause_for_fork, after_in_parent=_core.resume_after_fork)
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def load() -> None:
    """Does nothing if this process has a library already."""
    global _loads, _original
    with _lock:
        if _core.is_loaded():
            return
        # UCX would patch libc's memory calls, which is slow and serves only a cache that is off.
        with _variable("UCX_MEM_EVENTS", os.environ.get("UCX_MEM_EVENTS", "n")):
            if _loads == 0:
                _core.load(_LIBRARY, os.RTLD_LOCAL)
                _loads, _original = 1, _LIBRARY.stat()
                return
            _loads += 1
            try:
                _load_copies()
            except OSError as error:
                raise ForkError(f'this fork cannot load its own copy of the library: {error}; start workers with "spawn"') from error


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Sets a variable for the libraries that load meanwhile. os.environ keeps the value to go back to."""
    os.putenv(name, value)
    try:
        yield
    finally:
        if name in os.environ:
            os.putenv(name, os.environ[name])
        else:
            os.unsetenv(name)


def _load_copies() -> None:
    now = _LIBRARY.stat()
    if (now.st_ino, now.st_mtime_ns) != (_original.st_ino, _original.st_mtime_ns):
        raise OSError("the package has been reinstalled since its parent loaded it")
    ucx = _used_ucx()
    # A UCX that was loaded globally, as by MPI, would otherwise take the place of its copy.
    flags = os.RTLD_DEEPBIND if ucx and _core.is_global(_UCX_SYMBOL) else os.RTLD_LOCAL
    # Each descriptor stays open until the end, so that no two copies have the same path.
    # The copy of UCX must not look for modules, since those that it found would belong to the original.
    with ExitStack() as files, _variable("UCX_MODULE_DIR", os.devnull):
        for name, path in ucx:
            settings = files.enter_context(_open_settings(Path(path))) if name == "libucs" else None
            copy = files.enter_context(_copy(Path(path), rename_ucx=True, settings=settings))
            _core.load_dependency(copy, flags, None if name in _UCX_CORE else _MODULE_INITIALIZER)
        _core.load(files.enter_context(_copy(_LIBRARY, rename_ucx=bool(ucx))), flags)


def _used_ucx() -> list[tuple[str, str]]:
    """Returns the names and paths of UCX's libraries in the order to load, or none if it has not started."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    paths = {name: path for path, name in _UCX_FILE.findall(maps)}
    # UCX loads its modules when it starts. A module's name begins with that of the module that it needs.
    modules = sorted(paths.keys() - set(_UCX_CORE))
    if not modules:
        return []
    names = [*_UCX_CORE, *(module for module in modules if not _DEVICE_MODULE.search(module))]
    return [(name, paths[name]) for name in names if name in paths]


@contextmanager
def _open_settings(libucs: Path) -> Iterator[int | None]:
    """Yields a descriptor of the ucx.conf that came with libucs, or None if there is none to read."""
    path = libucs.parent / _UCX_SETTINGS
    if not os.access(path, os.R_OK):
        yield None
        return
    with path.open("rb") as file:
        yield file.fileno()


@contextmanager
def _copy(library: Path, *, rename_ucx: bool, settings: int | None = None) -> Iterator[str]:
    """Yields the path of a copy in memory, which lasts for as long as it is loaded.

    A copy of libucs reads its ucx.conf from the descriptor `settings`, which must stay open until it has loaded.
    """
    with library.open("rb") as source, open(_core.memory_file(library.name), "r+b") as copy:
        shutil.copyfileobj(source, copy, 1 << 20)
        copy.flush()
        if rename_ucx:
            with mmap.mmap(copy.fileno(), 0) as image:
                _rename_ucx(image)
                if settings is not None:
                    _redirect_settings(image, settings)
        # The loader also knows a library by its path, and an ancestor's copy may have had this descriptor.
        yield f"/proc/self/fd/{'./' * _loads}{copy.fileno()}"


def _rename_ucx(image: mmap.mmap) -> None:
    """Turns each name such as libucs.so.0 into one such as libucs.0002, of the same length."""
    for start, end in [name.span(1) for name in _UCX_NAME.finditer(image)]:
        image[start:end] = b"%0*d" % (end - start, _loads)


def _redirect_settings(libucs: mmap.mmap, descriptor: int) -> None:
    """Replaces the path of ucx.conf. The copy's folder is /proc/self/fd, where a descriptor's number is a file's name."""
    start = libucs.find(_UCX_SETTINGS.encode() + b"\0", 0)
    if start >= 0:
        name = b"%d\0" % descriptor
        libucs[start : start + len(name)] = name
