"""Options that models take at inference: flags of `eval`, `predict` and `ask`, and keywords of `tome.load`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    """A keyword argument `name` of a predictor's constructor, which `commands` expose as `--name`."""

    name: str
    help: str
    commands: tuple[str, ...] = ("eval", "predict", "ask")
    metavar: str | None = None
    parse: Callable[[str], object] | None = None
    choices: tuple[str, ...] | None = None
    is_flag: bool = False  # takes no value
    is_repeated: bool = False  # collects its values in a list


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def select_set_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `options` without those that are None or False, which count as unset."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def parse_non_negative_int(text: str) -> int:
    if (value := int(text)) < 0:
        raise ValueError(text)
    return value


def parse_positive_int(text: str) -> int:
    if (value := int(text)) <= 0:
        raise ValueError(text)
    return value


_EVAL = ("eval",)
MEMORY = Option("memory", "the memory to read (default: the one used in training)", metavar="DIR")
SPLIT = Option("split", "a split of the fine-tuning file, or of AIDA", _EVAL, choices=("train", "validation", "test"))
NO_MEMORY = Option("no_memory", "retrieve no memory rows; a reader then uses BM25 alone", _EVAL, is_flag=True)
PREDICTIONS = Option("predictions", "a new JSONL file for the predictions and their evidence", _EVAL, "FILE")
READER_OPTIONS = (
    MEMORY,
    SPLIT,
    NO_MEMORY,
    Option("memory_rows", "retrieve from a uniform sample of N rows", _EVAL, "N", parse_positive_int),
    Option("no_anchoring", "retrieve by search only, without neighbor expansion", _EVAL, is_flag=True),
    Option("shuffle", "permute this column across rows", _EVAL, choices=("keys", "learnt_keys", "names", "values")),
    PREDICTIONS,
    Option("task", "the layout of --data (default: questions or claims, depending on the model)", ("predict",)),
)
