"""What the launchers share whose workers cannot read this machine's files."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from tome.errors import TomeError
from tome.io.paths import is_local

WORKER_ENVIRONMENT = {"NO_GCE_CHECK": "false"}  # on Google Cloud, credentials come from the metadata server
_MAX_SCRIPT_BYTES = 120_000  # Linux limits one argument to 128 KiB


def validate_shared_paths(paths: Sequence[tuple[str, str]], shared: Sequence[str], option: str) -> None:
    """Raises `TomeError` unless each `(setting, path)` is remote or under a `shared` directory, given by `option`."""
    for setting, path in paths:
        is_remote = path.startswith("tfds:") or not is_local(path)
        if not is_remote and not (path.startswith("/") and any(map(PurePosixPath(path).is_relative_to, shared))):
            raise TomeError(
                f"{setting} is '{path}', which is not shared by the workers. Use a gs:// URL, or an absolute path "
                f"under a directory that all workers mount, and pass that directory as {option}."
            )


def build_write_commands(files: Mapping[str, str]) -> list[str]:
    """Returns shell commands that create `files`, which maps relative paths to contents."""
    lines = []
    for name, text in files.items():
        lines.append(f"mkdir -p -- {shlex.quote(str(PurePosixPath(name).parent))}")
        lines.append(f"printf %s {shlex.quote(text)} >{shlex.quote(name)}")
    return lines


def join_script(lines: Sequence[str]) -> str:
    """Returns a shell script that stops at its first error. Raises `TomeError` if it is too long for one argument."""
    script = "\n".join(["set -e", *lines])
    if (size := len(script.encode(errors="replace"))) > _MAX_SCRIPT_BYTES:
        raise TomeError(f"The workers' script has {size:,} bytes with its files; the limit is {_MAX_SCRIPT_BYTES:,}.")
    return script
