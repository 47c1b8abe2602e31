"""Parsing and normalization of locations: local paths and URLs.

Locations are joined and split as strings, and `to_path` converts the result. In universal-pathlib 0.3, `str()` of a
`UPath` omits the host of an SFTP or FTP URL, and `/` and `.parent` parse `::` in a remote name as a file system chain.
"""

import contextlib
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import fsspec
from upath import UPath

from tome.errors import TomeError

Location = str | os.PathLike[str]  # a local path, or a URL such as gs://bucket/directory

_URL_PREFIX = re.compile(r"[a-zA-Z][\w+.-]+(::[\w+.-]+)*://")
_LOCAL_PROTOCOLS = ("", "file", "local")
_PROTOCOL_ALIASES = {"gcs": "gs", "s3a": "s3", "az": "abfs"}
# Orbax and TensorFlow expand glob characters. TensorStore splits at a backslash and reserves the suffix `.__lock`.
# etils interprets a path under /gs/, /s3/, /az/ or /hf/ as a bucket.
_SPECIAL_SYNTAX = re.compile(r"[^\w /.,=+@-]|\.__lock|^/(gs|s3|az|hf)(/|$)")


def is_url(location: Location) -> bool:
    return _URL_PREFIX.match(os.fspath(location)) is not None


def to_location_list(locations: Location | Sequence[Location]) -> list[Location]:
    return [locations] if isinstance(locations, str | os.PathLike) else list(locations)


def is_local(location: Location) -> bool:
    """Returns whether `location` is a local path or a `file://` URL."""
    return not is_url(location) or os.fspath(location).partition("://")[0] in _LOCAL_PROTOCOLS


def to_path(location: Location) -> UPath:
    """Converts `location` to an absolute `UPath`. `::` chains file systems only if a URL follows it.

    Raises `TomeError` if the protocol is unknown or its fsspec package is not installed.
    """
    url = os.fspath(location)
    if not is_url(url):
        return UPath(to_absolute_url(url))
    try:
        if "://" in url.rpartition("::")[2]:
            path = UPath(url)
        else:  # `UPath` parses only its first argument as a chain
            parent = url.partition("::")[0].rpartition("/")[0]
            path = UPath(parent, url[len(parent) + 1 :])
        path.fs  # noqa: B018  (imports the file system's package)
    except (ImportError, ValueError) as error:
        raise TomeError(f"{location}: {error}") from None
    return path


def resolve_location(location: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the fsspec file system of `location` and the path within it, for operations that `UPath` lacks."""
    path = to_path(location)
    return path.fs, path.path if is_local(location) else path.path.rstrip("/")


@contextlib.contextmanager
def translate_hub_errors(location: Location) -> Iterator[None]:
    """Converts the errors of an `hf://` location that are not an `OSError`, such as a timeout, to `TomeError`."""
    if not os.fspath(location).startswith("hf://"):
        yield
        return
    from httpx2 import HTTPError
    from huggingface_hub.errors import HfUriError, HFValidationError

    try:
        yield
    except (HTTPError, HfUriError, HFValidationError) as error:
        raise TomeError(f"{location} cannot be read from the Hugging Face Hub: {str(error).strip()}") from None


def to_absolute_url(location: Location) -> str:
    """Returns the absolute local path, or the remote URL without a trailing slash. Symlinks are not resolved."""
    if not is_local(location):
        return os.fspath(location).rstrip("/")
    path = to_path(location).path if is_url(location) else location
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111  (it accepts an unknown `~name`)


def split_location(location: Location) -> tuple[str, str]:
    """Returns the absolute parent of `location`, with a trailing slash, and its last component."""
    parent, _, name = to_absolute_url(location).rpartition("/")
    return f"{parent}/", name


def resolve_path(location: Location) -> str:
    """Returns the absolute path without symlinks or `..`, or the normalized URL. The path need not exist."""
    path = os.fspath(location).removeprefix("file://")
    protocol, separator, remainder = path.partition("://")
    if not separator:
        return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111
    return f"{_PROTOCOL_ALIASES.get(protocol, protocol)}://{posixpath.normpath(remainder).lstrip('/')}"


def resolve_parent(location: Location) -> str:
    """Like `resolve_path`, but does not follow a symlink in the last component."""
    parent, name = posixpath.split(os.fspath(location))
    return posixpath.join(resolve_path(parent), name)


def get_display_path(path: str, component_count: int) -> str:
    """Returns the last `component_count` components of `path`, as valid UTF-8 and without a URL's query string."""
    path = path.partition("?")[0] if path.startswith(("http://", "https://")) else path
    return os.fsencode("/".join(path.split("/")[-component_count:])).decode(errors="replace")


def has_special_syntax(path: str) -> bool:
    """Returns whether Orbax, TensorFlow, TensorStore or etils might not treat `path` literally."""
    return _SPECIAL_SYNTAX.search(path) is not None


@contextlib.contextmanager
def create_plain_directory() -> Iterator[Path]:
    """Yields a temporary directory whose path has no special syntax, even if `TMPDIR` has."""
    parent = Path(tempfile.gettempdir()).resolve()
    with tempfile.TemporaryDirectory(prefix="tome-", dir="/tmp" if has_special_syntax(str(parent)) else parent) as path:
        yield Path(path)


@contextlib.contextmanager
def alias_directory(location: Location, *, create: bool = False) -> Iterator[str]:
    """Yields a path to the directory `location` that has no special syntax: a temporary symlink, if necessary.

    Writing through a symlink requires that its target exists, which `create` ensures. A URL is yielded unchanged.
    """
    if not is_local(location):
        yield os.fspath(location)
    elif not has_special_syntax(real_path := os.path.realpath(to_absolute_url(location))):
        yield real_path
    else:
        if create:
            Path(real_path).mkdir(parents=True, exist_ok=True)
        with create_plain_directory() as parent:
            (alias := parent / "alias").symlink_to(real_path)
            yield str(alias)
