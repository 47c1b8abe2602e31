"""Exceptions that the CLI reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class TomeError(Exception):
    """Invalid input or configuration. The message names the file, the location and the cause; the CLI exits with 2."""


class CorruptFileError(TomeError):
    """A stored file is missing, or its size, checksum or content differs from what was written."""


class JobInterrupted(KeyboardInterrupt):
    """A job stopped on the signal `signal_number`, and its stored output is consistent."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped by a signal; rerun the same command to resume.")
        self.signal_number = signal_number


def suggest_closest_name(name: str, known_names: Iterable[str], fallback: str = "") -> str:
    """Returns a sentence that suggests the closest of `known_names`; else `fallback`, or else a list of them all."""
    names_by_casefold = {known_name.casefold(): known_name for known_name in sorted(known_names)}
    if matches := difflib.get_close_matches(name.casefold(), names_by_casefold, n=1):
        return f"Did you mean '{names_by_casefold[matches[0]]}'?"
    return fallback or f"Choose from: {', '.join(names_by_casefold.values())}."
