"""Selection of the questions that a corpus supports: those whose subject and answer are linked in one passage.

The criterion is co-occurrence, so the passage does not necessarily state the fact.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress, pairwise

import msgspec
import numpy as np
from jaxtyping import Bool, Int

from tome.catalog.catalog import Catalog
from tome.corpus import Corpus
from tome.io.paths import Location
from tome.progress import create_progress_bar, track_progress
from tome.ragged import Ragged, concatenate_ragged
from tome.storage.exports import create_output_file
from tome.tasks.examples import Example
from tome.text.phrases import WORD_PATTERN

_BATCH_PASSAGE_COUNT = 8192
_PARTICLES = frozenset({"of", "the", "de", "del", "di", "du", "la", "van", "von", "der"})  # lowercase in names
_SENTENCE_END = re.compile(r"(?<=\w{4})\.\s|[?!]\s")  # a period after a shorter word may end an abbreviation


@dataclass(frozen=True)
class SupportReport:
    questions: int
    linked: int  # questions with an answer that is linked in some passage
    supported: int  # questions whose answer and subject are linked in the same passage


class _QuestionRecord(msgspec.Struct, omit_defaults=True):
    question: str
    answers: tuple[str, ...]
    relation: str | None = None
    id: str | None = None


def write_supported_questions(corpus: Corpus, questions: Sequence[Example], output_path: Location) -> SupportReport:
    """Writes the `questions` that `corpus` supports to the new JSON Lines file `output_path`, in input order."""
    with create_output_file(output_path) as file:
        is_linked, is_supported = compute_support(corpus, questions)
        records = [_QuestionRecord(q.text, q.answers, q.relation, q.id) for q in compress(questions, is_supported)]
        file.write(msgspec.json.Encoder().encode_lines(records))
    return SupportReport(len(questions), int(is_linked.sum()), len(records))


def compute_support(
    corpus: Corpus, questions: Sequence[Example]
) -> tuple[Bool[np.ndarray, "questions"], Bool[np.ndarray, "questions"]]:
    """Returns the masks of linked and of supported `questions`, computed in a single pass over `corpus`."""
    get_candidates = cache(corpus.catalogue.candidates)  # answers recur
    answer_rows: list[tuple[int, int]] = []
    pair_rows: list[tuple[int, int, int]] = []
    for index, question in enumerate(track_progress(questions, "Finding entities", "question")):
        if answer_ids := {entity for answer in question.answers for entity in get_candidates(answer)}:
            subject_ids = _find_subjects(question.text, corpus.catalogue) - answer_ids
            answer_rows += [(index, answer) for answer in answer_ids]
            pair_rows += [(index, subject, answer) for subject in subject_ids for answer in answer_ids]
    answer_questions, answers = np.array(answer_rows, np.int64).reshape(-1, 2).T
    pair_questions, subjects, pair_answers = np.array(pair_rows, np.int64).reshape(-1, 3).T
    pairs = _pack_pairs(subjects, pair_answers)

    seen_subjects, seen_answers, seen_pairs = _KeyTracker(subjects), _KeyTracker(answers), _KeyTracker(pairs)
    for entities in _iterate_passage_entities(corpus):
        is_subject, is_answer = seen_subjects.mark_seen(entities.values), seen_answers.mark_seen(entities.values)
        # Pair each subject with each answer in the same passage.
        passages = entities.row_indices
        counts = np.bincount(passages[is_answer], minlength=len(entities.lengths))
        cooccurring = Ragged.from_lengths(entities.values[is_answer], counts).take_rows(passages[is_subject])
        seen_pairs.mark_seen(_pack_pairs(entities.values[is_subject][cooccurring.row_indices], cooccurring.values))

    linked, supported = answer_questions[seen_answers.is_seen], pair_questions[seen_pairs.is_seen]
    return np.isin(np.arange(len(questions)), linked), np.isin(np.arange(len(questions)), supported)


class _KeyTracker:
    """Records which of `keys`, which may contain duplicates, occur in a stream of integers."""

    def __init__(self, keys: Int[np.ndarray, "keys"]) -> None:
        unique_keys, self._key_indices = np.unique(keys, return_inverse=True)
        self._sorted_keys = np.append(unique_keys, np.iinfo(np.int64).max)  # the sentinel keeps indices in range
        self._is_seen = np.zeros(len(self._sorted_keys), bool)

    def mark_seen(self, values: Int[np.ndarray, "values"]) -> Bool[np.ndarray, "values"]:
        indices = self._sorted_keys.searchsorted(values)
        is_key = self._sorted_keys[indices] == values
        self._is_seen[indices[is_key]] = True
        return is_key

    @property
    def is_seen(self) -> Bool[np.ndarray, "keys"]:
        return self._is_seen[self._key_indices]


def _pack_pairs(subjects: Int[np.ndarray, "pairs"], answers: Int[np.ndarray, "pairs"]) -> Int[np.ndarray, "pairs"]:
    return subjects.astype(np.int64) << 32 | answers


def _iterate_passage_entities(corpus: Corpus) -> Iterator[Ragged]:
    with create_progress_bar("Reading passages", len(corpus), "passage") as bar:
        for start in range(0, len(corpus), _BATCH_PASSAGE_COUNT):
            column = corpus.table(start, start + _BATCH_PASSAGE_COUNT)["entity"]
            yield concatenate_ragged([Ragged.from_arrow(column)])  # drops values outside the slice
            bar.update(len(column))


def _find_subjects(question: str, catalog: Catalog) -> set[int]:
    """Returns the candidate subject entities of `question`, including every sense of each name.

    A mention must cover an entire capitalized name. This excludes common words such as `country`, and fragments of
    unknown names such as `India` in `Shipping Corporation of India`, which often co-occur with the answer by chance.
    If there is no capitalized name, the longest mention is used.
    """
    text = question.replace("[MASK]", "___")  # so that it is not matched as a word
    mentions = catalog.find(text)
    if names := _find_capitalized_names(text):
        selected = [m for m in mentions if any(m[0] <= start and end <= m[1] for start, end in names)]
    else:
        selected = sorted(mentions, key=lambda mention: mention[0] - mention[1])[:1]
    return {sense for start, end, entity in selected for sense in (entity, *catalog.candidates(text[start:end]))}


def _find_capitalized_names(text: str) -> list[tuple[int, int]]:
    """Returns the spans of capitalized word runs, which may contain particles. Sentence-initial words are ignored."""
    names: list[tuple[int, int]] = []
    is_in_name = False
    for previous, word in pairwise(WORD_PATTERN.finditer(text)):
        if _SENTENCE_END.match(text, previous.end()):
            is_in_name = False
        elif word[0][0].isupper():
            start = names.pop()[0] if is_in_name else word.start()
            names.append((start, word.end()))
            is_in_name = True
        elif word[0] not in _PARTICLES:
            is_in_name = False
    return names
