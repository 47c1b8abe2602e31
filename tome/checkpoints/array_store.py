"""Reads the OCDBT store in which Orbax saves a checkpoint's `weights` or `optimizer` item.

Inference reads it with TensorStore alone, since importing Orbax takes longer than reading a small model.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorstore

from tome.errors import CorruptFileError
from tome.io.paths import alias_directory, create_plain_directory
from tome.storage import Directory

_ROOT_MANIFEST = "manifest.ocdbt"
_PROCESS_STORES = "ocdbt.process_*"
_INDEX_CACHE_BYTES = 100_000_000  # for the nodes of the store's B-tree, which every read traverses
_PARALLEL_READ_COUNT = 32  # bounds the decoded arrays in host memory


@contextlib.contextmanager
def open_store(directory: Directory) -> Iterator[str]:
    """Yields a path from which Orbax can restore `directory`. Errors in the block become `CorruptFileError`."""
    if not directory.is_local and _ROOT_MANIFEST not in directory:
        raise CorruptFileError(f"{directory}/{_ROOT_MANIFEST} is missing. Copy the stage to a local disk and retry.")
    with alias_directory(directory.url) if _ROOT_MANIFEST in directory else _overlay_store(directory.path) as path:
        try:
            if _ROOT_MANIFEST not in directory:
                _merge_process_stores(path)
            yield path
        except Exception as error:  # Orbax and TensorStore raise many types, including plain `Exception`
            cause = str(error).partition(" [")[0].replace(path, directory.url)  # omits TensorStore's long spec
            raise CorruptFileError(f"{directory} cannot be restored: {cause.rstrip('.')}.") from error


@contextlib.contextmanager
def _overlay_store(directory: Path) -> Iterator[str]:
    """Yields a temporary symlink copy of the immutable `directory`, to which a root manifest can be added.

    Orbax wrote no root manifest if it was given a path with brackets or a backslash.
    """
    with create_plain_directory() as overlay:
        entries = {path.name: path for path in (*_find_misplaced_stores(directory), *directory.iterdir())}
        for name, path in entries.items():
            if name != "d":  # the root's data files, which the merge writes
                (overlay / name).symlink_to(path)
        yield str(overlay)


def _find_misplaced_stores(directory: Path) -> list[Path]:
    """Finds the stores of `directory` that TensorStore wrote elsewhere, having read each backslash as a slash."""
    if "\\" not in str(checkpoints_directory := directory.parents[1]):
        return []
    pattern = f"unfinished-{directory.parent.name}.orbax-*/{directory.name}.orbax-*/{_PROCESS_STORES}"
    return list(Path(str(checkpoints_directory).replace("\\", "/")).glob(pattern))


def _merge_process_stores(path: str) -> None:
    import orbax.checkpoint as ocp
    from etils import epath
    from orbax.checkpoint.serialization.tensorstore_utils import get_ts_context

    merge = ocp.type_handlers.merge_ocdbt_per_process_files(epath.Path(path), get_ts_context(), use_zarr3=False)
    with ThreadPoolExecutor(1) as executor:  # the caller's thread may have a running event loop, as in a notebook
        executor.submit(asyncio.run, merge).result()


def read_array_shapes(directory: Directory) -> dict[str, tuple[int, ...]]:
    """Decodes each array in `directory` in turn and returns the shapes by name. Uses no device or other process."""
    with open_store(directory) as path:
        return {name: array.read().result().shape for name, array in _open_arrays(directory, path).items()}


def iterate_arrays(directory: Directory, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the arrays in `directory` by name, decoding several in parallel. They must have exactly `shapes`."""
    with open_store(directory) as path:
        arrays = _open_arrays(directory, path)
        for name, shape in shapes.items():
            if name not in arrays:
                raise ValueError(f"'{name}' is missing")
            if arrays[name].shape != shape:
                raise ValueError(f"'{name}' has the shape {arrays[name].shape}, but the model expects {shape}")
        if unexpected_names := arrays.keys() - shapes.keys():
            raise ValueError(f"the model has no weight '{min(unexpected_names)}'")
        for names in itertools.batched(arrays, _PARALLEL_READ_COUNT, strict=False):
            futures = {name: arrays[name].read() for name in names}
            yield from ((name, future.result()) for name, future in futures.items())


def _open_arrays(directory: Directory, path: str) -> dict[str, tensorstore.TensorStore]:
    """Opens the Zarr array of each leaf that Orbax lists in `directory`. `path` comes from `open_store`."""
    leaves = json.loads(directory.read_bytes("_METADATA"))["tree_metadata"].values()
    keys = (leaf["key_metadata"] for leaf in leaves if not leaf["value_metadata"]["skip_deserialize"])  # not empty
    base = {"driver": "file", "path": f"{path}/"} if directory.is_local else f"{path}/"
    cache_pool = {"total_bytes_limit": _INDEX_CACHE_BYTES}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base, "cache_pool": cache_pool}).result()
    spec = {"driver": "zarr", "fill_missing_data_reads": False}
    spec |= {"recheck_cached_data": False, "recheck_cached_metadata": False}  # the store is immutable
    names = [".".join(key["key"] for key in path_keys) for path_keys in keys]
    futures = {name: tensorstore.open(spec, kvstore=store / f"{name}/", read=True) for name in names}
    return {name: future.result() for name, future in futures.items()}
