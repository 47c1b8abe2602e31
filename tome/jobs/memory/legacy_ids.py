"""Matches text files to documents of format version 1, whose ID is a path relative to an unknown working directory."""

import os
import posixpath
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tome.corpus.sources.identity import compute_file_id, get_file_name
from tome.io.formats import PROSE_FORMATS, detect_format
from tome.io.paths import is_url, resolve_path
from tome.memory.store import Memory
from tome.storage import get_cache_directory
from tome.text.phrases import WORD_PATTERN, normalize_name

_MIN_WORD_OVERLAP = 0.5  # exclusive; the fraction of a stored document's words that a revision of it keeps
_PARENT_PREFIX = re.compile(r"^(\.\./)+")


class LegacyMatches(NamedTuple):
    certain_ids: list[str]
    ambiguous_ids: list[str]  # the path matches, but the text does not


def match_legacy_documents(
    memory: Memory, paths_by_id: Mapping[str, Collection[str]], get_text: Callable[[str], str | None]
) -> LegacyMatches:
    """Returns the stored documents that match the files in `paths_by_id`, which maps file IDs to absolute paths.

    An ID such as `notes.txt` matches many files, so the stored text must also resemble the file's text. `get_text`
    returns that by file ID, or None if the file no longer exists.
    """
    paths_by_id = {file_id: [*map(normalize_name, paths)] for file_id, paths in paths_by_id.items()}
    names = {
        *filter(None, map(get_file_name, paths_by_id)),
        *(posixpath.basename(p) for paths in paths_by_id.values() for p in paths),
    }
    by_file_id, by_suffix = defaultdict(list), defaultdict(list)
    for legacy_id in find_legacy_ids(memory, names):
        by_file_id[compute_file_id(legacy_id)].append(legacy_id)
        if _is_relative(legacy_id) and not os.path.lexists(legacy_id):
            by_suffix[_PARENT_PREFIX.sub("", legacy_id)].append(legacy_id)

    certain, candidates = set[str](), set[str]()
    for file_id, paths in paths_by_id.items():
        suffixes = {path[separator.end() :] for path in paths for separator in re.finditer("/", path)}
        resolved = by_file_id.get(file_id, [])
        if not (matches := {*resolved, *(legacy_id for suffix in suffixes for legacy_id in by_suffix.get(suffix, ()))}):
            continue
        candidates |= matches
        text = get_text(file_id)
        certain.update(legacy_id for legacy_id in resolved if not text or "/" in _PARENT_PREFIX.sub("", legacy_id))
        if text:
            certain.update(
                legacy_id for legacy_id in matches if _is_revision(_read_stored_text(memory, legacy_id), text)
            )
    return LegacyMatches(sorted(certain), sorted(candidates - certain))


def find_legacy_ids(memory: Memory, file_names: Collection[str]) -> list[str]:
    """Returns the IDs of the live documents without an origin whose last path component is in `file_names`."""
    matches: list[str] = []
    for shard in memory.shards:
        if file_names and not shard.metadata.has_origins:
            ids = shard.passages["document"].filter(shard.passages["origin"].is_null()).unique()
            is_named = pc.is_in(pc.replace_substring_regex(ids, "^.*/", ""), pa.array(file_names, pa.string()))
            matches += ids.filter(is_named).to_pylist()
            shard.release_pages()
    return list(memory.get_document_ids(memory.rows_of_documents(matches))) if matches else []


def find_legacy_copies(memory: Memory, document_id: str) -> list[str]:
    """Returns the IDs under which the text file `document_id` is stored, one per variant of its path."""
    legacy_ids = find_legacy_ids(memory, [posixpath.basename(document_id)])
    if document_id not in legacy_ids or detect_format(document_id) not in PROSE_FORMATS:
        return []

    def is_copy(other_id: str) -> bool:
        if compute_file_id(other_id) == compute_file_id(document_id) and "/" in document_id:
            return True
        shorter, longer = sorted((f"/{_PARENT_PREFIX.sub('', path)}" for path in (document_id, other_id)), key=len)
        return longer.endswith(shorter) and len({_read_stored_text(memory, i) for i in (document_id, other_id)}) == 1

    return list(filter(is_copy, legacy_ids))


def is_legacy_file_in(document_id: str, directory: str) -> bool:
    """Returns whether the legacy `document_id` is the path of a text file in the resolved `directory`."""
    prefix = f"{directory.rstrip('/')}/"
    if detect_format(document_id) not in PROSE_FORMATS or not resolve_path(document_id).startswith(prefix):
        return False
    # If the working directory is inside `directory`, every relative path would match.
    return not _is_relative(document_id) or not f"{resolve_path('.')}/".startswith(prefix)


def delete_legacy_temporary_files() -> None:
    """Deletes the document text that a killed `--link` of format version 1 left in the cache directory."""
    for directory in get_cache_directory().glob(f"linked-{'?' * 8}"):
        if (directory / "linked.jsonl").exists() or any(directory.glob(".unfinished-export-*")):
            shutil.rmtree(directory, ignore_errors=True)


def _is_relative(path: str) -> bool:
    return not path.startswith(("/", "~")) and not is_url(path)


def _read_stored_text(memory: Memory, document_id: str) -> str:
    return "\n".join(memory.iterate_passage_values("text", memory.rows_of_documents([document_id])))


def _is_revision(stored_text: str, text: str) -> bool:
    stored_words, words = (set(WORD_PATTERN.findall(content.casefold())) for content in (stored_text, text))
    return len(stored_words & words) > _MIN_WORD_OVERLAP * len(stored_words)
