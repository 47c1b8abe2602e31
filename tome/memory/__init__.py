"""The on-disk table of mentions. Only `table`, `retrieval`, `placement` and `compression` import JAX."""

from tome.memory.build import MemoryBuildConfig, RowEncoder
from tome.memory.store import Memory, MemoryInfo, Row

__all__ = ["Memory", "MemoryBuildConfig", "MemoryInfo", "Row", "RowEncoder"]
