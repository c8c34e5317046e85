"""Has ``load(state, checkpoint_id=URL)`` open every checkpoint that latest can name.

Given only an id, PyTorch chooses from a fixed list of readers, and those know only its files. A save by id is left
as it is, since a process that has not imported this package must be able to load it.
"""

import inspect
from typing import Any

import fsspec.config
from torch.distributed.checkpoint import state_dict_loader

from .._client import Client
from .._saves.place import is_url
from ._reader import CheckpointReader


def _configured_options() -> dict[str, Any]:
    """Returns the options of a client with which fsspec would open the URL, as it does for a save."""
    known = inspect.signature(Client).parameters.keys() - {"address"}
    return {name: value for name, value in fsspec.config.conf.get("rdram", {}).items() if name in known}


def load_urls_with_our_reader() -> None:
    loader: Any = state_dict_loader
    choose = loader._storage_setup

    def choose_ours(storage: Any, checkpoint_id: Any, *args: Any, **kwargs: Any) -> Any:
        if storage is None and checkpoint_id and is_url(checkpoint_id):
            return CheckpointReader(checkpoint_id, **_configured_options())
        return choose(storage, checkpoint_id, *args, **kwargs)

    loader._storage_setup = choose_ours
