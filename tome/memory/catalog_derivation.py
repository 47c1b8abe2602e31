"""Derives a memory's catalog from its rows, which erases the names of entities that no longer have a row."""

import dataclasses

import numpy as np
from jaxtyping import Bool

from tome.catalog.catalog import CatalogSegment
from tome.catalog.updates import select_redirects, write_name_segment
from tome.memory.manifest import Counts, Manifest
from tome.memory.row_statistics import count_all_rows
from tome.memory.store import Memory
from tome.storage import Directory


def derive_catalog(
    directory: Directory,
    manifest: Manifest,
    source: Memory,
    *,
    counts: Counts | None = None,
    keep_live_names: bool = False,
) -> Manifest:
    """Returns `manifest` with a catalog of the names that its rows need from `source`, and with their counts.

    The shards of `manifest` must be in `directory`. The rows are counted unless `counts` is given.
    `keep_live_names` also retains the entities of the live rows of `source`.
    """
    memory = Memory(directory, dataclasses.replace(manifest, counts=None), source.stored_catalog)
    is_needed = source.get_entity_mask() if keep_live_names else np.zeros(len(source.catalogue) + 1, bool)
    is_needed |= memory.get_entity_mask()
    segments = _save_names(source, directory, is_needed)
    return dataclasses.replace(manifest, catalogue=segments, counts=counts or count_all_rows(memory))


def save_live_names(memory: Memory, directory: Directory) -> tuple[CatalogSegment, ...]:
    """Writes the names of `memory` to `directory`, except those of entities whose rows are all removed."""
    return _save_names(memory, directory, ~memory.get_entity_mask(include_removed=True) | memory.get_entity_mask())


def _save_names(source: Memory, directory: Directory, is_needed: Bool[np.ndarray, "ids"]) -> tuple[CatalogSegment, ...]:
    """Writes the names of the entities in the mask `is_needed`, and of redirect targets that never had a row.

    Such a target originates from no document, and later documents may link to it.
    """
    catalog = source.stored_catalog
    if not catalog.segments:
        return ()
    redirects = select_redirects(catalog, catalog.load_tables()[2])
    is_target = np.bincount(redirects["entity"].to_numpy(), minlength=len(is_needed)) > 0
    keep_mask = is_needed | (is_target & ~source.get_entity_mask(include_removed=True))
    return (write_name_segment(directory, catalog, redirects, keep_mask),)
