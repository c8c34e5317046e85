"""A file system for fsspec, which finds it by itself for a URL such as rdram://node1:7400/results/a.csv."""

from ._filesystem import RdramFileSystem

__all__ = ["RdramFileSystem"]
