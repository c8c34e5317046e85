"""Checkpoints of torch.distributed.checkpoint, at URLs such as rdram://node1:7400/run7/step-100.

All of these take Client's options too, such as transport and credentials.
"""

from ._folders import clear_unfinished, keep_last, latest, list_checkpoints
from ._reader import CheckpointReader
from ._writer import CheckpointWriter

__all__ = ["CheckpointReader", "CheckpointWriter", "clear_unfinished", "keep_last", "latest", "list_checkpoints"]
