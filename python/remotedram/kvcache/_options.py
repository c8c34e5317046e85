"""The options that every server's plugin takes."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from .._errors import InvalidError
from ._cache import BlockCache


@dataclass(frozen=True)
class Options:
    address: str | None = None
    prefix: str = "kv/"
    namespace: str = ""
    near: bool = False
    timeout: float = 1.0

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Refuses an unknown option, because a misspelled namespace would let two caches mix."""
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise InvalidError(f"remotedram has no option {name!r}; its options are {', '.join(known)}")
        return cls(**given)

    def __post_init__(self) -> None:
        is_number = type(self.timeout) in (int, float)
        self._require("address", isinstance(self.address, str | None), "a string")
        self._require("prefix", isinstance(self.prefix, str), "a string")
        self._require("namespace", isinstance(self.namespace, str), "a string")
        self._require("near", isinstance(self.near, bool), "true or false")
        self._require("timeout", is_number and 0 < self.timeout < math.inf, "a positive number of seconds")

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise InvalidError(f"remotedram's option {name!r} must be {expected}, not {getattr(self, name)!r:.100}")

    def open_cache(self, server: str, layout: Mapping[str, object], **identity: Any) -> BlockCache:
        """Opens the cache of a server. identity is BlockCache's model, dtype, block_size and rank.

        layout holds everything else that changes a block's bytes. Keys carry only its digest, since it may name every layer.
        """
        description = json.dumps([self.namespace, layout], sort_keys=True, default=str)
        digest = hashlib.sha256(description.encode()).hexdigest()[:32]
        return BlockCache(self.address, self.prefix, layout=f"{server}-{digest}", near=self.near, timeout=self.timeout, **identity)
