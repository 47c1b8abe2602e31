"""Applies the redirects of added documents to names that the memory already has, as after a page move."""

import dataclasses
import logging
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from tome.catalog.anchors import ANCHOR_SCHEMA
from tome.catalog.builder import build_name_segment
from tome.catalog.redirects import follow_redirects
from tome.catalog.updates import select_redirects
from tome.corpus.notices import format_examples
from tome.memory.store import Memory
from tome.storage.blob_store import read_table_blob
from tome.text.phrases import normalize_name

log = logging.getLogger(__name__)


def apply_redirects(before: Memory, after: Memory, redirects: pa.Table) -> Memory | None:
    """Returns `after` with rewritten names, relabeled rows and no counts; None if no name of `before` changes entity.

    `after` has one more catalog segment than `before`, from the input that contained `redirects`.
    """
    catalog = after.stored_catalog
    new_ids = _compute_new_ids(after, redirects, len(before.stored_catalog))
    added_hashes = read_table_blob(after.directory, catalog.segments[-1].names)["hash"].to_numpy()
    if new_ids is None and not before.stored_catalog.get_entities_by_hash(added_hashes).any():
        return None
    old_ids = np.arange(len(catalog) + 1, dtype=np.int32)
    new_ids = old_ids if new_ids is None else new_ids
    is_merged = new_ids != old_ids

    # The title of a merged entity becomes a redirect, and its ID is left with the empty name.
    entities, _, aliases, _ = catalog.load_tables()
    merged_ids = old_ids[is_merged]
    former_titles = pa.table([merged_ids, catalog.names(merged_ids)], schema=ANCHOR_SCHEMA)
    names = pa.concat_tables([select_redirects(catalog, aliases), former_titles])
    names = pa.table([new_ids[names["entity"].to_numpy()], names["text"]], schema=ANCHOR_SCHEMA)
    titles = pc.if_else(is_merged[1:], "", entities["name"])
    names = names.group_by(ANCHOR_SCHEMA.names, use_threads=False).aggregate([])
    segment = build_name_segment(after.directory, titles, names)
    shards = []
    for shard in after.shards:
        shards.append(shard.relabel_entities(after.directory, new_ids))
        shard.release_pages()
    manifest = dataclasses.replace(after.manifest, shards=tuple(shards), catalogue=(segment,), counts=None)
    return Memory(after.directory, manifest)


def _compute_new_ids(memory: Memory, redirects: pa.Table, known_count: int) -> Int[np.ndarray, "ids"] | None:
    """Maps each entity ID to the entity that its title now redirects to. Returns None for the identity mapping."""
    catalog = memory.stored_catalog
    names = pa.array(map(normalize_name, redirects["id"].to_pylist()), pa.large_string())
    sources, targets = (catalog.get_entities(column.to_pylist()) for column in (names, redirects["target"]))
    is_known_title = pc.equal(catalog.names(sources), names).to_numpy() & (sources <= known_count)
    if not is_known_title.any():
        return None
    sources, targets = sources[is_known_title], targets[is_known_title]

    # As in `prepare`, the title of a document overrides a redirect.
    titles = pa.array(map(normalize_name, memory.list_documents()["title"].unique().to_pylist()), pa.large_string())
    overridden = names.filter(is_known_title & pc.is_in(names, titles).to_numpy(zero_copy_only=False)).to_pylist()
    if overridden:
        examples = format_examples((f"'{name}'" for name in overridden), len(overridden))
        log.warning("The redirects from %s have no effect: they are document titles in %s.", examples, memory.directory)
    is_fixed = np.zeros(len(catalog) + 1, bool)
    is_fixed[catalog.get_entities(overridden)] = True
    new_ids = follow_redirects(sources, targets, is_fixed, Counter()).astype(np.int32)
    return new_ids if (new_ids[sources] != sources).any() else None
