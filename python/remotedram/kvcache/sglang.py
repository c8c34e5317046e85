"""A storage backend for SGLang's HiCache. docs/llm-servers.md shows how to turn it on.

Each rank has its own backend. SGLang calls it from three threads, for lookups, loads and stores, and the calls may block. SGLang
never restarts a thread that an exception has ended, so after start-up every failure is reported as a miss.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache import hicache_storage

from .._errors import InvalidError
from .._tensors import DeviceBuffer
from ._cache import BlockCache
from ._options import Options

__all__ = ["RemoteDramStorage"]

# SGLang's own settings share a dictionary with the plugin's options.
_SGLANG_SETTINGS = ("backend_name", "module_path", "class_name", "interface_v1", "tp_lcm_size")
_SGLANG_SETTING_PREFIXES = ("hicache_", "prefetch_")

# SGLang splits a load or a store into batches of this many pages.
_BATCH_SIZE: int = getattr(hicache_storage, "STORAGE_BATCH_SIZE", 128)

# Wrong guesses could join prompts into one chain without end, so a chain that is built from batches stops at this many pages.
_MAX_CHAIN = 16_384

_logger = logging.getLogger("remotedram.kvcache")


class RemoteDramStorage(hicache_storage.HiCacheStorage):  # type: ignore[misc]
    """Keeps the pages of SGLang's host pool in a remotedram cluster."""

    # Both are set by register_mem_pool_host, which SGLang calls before it starts its threads.
    _pool: Any
    _cache: BlockCache

    def __init__(self, storage_config: Any, factory_arguments: object = None) -> None:
        settings = storage_config.extra_config or {}
        if not settings.get("interface_v1"):
            raise InvalidError('remotedram needs "interface_v1": 1 in --hicache-storage-backend-extra-config')
        self._config = storage_config
        self._options = Options.parse({name: value for name, value in settings.items() if not _is_sglang_setting(name)})
        self._loads = _Batches()
        self._stores = _Batches()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._pool = mem_pool_host
        self._cache = _open_cache(self._options, self._config, mem_pool_host)
        memory = mem_pool_host.kv_buffer
        for tensor in memory if isinstance(memory, list | tuple) else [memory]:
            if tensor is not None:
                self._cache.register(tensor)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if host_pool_name != "kv":
            raise InvalidError(f"remotedram stores only SGLang's KV pool, and this model also needs the pool '{host_pool_name}'")

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        try:
            return self._cache.match(keys)
        except Exception:
            _logger.exception("a lookup failed")
            return 0

    def batch_get_v1(self, keys: Sequence[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move_pages(self._cache.load, self._loads, keys, host_indices, extra_info)

    def batch_set_v1(self, keys: Sequence[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move_pages(self._cache.store, self._stores, keys, host_indices, extra_info)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def clear(self) -> None:
        _logger.warning("other servers may share the cache, so it was not cleared; run `rdram rm --prefix %s`", self._options.prefix)

    def close(self) -> None:
        # SGLang also closes a backend whose start-up failed.
        if hasattr(self, "_cache"):
            self._cache.close()

    # The next four calls copy each page. The base class requires them, but with interface_v1 SGLang does not use them.

    def get(self, key: str, *args: Any, **kwargs: Any) -> None:
        return None

    def batch_get(self, keys: Sequence[str], *args: Any, **kwargs: Any) -> list[None]:
        return [None] * len(keys)

    def set(self, key: str, *args: Any, **kwargs: Any) -> bool:
        return False

    def batch_set(self, keys: Sequence[str], *args: Any, **kwargs: Any) -> bool:
        return False

    def _move_pages(
        self, move: Callable[..., int], batches: "_Batches", keys: Sequence[str], host_indices: Any, extra_info: Any
    ) -> list[bool]:
        try:
            prefix_keys = getattr(extra_info, "prefix_keys", None)
            after = batches.begin(keys, prefix_keys)
            count = move(keys, _locate_pages(self._pool, host_indices, len(keys)), after=after)
            batches.end(after, keys[:count])
        except Exception:
            _logger.exception("a transfer failed")
            count = 0
        return [index < count for index in range(len(keys))]


class _Batches:
    """Finds the pages that come before each batch of one thread.

    SGLang's prefix_keys names them, except in an operation that starts at a prompt's first page. Each batch of that operation gets
    the same empty list, so a batch continues the one before it if that one was full, succeeded, and had the very same list.
    Without hicache_storage_pass_prefix_keys the list is always None, and this is a guess. A wrong guess only keeps pages longer.
    """

    def __init__(self) -> None:
        self._prefix_keys: list[str] | None = None
        self._moved: list[str] = []

    def begin(self, keys: Sequence[str], prefix_keys: list[str] | None) -> list[str]:
        """Returns the keys before a batch."""
        moved = self._moved
        continues = prefix_keys is self._prefix_keys and set(keys).isdisjoint(moved)
        self._prefix_keys = prefix_keys
        self._moved = []
        if prefix_keys:
            return list(prefix_keys)
        return moved if continues else []

    def end(self, after: list[str], moved: Sequence[str]) -> None:
        if len(moved) == _BATCH_SIZE and len(after) < _MAX_CHAIN:
            self._moved = [*after, *moved]


def _is_sglang_setting(name: str) -> bool:
    return name in _SGLANG_SETTINGS or name.startswith(_SGLANG_SETTING_PREFIXES)


def _open_cache(options: Options, config: Any, pool: Any) -> BlockCache:
    if getattr(pool, "dcp_size", 1) > 1:
        raise InvalidError("remotedram does not support SGLang's decode context parallelism")
    # Asking for one page makes a pool that cannot give addresses fail now, and not at the first request.
    first_page = pool.get_page_buffer_meta(torch.arange(pool.page_size))
    if not first_page or not first_page[1]:
        raise InvalidError(f"remotedram does not support {type(pool).__name__}, which gives no addresses for its pages")

    if not config.model_name and not options.namespace:
        raise InvalidError('SGLang gives no name for the model, so remotedram needs a "namespace" to tell it from others')

    # With MLA, all tensor-parallel ranks have the same pages. Only rank 0 stores them, and every rank loads them.
    tp_rank, tp_size = (0, 1) if config.is_mla_model else (config.tp_rank, config.tp_size)
    layout = {
        "mla": config.is_mla_model,
        "tp_size": tp_size,
        "pp": [config.pp_rank, config.pp_size],
        "cp": [config.attn_cp_rank, config.attn_cp_size],
        "layers": [pool.start_layer, pool.end_layer],
        "layout": pool.layout,
        "format": getattr(pool, "storage_format_tag", None),
        "piece_sizes": list(first_page[1]),
    }
    # The host pool calls every 8-bit float uint8. Only the device's pool tells those types apart.
    dtype = getattr(pool, "device_pool", pool).dtype
    return options.open_cache("sglang", layout, model=config.model_name or "", dtype=dtype, block_size=pool.page_size, rank=tp_rank)


def _locate_pages(pool: Any, host_indices: Any, page_count: int) -> list[list[DeviceBuffer]]:
    """Returns the pieces of each page. A page may have one piece, one each for K and V, or two for each layer."""
    if page_count == 0:
        return []
    addresses, sizes = pool.get_page_buffer_meta(host_indices)
    pieces = [DeviceBuffer(address, size, "host") for address, size in zip(addresses, sizes, strict=True)]
    if len(host_indices) != page_count * pool.page_size or len(pieces) % page_count:
        raise InvalidError(f"{len(host_indices)} tokens in {len(pieces)} pieces are not {page_count} pages")
    per_page = len(pieces) // page_count
    return [pieces[start : start + per_page] for start in range(0, len(pieces), per_page)]
