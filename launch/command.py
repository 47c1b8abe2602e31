"""A subprocess command that can be printed for a shell, or executed."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from subprocess import PIPE

from tome.errors import TomeError
from tome.terminal import CONTROL_CHARACTER


@dataclass(frozen=True)
class Command:
    """A command line. The field names are the keys of `--dry_run --json`."""

    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)  # overrides the launcher's environment
    input: str | None = None  # standard input; must end with a newline

    def __str__(self) -> str:
        """Returns the command quoted for a POSIX shell."""
        assignments = (f"{name}={shlex.quote(value)}" for name, value in self.environment.items())
        line = encode_controls(" ".join([*assignments, shlex.join(self.words)]))
        return line if self.input is None else f"{line} <<'END'\n{self.input}END"


def encode_controls(quoted_line: str) -> str:
    """Replaces each control character in the `shlex`-quoted line by a `printf` substitution, making it printable."""

    def encode_character(match: re.Match[str]) -> str:
        octal_bytes = "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0]))
        return f"""'"$(printf '{octal_bytes}')"'"""

    return CONTROL_CHARACTER.sub(encode_character, quoted_line)


def build_tome_argv(command: Sequence[str], python: str = sys.executable) -> list[str]:
    """Returns the argv that runs `tome` with `command`. `-P` stops a local `tome` directory shadowing the package."""
    return [python, "-P", "-m", "tome", *command]


def run_command(command: Command) -> str:
    """Runs `command` and returns its stdout. Stderr, and stdin unless `command.input` is set, use the terminal."""
    executable = command.words[0]
    stdin = None if command.input is None else os.fsencode(command.input)
    try:
        result = subprocess.run(command.words, env=os.environ | command.environment, input=stdin, stdout=PIPE)
    except FileNotFoundError:
        raise TomeError(f"`{executable}` is not on PATH; use --dry_run to print the commands.") from None
    if result.returncode:
        raise TomeError(f"`{executable}` failed with exit code {result.returncode}; see its output above.")
    return os.fsdecode(result.stdout)
