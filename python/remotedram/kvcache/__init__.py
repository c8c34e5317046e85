"""The KV caches of LLM servers.

``BlockCache`` is for any program. The modules ``vllm``, ``sglang`` and ``lmcache`` are plugins that those servers load.
"""

from ._cache import BlockCache

__all__ = ["BlockCache"]
