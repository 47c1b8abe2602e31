"""Resolves document IDs, paths and file names to the document IDs of a memory."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Sequence

import pyarrow as pa

from tome.corpus.notices import format_examples
from tome.corpus.sources.identity import Origin, compute_directory_key, compute_file_id, compute_file_key
from tome.errors import TomeError
from tome.io.formats import PROSE_FORMATS, detect_format
from tome.io.paths import resolve_parent, resolve_path
from tome.jobs.memory.legacy_ids import find_legacy_copies, is_legacy_file_in, match_legacy_documents
from tome.memory.store import Memory
from tome.text.phrases import normalize_name


def list_document_files(memory: Memory) -> pa.Table:
    """Returns `memory.list_documents()` with a `file` column: the name of each source file, or null."""
    documents = memory.list_documents(extra_columns=["origin"])
    origins = documents["origin"].combine_chunks().dictionary_encode()
    names = pa.array([Origin.from_json(text).name or None for text in origins.dictionary.to_pylist()], pa.string())
    return documents.drop_columns("origin").append_column("file", names.take(origins.indices))


def resolve_document_ids(memory: Memory, names: Sequence[str]) -> list[str]:
    """Resolves each of `names` as an ID, then as a path. An unmatched name is returned for the edit to reject."""
    # A path need not be UTF-8.
    texts = [name.encode(errors="surrogateescape").decode(errors="replace") for name in names]
    stored_ids = set(memory.get_document_ids(memory.rows_of_documents([*texts, *map(normalize_name, texts)])))
    selector, ids = _PathSelector(memory), []
    for name, text in zip(names, texts, strict=True):
        if document_id := next((key for key in (text, normalize_name(text)) if key in stored_ids), None):
            is_path = detect_format(document_id) in PROSE_FORMATS
            ids += [document_id, *(find_legacy_copies(memory, document_id) if is_path else ())]
        else:
            ids += (name and "\0" not in name and selector.select_ids(name)) or [text]
    return list(dict.fromkeys(ids))


class _PathSelector:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def select_ids(self, path: str) -> list[str]:
        if path.endswith("/"):  # required, so that a mistyped ID cannot select an entire directory
            directory = resolve_path(path)
            legacy_ids = [i for i in self._ids_by_origin.get(None, ()) if is_legacy_file_in(i, directory)]
            return self._select_by_keys({compute_directory_key(directory)}) + legacy_ids
        file_id, paths = compute_file_id(path), {resolve_path(path), resolve_parent(path)}
        legacy = match_legacy_documents(self._memory, {file_id: paths}, lambda _: _read_file_text(path))
        if ids := [*self._memory.get_document_ids(self._memory.rows_of_documents([file_id])), *legacy.certain_ids]:
            return ids
        ids = self._select_by_keys(set(map(compute_file_key, paths)))
        return ids or self._select_by_name(path, legacy.ambiguous_ids)

    def _select_by_keys(self, keys: set[str]) -> list[str]:
        return [i for origin, ids in self._ids_by_origin.items() if origin and keys & {*origin.keys} for i in ids]

    def _select_by_name(self, path: str, ambiguous_ids: list[str]) -> list[str]:
        """Selects the only stored file with the bare name `path`, unless `path` is another, existing file."""
        name = posixpath.basename(path)
        groups = [ids for origin, ids in self._ids_by_origin.items() if origin and origin.name == name]
        if len(groups) == 1 and name == path and not ambiguous_ids and not os.path.lexists(path):
            return groups[0]
        if candidates := [f"'{i}'" for ids in (*groups, ambiguous_ids) for i in ids]:
            raise TomeError(
                f"Memory {self._memory.directory} has no document from {resolve_path(path)}. Documents from other "
                f"files named '{name}': {format_examples(candidates, len(candidates))}. Pass a document ID or the "
                "path of the file. Nothing was removed."
            )
        return []

    @functools.cached_property
    def _ids_by_origin(self) -> dict[Origin | None, list[str]]:
        documents = self._memory.list_documents(extra_columns=["origin"])
        groups = documents.group_by("origin", use_threads=False).aggregate([("id", "list")]).to_pylist()
        return {Origin.from_json(group["origin"]) if group["origin"] else None: group["id_list"] for group in groups}


def _read_file_text(path: str) -> str | None:
    from tome.tasks.readers.texts import read_texts

    with contextlib.suppress(TomeError):
        return "\n".join(str(record.get("text", "")) for _, record, _ in read_texts(path, path))
    return None
