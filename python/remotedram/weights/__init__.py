"""A model's weights, which a trainer publishes and any number of workers load. Each load has the tensors of one version."""

from ..versions import wait
from ._load import Weights, load
from ._publish import publish
from ._safetensors import export_safetensors, import_safetensors
from ._tensors import Shard

__all__ = ["Shard", "Weights", "export_safetensors", "import_safetensors", "load", "publish", "wait"]
