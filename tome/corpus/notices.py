"""Counting and logging of the input that a command skipped or replaced, by cause."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from tome.terminal import escape_controls

log = logging.getLogger(__name__)

MAX_EXAMPLES = 100  # per cause, in a report
MAX_NAMES = 1_000  # per cause; all of Wikipedia has several hundred thousand template names
_MAX_LOGGED_EXAMPLES = 5
_MAX_LOGGED_LENGTH = 200  # characters of one example

# For other causes, such as `overlapping_mentions`, the description is derived from the key.
_DESCRIPTIONS = {
    "backup_files": "Skipped backup files",
    "hidden_files": "Skipped hidden files and directories",
    "files_of_other_types": "Skipped files of other types; text and Markdown need --link",
    "repeated_paths": "Skipped paths to a file or directory that was already read",
    "unreadable_paths": "Skipped broken symlinks and unreadable directories",
    "output_directories": "Skipped tome output directories",
    "replaced_documents": "Skipped documents replaced by a later document with the same id",
    "shared_titles": "Kept documents that share a title and have no id, as parts of one document",
    "empty_documents": "Skipped documents without text",
    "documents_without_mentions": "Skipped documents without linked mentions (--link detects mentions)",
    "replaced_stored_documents": "Replaced documents of the memory",
    "removed_stored_documents": "Removed documents of the memory",
    "ambiguous_stored_documents": "Kept stored documents whose id may be the path of an added file",
    "pages_in_other_namespaces": "Skipped pages outside the article namespace (--namespace reads them)",
    "pages_that_are_not_wikitext": "Skipped pages that are not wikitext",
    "templates": "Dropped templates, such as infoboxes and footnotes",
    "tags": "Dropped extension tags",
    "incomplete_sentences": "Dropped sentences with a template, tag or formula that cannot be rendered",
    "incomplete_parentheticals": "Dropped text in parentheses with a template, tag or formula that cannot be rendered",
}


@dataclass(frozen=True)
class Notice:
    cause: str
    count: int
    examples: tuple[str, ...] = ()  # at most `MAX_EXAMPLES`
    counts_by_name: dict[str, int] = field(default_factory=dict)  # the `MAX_NAMES` most frequent, such as templates


class NoticeCollector:
    """Counts events by cause and retains the first `MAX_EXAMPLES` examples of each."""

    def __init__(self, notices: Iterable[Notice] = ()) -> None:
        self._by_cause = {notice.cause: notice for notice in notices}
        self._name_counts = {cause: Counter(notice.counts_by_name) for cause, notice in self._by_cause.items()}

    def add_event(self, cause: str, example: str) -> None:
        self.add_events(cause, 1, [example])

    def add_events(self, cause: str, count: int, examples: Iterable[str] = ()) -> None:
        """Adds `count` events for `cause`. `examples` is consumed lazily, up to `MAX_EXAMPLES` in total."""
        if count:
            previous = self._by_cause.get(cause, Notice(cause, 0))
            added = islice(examples, MAX_EXAMPLES - len(previous.examples))
            self._by_cause[cause] = Notice(cause, previous.count + count, (*previous.examples, *added))

    def add_counts(self, counts: Mapping[str, int]) -> None:
        """Adds `counts`, whose keys are `cause` or `cause:name`, as in `templates:infobox person`."""
        totals: Counter[str] = Counter()
        for key, count in counts.items():
            cause, separator, name = key.partition(":")
            totals[cause] += count
            if separator:
                self._name_counts.setdefault(cause, Counter())[name] += count
        for cause, count in totals.items():
            self.add_events(cause, count)

    def to_tuple(self) -> tuple[Notice, ...]:
        return tuple(
            replace(notice, counts_by_name=self._get_frequent_names(cause))
            for cause, notice in sorted(self._by_cause.items())
        )

    def _get_frequent_names(self, cause: str) -> dict[str, int]:
        counts = self._name_counts.get(cause, Counter())
        return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MAX_NAMES])


def format_examples(examples: Iterable[str], count: int) -> str:
    """Formats `examples`, the first of `count` items, as one line of bounded length."""
    examples = islice(examples, _MAX_LOGGED_EXAMPLES)
    truncated = [text if len(text) <= _MAX_LOGGED_LENGTH else f"{text[:_MAX_LOGGED_LENGTH]}…" for text in examples]
    remainder = [f"and {count - len(truncated):,} more"] if truncated and count > len(truncated) else []
    return escape_controls("; ".join([*truncated, *remainder])).replace("\n", " ")


def log_notices(notices: Iterable[Notice]) -> None:
    """Logs one warning for each cause."""
    for notice in notices:
        description = _DESCRIPTIONS.get(notice.cause, f"Dropped {notice.cause.replace('_', ' ')}")
        names = [f"{name} ({count:,})" for name, count in notice.counts_by_name.items()]
        examples = format_examples(names, len(names)) or format_examples(notice.examples, notice.count)
        log.warning("%s (%s)%s", description, f"{notice.count:,}", examples and f": {examples}")
