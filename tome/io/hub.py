"""Downloads from the Hugging Face Hub, by repository name or `hf://` path."""

import contextlib
import functools
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tome.errors import TomeError
from tome.io.formats import detect_format
from tome.io.paths import Location, resolve_path

if TYPE_CHECKING:
    from huggingface_hub.utils import HfUri

HUB_PREFIX = "hf://"
_BUCKET_PREFIX = "hf://buckets/"  # a bucket is mutable storage, which fsspec reads and writes like any other
# A prefix that denotes the repository type in an `hf://` path is not an owner.
_REPOSITORY_NAME = re.compile(r"(?!(?:model|dataset|space|kernel|bucket)s/)\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)
_SNAPSHOT_PATH = re.compile(r"/(models|datasets|spaces)--[^/]+/snapshots/[0-9a-f]{40}(/|$)")
_MARKER_FILE = ".tome"  # `Directory` writes it to every directory that tome creates
_RUN_SUBDIRECTORIES = ("corpus", "phase1", "memory", "phase2", "qa", "reader")

log = logging.getLogger(__name__)


def is_hub_location(location: Location) -> bool:
    """Returns whether `location` is an `hf://` repository path, or a string `OWNER/NAME` with no local path `OWNER`.

    A `NAME` of a run's subdirectory or of a data file is local, so that a missing `run/memory` is not sent to the Hub.
    """
    if not isinstance(location, str):
        return False
    if location.startswith(HUB_PREFIX):
        return not location.startswith(_BUCKET_PREFIX)
    owner, _, name = location.partition("/")
    if not _REPOSITORY_NAME.fullmatch(location) or name in _RUN_SUBDIRECTORIES or detect_format(name):
        return False
    return not os.path.lexists(owner)


def find_hub_model_id(model: str) -> str | None:
    """Returns the repository of the pretrained `model`; None if it may be a local path, which must not be published.

    A relative path can look like a name, so a name counts only if the Hub client's cache has it. This sends no request.
    """
    if not model.startswith(HUB_PREFIX) and not _REPOSITORY_NAME.fullmatch(model):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        uri = parse_hub_location(model)
    except TomeError:  # a path that is not a valid name, such as `a/b--c`
        return None
    paths = (try_to_load_from_cache(uri.id, name, revision=uri.revision) for name in ("config.json", "tokenizer.json"))
    return uri.id if model.startswith(HUB_PREFIX) or any(isinstance(path, str) for path in paths) else None


def resolve_hub_location(location: Location, sibling_names: Sequence[str] = ()) -> Location:
    """Returns the local copy of a Hub `location`, downloading the files that are not cached; else `location` itself.

    For a path within a repository, it downloads the top-level entry that contains the path, and the top-level
    directories `sibling_names`.
    """
    if not is_hub_location(location):
        return location
    from huggingface_hub import snapshot_download

    uri = parse_hub_location(name := os.fspath(location))
    entry = glob.escape(uri.path_in_repo.partition("/")[0])
    patterns = [entry, *(f"{directory}/*" for directory in (entry, *sibling_names))] if entry else None
    if not entry:  # rejects a repository of another library before downloading its weights
        _download_file(name, uri, _MARKER_FILE, f"{_MARKER_FILE} file, which marks a directory written by tome,")
    if not name.startswith(HUB_PREFIX):
        _warn_of_hub_name(name)
    with _translate_hub_errors(name, "files"):
        root = snapshot_download(uri.id, repo_type=uri.type, revision=uri.revision, allow_patterns=patterns)
    if not (path := Path(str(root), uri.path_in_repo)).exists():
        raise TomeError(f"The Hub repository {uri.id} has no path '{uri.path_in_repo}'.")
    return path


def download_hub_file(model: str, name: str) -> Path:
    """Returns the local path of the file `name` of `model`, a repository name or an `hf://` path of a directory."""
    if model.startswith(HUB_PREFIX) or "@" in model:
        return _download_file(model, parse_hub_location(model), name, name)
    from huggingface_hub import hf_hub_download

    with _translate_hub_errors(model, name):  # the name may lack an owner, which an `hf://` path requires
        return Path(hf_hub_download(model, name))


def parse_hub_location(location: str) -> "HfUri":
    from huggingface_hub.utils import parse_hf_uri

    try:
        uri = parse_hf_uri(HUB_PREFIX + location.removeprefix(HUB_PREFIX).rstrip("/"))
    except ValueError as error:
        raise TomeError(f"'{location}' is not a path of the form hf://OWNER/NAME[@REVISION][/PATH]: {error}") from None
    if ".." in uri.path_in_repo.split("/"):
        raise TomeError(f"'{location}' contains '..', which a Hub path does not support.")
    return uri


def reject_hub_output(url: str) -> None:
    """Raises `TomeError` if the absolute `url` is in a Hub repository or its cached copy, whose files are shared."""
    if is_hub_location(url) or _SNAPSHOT_PATH.search(resolve_path(url)):
        raise TomeError(
            f"{url} belongs to a Hub repository, which tome does not modify. Write to a local directory and upload it "
            "with `hf upload`; `hf download --local-dir` makes an editable copy."
        )


@functools.cache
def _warn_of_hub_name(name: str) -> None:
    message = "'%s' is not a local path, so it is loaded from the Hugging Face Hub. Write %s to omit this warning."
    log.warning(message, name, HUB_PREFIX + name)


def _download_file(location: str, uri: "HfUri", name: str, description: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _translate_hub_errors(location, description):
        file = f"{uri.path_in_repo}/{name}".lstrip("/")
        return Path(hf_hub_download(uri.id, file, repo_type=uri.type, revision=uri.revision))


@contextlib.contextmanager
def _translate_hub_errors(location: str, description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Hub, HTTP client and file system errors have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise TomeError(
            f"'{location}' is not a local path, and downloading its {description} from the Hugging Face Hub failed: "
            f"{cause}"
        ) from None
