"""Checkpoints of torch.distributed.checkpoint, at URLs such as rdram://node1:7400/run7/step-100.

All of these take Client's options too, such as transport and credentials.
"""

from ._by_id import load_urls_with_our_reader
from ._convert import export_checkpoint, import_checkpoint
from ._folders import clear_unfinished, keep_last, latest, list_checkpoints
from ._reader import CheckpointReader
from ._writer import CheckpointWriter

__all__ = [
    "CheckpointReader",
    "CheckpointWriter",
    "clear_unfinished",
    "export_checkpoint",
    "import_checkpoint",
    "keep_last",
    "latest",
    "list_checkpoints",
]

load_urls_with_our_reader()
