"""Deduplication of documents by ID, and the table of source files of the retained documents."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import xxhash
from jaxtyping import Bool, Int

from tome.corpus.notices import NoticeCollector
from tome.corpus.sources.entries import Entry
from tome.corpus.sources.identity import Origin, merge_origins
from tome.text.phrases import hash_names

# The columns that a memory appends to `PASSAGE_SCHEMA`; null if the origin is unknown.
ORIGIN_SCHEMA = pa.schema({"origin": pa.string(), "digest": pa.uint64()})
_SCHEMA = pa.schema(
    {
        "id_hash": pa.uint64(),
        "origin": pa.dictionary(pa.int32(), pa.string()),
        "digest": pa.uint64(),
        "has_links": pa.bool_(),
        "is_identified_by_title": pa.bool_(),
    }
)


def build_provenance_table(entries: Sequence[Entry]) -> pa.Table:
    """Returns one row per entry. The table contains no text, so it fits in RAM for an entire dump."""
    origins: dict[Origin, int] = {}
    indices = [origins.setdefault(provenance.origin, len(origins)) for _, provenance in entries]
    dictionary = pa.array([origin.to_json() for origin in origins], pa.string())
    columns = [
        hash_names(document.id for document, _ in entries),
        pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), dictionary),
        [provenance.digest for _, provenance in entries],
        [p.origin.is_linked or any(mention.entity for mention in document.mentions) for document, p in entries],
        [provenance.is_identified_by_title for _, provenance in entries],
    ]
    return pa.table(columns, schema=_SCHEMA)


def select_documents(
    table: pa.Table, describe_row: Callable[[int], tuple[str, str]], notices: NoticeCollector
) -> Bool[np.ndarray, "documents"]:
    """Returns the mask of the provenance `table` rows to retain. `describe_row` returns a row's ID and location.

    The last document with a given ID is retained. Distinct documents identified only by one title are all retained.
    """
    digests, by_title = (table[name].to_numpy() for name in ("digest", "is_identified_by_title"))
    is_selected = np.ones(len(table), bool)
    pairs: dict[str, list[tuple[int, int]]] = {"replaced_documents": [], "shared_titles": []}
    for rows in _group_duplicates(table["id_hash"].to_numpy()):
        *earlier_rows, last = rows.tolist()
        row_by_digest = {digests[last]: last}
        for row in reversed(earlier_rows):
            if digests[row] in row_by_digest:
                pairs["replaced_documents"].append((row, row_by_digest[digests[row]]))
                is_selected[row] = False
            elif by_title[row] and by_title[last]:
                pairs["shared_titles"].append((row, last))
                row_by_digest[digests[row]] = row
            else:
                pairs["replaced_documents"].append((row, last))
                is_selected[row] = False

    def format_pair(pair: tuple[int, int]) -> str:
        (document_id, earlier), (_, later) = map(describe_row, pair)
        relation = "identical to" if digests[pair[0]] == digests[pair[1]] else "differs from"
        return f"'{document_id}' in {earlier} ({relation} {later})"

    for cause, cause_pairs in pairs.items():
        notices.add_events(cause, len(cause_pairs), map(format_pair, sorted(cause_pairs)))
    return is_selected


def build_origin_table(table: pa.Table, is_selected: Bool[np.ndarray, "documents"]) -> pa.Table:
    """Returns one row per selected document ID, sorted by `id_hash`. Rows that share an ID are merged."""
    table = table.drop_columns("is_identified_by_title").filter(is_selected).combine_chunks()
    id_hashes, digests, has_links = (table[name].to_numpy() for name in ("id_hash", "digest", "has_links"))
    is_part, combined = np.zeros(len(table), bool), []
    for rows in _group_duplicates(id_hashes):
        is_part[rows] = True
        origin = merge_origins(map(Origin.from_json, table["origin"].take(rows).to_pylist()))
        digest = xxhash.xxh3_64_intdigest(digests[rows].tobytes())
        values = int(id_hashes[rows[0]]), origin.to_json(), digest, bool(has_links[rows].any())
        combined.append(dict(zip(table.column_names, values, strict=True)))
    table = pa.concat_tables([table.filter(~is_part), pa.Table.from_pylist(combined, table.schema)]).combine_chunks()
    return table.take(np.argsort(table["id_hash"].to_numpy()))


def look_up_origins(origins: pa.Table, document_ids: Iterable[str]) -> pa.Table:
    """Returns the row of `origins` for each of `document_ids`, all of which must be present."""
    return origins.take(origins["id_hash"].to_numpy().searchsorted(hash_names(document_ids)))


def _group_duplicates(values: np.ndarray) -> Iterable[Int[np.ndarray, "rows"]]:
    """Yields the ascending indices of each value that occurs more than once in `values`."""
    order = np.argsort(values, kind="stable")
    _, starts, counts = np.unique(values[order], return_index=True, return_counts=True)
    return (order[start : start + count] for start, count in zip(starts[counts > 1], counts[counts > 1], strict=True))
