"""Records where a stage's memory is, and finds it again after the run has been copied, moved or symlinked."""

import ast
import contextlib
import itertools
import logging
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from tome.checkpoints import retention
from tome.checkpoints.metadata import CheckpointMetadata
from tome.errors import TomeError
from tome.io.paths import is_url
from tome.memory.manifest import Manifest
from tome.storage import MANIFEST_FILE_NAME, Directory

_RUN_CONTENT_TYPES = ("run", "bundle")
_GIN_STRING = r"""^{} = (?:\\\n)?\s*(['"].*['"])$"""

log = logging.getLogger(__name__)


def create_memory_reference(memory: Directory, stage: Directory) -> str:
    """Returns `CheckpointMetadata.memory`: the name of `memory` if it is a sibling of `stage`, else its URL."""
    url = _resolve_parent(memory)
    siblings = _list_siblings(stage, name := url.rpartition("/")[2])
    return name if next((sibling.url for sibling in siblings if sibling.list_names()), None) == url else url


def get_stage_url(stage: Directory, reference: str | None) -> str | None:
    """Returns `CheckpointMetadata.stage`, which is None unless the memory `reference` is a URL."""
    return _follow_symlinks(stage)[-1] if reference and "/" in reference else None


def find_memory(stage: Directory, step: int, metadata: CheckpointMetadata) -> Directory:
    """Locates the memory of `stage`, preferring one that was copied or moved with it to the recorded URL."""
    reference, stage_url = metadata.memory or "", _follow_symlinks(stage)[-1]
    if "/" not in reference:
        siblings = _list_siblings(stage, reference)
        return next((memory for memory in siblings if _is_candidate(memory, metadata)), siblings[0])
    recorded_url = metadata.stage or _read_configured_url(stage, reference)
    if recorded_url and stage_url == (recorded_url if is_url(recorded_url) else os.path.realpath(recorded_url)):
        return stage.resolve_reference(reference)
    recorded_urls = [recorded_url] if recorded_url else []
    for original_url in itertools.chain(recorded_urls, _find_originals(stage, step, reference)):
        if relocated := _relocate_memory_path(reference, original_url, stage_url):
            root, memory = relocated
            # A copied run must not read the original's memory, even if its own is missing.
            if _is_candidate(memory, metadata) or (
                root.read_content_type() in _RUN_CONTENT_TYPES and not memory.list_names()
            ):
                return memory
    memory = stage.resolve_reference(reference)
    log.info("%s reads the memory %s.", stage, memory)
    return memory


def _resolve_parent(directory: Directory) -> str:
    """Returns the URL of `directory` with `..` and symlinks resolved, except in the last component."""
    if not directory.is_local:
        return directory.url
    path = directory.path
    return str(path.resolve() if path.name == ".." else path.parent.resolve() / path.name)


def _follow_symlinks(directory: Directory) -> list[str]:
    """Returns the URL of `directory` and each successive symlink target; the last is its real path."""
    urls = [_resolve_parent(directory)]
    while directory.is_local and (link := Path(urls[-1])).is_symlink() and link.exists():
        urls.append(_resolve_parent(Directory(link.parent / link.readlink())))
    return urls


def _list_siblings(stage: Directory, name: str) -> list[Directory]:
    """Returns the siblings called `name` of `stage` and of its symlink targets, in order of preference.

    A symlink inside a run counts as a stage of that run. Any other symlink is an alias of its target.
    """
    parent_urls = [url.rpartition("/")[0] for url in _follow_symlinks(stage)]
    run_urls = [url for url in parent_urls[:-1] if Directory(f"{url}/").read_content_type() in _RUN_CONTENT_TYPES]
    return [Directory(f"{url}/{name}") for url in (*run_urls, *reversed(parent_urls))]


def _is_candidate(memory: Directory, metadata: CheckpointMetadata) -> bool:
    """Returns whether `memory` exists and has the expected encoder. A corrupt one passes, so opening it reports why."""
    if memory.read_content_type() != Manifest.FORMAT:
        return False
    with contextlib.suppress(TomeError):
        return memory.read_manifest(Manifest).fingerprint == metadata.encoder
    return True


def _relocate_memory_path(
    memory_url: str, original_stage_url: str, stage_url: str
) -> tuple[Directory, Directory] | None:
    """Returns the new locations of the common ancestor of the stage and the memory, and of the memory."""
    memory_url = memory_url if is_url(memory_url) else posixpath.normpath(memory_url)
    memory_parts, original_parts, parts = (url.split("/") for url in (memory_url, original_stage_url, stage_url))
    common_length = len(os.path.commonprefix([memory_parts, original_parts]))  # noqa: RUF071  (of lists)
    root_length = len(parts) - (len(original_parts) - common_length)
    if common_length < _count_root_parts(memory_url) or root_length < _count_root_parts(stage_url):
        return None
    root = "/".join(parts[:root_length])
    return Directory(f"{root}/"), Directory("/".join([root, *memory_parts[common_length:]]))


def _count_root_parts(url: str) -> int:
    """Returns the number of components that a relative path cannot leave: three for `gs://bucket`."""
    return 3 if is_url(url) else 1


def _find_originals(stage: Directory, step: int, reference: str) -> Iterator[str]:
    """Yields the URLs of stages that `stage` may be a copy of, under the ancestors of the memory `reference`.

    An original has an identical checkpoint manifest, and its URL has a suffix in common with the copy's.
    """
    stage_url = _follow_symlinks(stage)[-1]
    memory_parts, parts = reference.split("/"), stage_url.split("/")
    with contextlib.suppress(TomeError, OSError):
        manifest = retention.get_checkpoint_directory(stage, step).read_bytes(MANIFEST_FILE_NAME)
        for length in range(len(memory_parts) - 1, _count_root_parts(reference) - 1, -1):
            for start in range(len(parts) - 1, _count_root_parts(stage.url) - 1, -1):
                url = "/".join([*memory_parts[:length], *parts[start:]])
                original = retention.get_checkpoint_directory(stage.resolve_reference(url), step)
                if url == stage_url:
                    return
                if MANIFEST_FILE_NAME in original and original.read_bytes(MANIFEST_FILE_NAME) == manifest:
                    yield url


def _read_configured_url(stage: Directory, reference: str) -> str | None:
    """Reads `MODEL_DIR` from `config.gin`, for metadata without `stage`. Parsing it with gin could run imports."""
    config = stage.read_bytes("config.gin").decode(errors="replace") if "config.gin" in stage else ""
    matches = [re.search(_GIN_STRING.format(macro), config, re.MULTILINE) for macro in ("MODEL_DIR", "MEMORY")]
    try:
        stage_url, memory_url = (str(ast.literal_eval(match[1])).rstrip("/") for match in matches if match)
    except SyntaxError, ValueError:
        return None
    memory_url = memory_url.removeprefix("./")
    if not reference.endswith(memory_url):  # the stage has been resumed with another memory since
        return None
    if is_url(stage_url):
        return stage_url
    working_directory = reference.removesuffix(memory_url)  # empty if `MEMORY` was absolute
    stage_url = posixpath.normpath(posixpath.join(working_directory, stage_url))
    return stage_url if posixpath.isabs(stage_url) else None
