"""A persistent cache of traced programs, in the format of `jax.export`.

JAX's compilation cache is keyed by the lowered program, so each process still traces and lowers the model, which takes
several times as long as answering a question. This cache is keyed by the inputs of tracing instead.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
import xxhash

from tome.search.devices import get_cpu_features
from tome.storage import compute_fingerprint, get_cache_directory

_CHECKSUM_BYTES = 8


def _compute_source_fingerprint() -> str:
    digest = xxhash.xxh3_64()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_SOURCE_FINGERPRINT = _compute_source_fingerprint()  # at import, since the files may change while a process runs


def call_with_trace_cache(function: Callable[..., Any], key: str, *arguments: Any) -> Any:
    """Returns `function(*arguments)` inside `jax.jit` on one CPU device, and traces it only if no process has yet.

    `function` must run only this package's code and no host callback. `key` must identify it and its closure.
    """
    if not (jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]):
        return function(*arguments)
    leaves, tree = jax.tree.flatten(arguments)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type) for leaf in leaves]
    versions = _SOURCE_FINGERPRINT, jax.__version__, jaxlib.__version__, flax.__version__, np.__version__
    fingerprint = compute_fingerprint(repr((key, tree, shapes, versions, jax.config.values, get_cpu_features())))
    path = get_cache_directory() / "traced" / fingerprint
    if (content := _read_entry(path)) is None:
        flat_function = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
        _write_entry(path, content := jax.export.export(flat_function)(*shapes).serialize())
    return jax.export.deserialize(content).call(*leaves)


def _read_entry(path: Path) -> bytearray | None:
    """Returns None if `path` is unreadable or corrupt."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if xxhash.xxh3_64_digest(content := stored[_CHECKSUM_BYTES:]) == stored[:_CHECKSUM_BYTES]:
            return bytearray(content)
    return None


def _write_entry(path: Path, content: bytearray) -> None:
    """Writes `path` in place: its checksum exposes an incomplete write, and a read-only cache is only slower."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(xxhash.xxh3_64_digest(content) + content)
