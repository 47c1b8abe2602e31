"""Which entities answer the retriever's training questions, by question template and by subject."""

import collections
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tome.catalog.catalog import Catalog
from tome.storage import compute_fingerprint
from tome.tasks.examples import Example
from tome.tasks.finetuning.encoder import MentionSpans
from tome.tasks.finetuning.task import get_answer_entity_ids
from tome.text.phrases import WORD_PATTERN

ANSWER_STATISTICS_FILE = "answer_statistics.json"
_MIN_TEMPLATE_COUNT = 5  # training questions; TOME is unreliable on a rarer template
_PRIOR_WORD_COUNT = 2  # shrinks the affinity of a rare word toward 0


class TemplatedQuestion(NamedTuple):
    template: str  # the lowercase words, such as "who founded _"
    subject: int  # entity ID
    subject_text: str


type TemplateCounts = dict[str, dict[str, int]]  # by template, then by the hash of a title or word


@dataclass(frozen=True)
class AnswerStatistics:
    """Entities are identified by title, because their IDs differ between memories.

    Titles and their words are stored as hashes, so that removing an entity from the memory leaves no copy of its name.
    """

    answer_counts: TemplateCounts = field(default_factory=dict)
    word_counts: TemplateCounts = field(default_factory=dict)
    pair_hashes: frozenset[str] = frozenset()  # of each subject with each of its answers

    @classmethod
    def from_answers(cls, answers: Iterable[tuple[str, str, str]]) -> "AnswerStatistics":
        """Counts `(template, subject title, answer title)` triples."""
        answer_counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        word_counts, pair_hashes = answer_counts.copy(), set()
        for template, subject, answer in answers:
            answer_counts[template][compute_fingerprint(answer)] += 1
            word_counts[template].update(set(_hash_words(answer)))
            pair_hashes.add(compute_fingerprint((subject, answer)))
        return cls(dict(answer_counts), dict(word_counts), frozenset(pair_hashes))

    def get_answer_count(self, template: str, name: str) -> int:
        return self.answer_counts[template].get(compute_fingerprint(name), 0)

    def has_pair(self, subject: str, answer: str) -> bool:
        return compute_fingerprint((subject, answer)) in self.pair_hashes

    def compute_word_affinity(self, template: str, name: str) -> float:
        """Returns the mean pointwise mutual information of `template` and the words of `name` among the answers."""
        counts, totals, share = self.word_counts[template], self._word_totals, self._template_shares[template]
        ratios = [
            (counts.get(word, 0) / share + _PRIOR_WORD_COUNT) / (totals[word] + _PRIOR_WORD_COUNT)
            for word in _hash_words(name)
        ]
        return sum(map(math.log, ratios)) / max(1, len(ratios))

    @functools.cached_property
    def _word_totals(self) -> collections.Counter[str]:
        return sum(map(collections.Counter, self.word_counts.values()), collections.Counter())

    @functools.cached_property
    def _template_shares(self) -> dict[str, float]:
        total = max(1, self._word_totals.total())
        return {template: max(1, sum(counts.values())) / total for template, counts in self.word_counts.items()}


def _hash_words(name: str) -> list[str]:
    return list(map(compute_fingerprint, WORD_PATTERN.findall(name.lower())))


def select_subject(question: str, mentions: MentionSpans) -> tuple[int, int, int]:
    """Returns the longest of `mentions`, and a capitalized one if there is any."""
    return min(mentions, key=lambda span: (question[span[0]].islower(), span[0] - span[1]))


def parse_template(question: str, catalog: Catalog) -> TemplatedQuestion | None:
    """Splits `question` into its subject and the other words; None if it names no entity."""
    if not (mentions := catalog.find(question)):
        return None
    start, end, subject = select_subject(question, mentions)
    left, right = (WORD_PATTERN.findall(text.lower()) for text in (question[:start], question[end:]))
    return TemplatedQuestion(" ".join([*left, "_", *right]), subject, question[start:end])


def count_answers(examples: Iterable[Example], catalog: Catalog) -> AnswerStatistics:
    """Counts the answers of those `examples` whose template is frequent."""
    by_template = collections.defaultdict[str, list[tuple[int, Example]]](list)
    for example in examples:
        if question := parse_template(example.text, catalog):
            by_template[question.template].append((question.subject, example))
    return AnswerStatistics.from_answers(
        (template, catalog.get_name(subject), catalog.get_name(answer))
        for template, pairs in by_template.items()
        if len(pairs) >= _MIN_TEMPLATE_COUNT
        for subject, example in pairs
        for answer in get_answer_entity_ids(example, catalog)
    )
