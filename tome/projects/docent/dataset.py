"""Training examples for DOCENT: sentences about entities for pretraining, and labeled tags for fine-tuning."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Int

from tome.corpus import Corpus
from tome.corpus.passages import strip_title
from tome.errors import TomeError
from tome.projects.docent.model import DocentConfig, SentenceBatch, TagBatch
from tome.tasks.batching import PerExampleDataset, pad_to_length
from tome.tasks.holdout import Holdout, HoldoutSplit
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.pretraining.mlm import find_duplicates, mask_sequence
from tome.tasks.readers.tags import TagJudgment, read_tags
from tome.text.sentences import find_sentence_boundaries
from tome.text.tokenizer import Tokenizer

_MAX_TAG_TOKENS = 16


class Subjects(NamedTuple):
    """The entities that a corpus describes, which are its distinct document titles."""

    names: list[str]  # indexed by table row
    passages: Int[np.ndarray, "passages"]  # indices of the passages that have a title
    row: Int[np.ndarray, "passages"]  # the table row of each of `passages`


@functools.lru_cache(maxsize=1)
def get_subjects(corpus: Corpus) -> Subjects:
    titles = corpus.table(0, len(corpus))["title"]
    (passages,) = np.nonzero(pc.not_equal(titles, "").to_numpy())
    if not len(passages):
        raise TomeError(f'Corpus {corpus.directory} has no titles. Set each document\'s "title" to its entity name.')
    names = pc.unique(titles).drop_null().filter(pc.not_equal(pc.unique(titles), ""))
    return Subjects(names.to_pylist(), passages, pc.index_in(titles, names).drop_null().to_numpy())


def add_special_tokens(ids: Sequence[int], config: DocentConfig, tokenizer: Tokenizer, max_length: int) -> list[int]:
    special = tokenizer.special
    entity_tokens = [special.mask, special.sep] if config.variant == "full" else []
    return [*[special.cls, *entity_tokens, *ids][: max_length - 1], special.sep]


def create_text_example(ids: Sequence[int], length: int) -> TagBatch:
    """Returns an example with `ids` padded to `length`, and no labeled entities."""
    entities, labels = np.zeros(0, np.int32), np.zeros(0, bool)
    return TagBatch(pad_to_length(ids, length), np.array(len(ids)), entities, labels, np.array(True))


def sample_sentence(corpus: Corpus, passage: int, rng: np.random.Generator) -> str:
    """Returns the text of `passage` from a random sentence onward, without the title, which would leak the label."""
    (row,) = corpus.table(passage, passage + 1).select(["title", "text"]).to_pylist()
    body = strip_title(row["text"], row["title"])
    return body[rng.choice(find_sentence_boundaries(body, ())[:-1]) :]


class _SentenceDataset(PerExampleDataset):
    def __init__(self, inputs: TaskInputs, corpus: Corpus, split: Split) -> None:
        self._inputs, self._corpus, self._subjects = inputs, corpus, get_subjects(corpus)
        # Evenly spaced passages are held out, so every entity contributes to validation.
        is_held_out = np.diff(np.floor(np.arange(len(self._subjects.passages) + 1) * inputs.holdout.validation)) > 0
        self._indices = np.flatnonzero(is_held_out == (split == "validation"))
        if split == "validation":
            self._indices = self._indices[~find_duplicates(corpus, self._subjects.passages[self._indices])]

    def __len__(self) -> int:
        return len(self._indices)

    def get_example(self, index: int, rng: np.random.Generator) -> SentenceBatch:
        config, tokenizer = self._inputs.require_config(DocentConfig), self._inputs.require_tokenizer()
        passage, row = self._subjects.passages[self._indices[index]], self._subjects.row[self._indices[index]]
        text = sample_sentence(self._corpus, int(passage), rng)
        ids = np.array(add_special_tokens(tokenizer.encode(text)[0], config, tokenizer, config.tokens))
        masked_ids, targets = mask_sequence(ids.copy(), self._inputs, rng, prefix_length=2 * (config.variant == "full"))
        tokens = pad_to_length(ids if config.variant == "dual" else masked_ids, config.tokens)
        is_shown = np.array(config.variant == "full" and rng.random() < 0.5)
        return SentenceBatch(tokens, np.array(len(ids)), np.array(row), is_shown, targets, np.array(True))


def read_known_tags(path: str, names: Sequence[str]) -> list[TagJudgment]:
    """Reads the judgments in `path` whose entity is in `names`, ignoring case, and returns them sorted."""
    canonical = {name.casefold(): name for name in names} | {name: name for name in names}
    matches = ((canonical.get(item.entity) or canonical.get(item.entity.casefold()), item) for item in read_tags(path))
    if not (judgments := [judgment._replace(entity=name) for name, judgment in matches if name]):
        raise TomeError(f"No entity in {path} is known to the model. Expected corpus titles, such as '{names[0]}'.")
    return sorted(judgments)


def assign_splits(
    judgments: Sequence[TagJudgment], holdout: Holdout
) -> list[tuple[HoldoutSplit | None, HoldoutSplit | None, TagJudgment]]:
    """Returns `(entity split, tag split, judgment)` tuples. The split is None for a name that no split selects."""
    entity_splits, tag_splits = (
        {name: split for split in get_args(HoldoutSplit) for name in holdout.select_names(names, split)}
        for names in ({judgment.entity for judgment in judgments}, {judgment.tag for judgment in judgments})
    )
    return [(entity_splits.get(judgment.entity), tag_splits.get(judgment.tag), judgment) for judgment in judgments]


class _TagDataset(PerExampleDataset):
    """One example per tag. Both entities and tags are held out. If all labels are positive, negatives are sampled."""

    def __init__(self, inputs: TaskInputs, corpus: Corpus, split: Split) -> None:
        self._config, self._tokenizer = inputs.require_config(DocentConfig), inputs.require_tokenizer()
        names = get_subjects(corpus).names
        judgments, rows = read_known_tags(inputs.questions or "", names), {name: row for row, name in enumerate(names)}
        labels_by_tag: dict[str, dict[int, bool]] = defaultdict(dict)
        for *splits, (entity, tag, applies) in assign_splits(judgments, inputs.holdout):
            if split in splits and {*splits} <= {"train", split}:
                labels_by_tag[tag][rows[entity]] = applies
        self._tags = list(labels_by_tag.items())
        self._positives = {(tag, rows[entity]) for entity, tag, applies in judgments if applies}
        labeled_rows = sorted({row for labels in labels_by_tag.values() for row in labels})
        self._negative_pool = labeled_rows if all(judgment.applies for judgment in judgments) else []
        if split == "train" and not self._tags:
            raise TomeError(f"{inputs.questions}: Holdout leaves no tag in the train split.")

    def __len__(self) -> int:
        return len(self._tags)

    def get_example(self, index: int, rng: np.random.Generator) -> TagBatch:
        row_count, (tag, labels) = self._config.judged, self._tags[index]
        rows = rng.permutation(list(labels))[: row_count // 2 if self._negative_pool else row_count].tolist()
        if self._negative_pool:
            sampled_rows = rng.choice(self._negative_pool, row_count - len(rows)).tolist()
            rows += [row for row in sampled_rows if (tag, row) not in self._positives]
        ids = add_special_tokens(self._tokenizer.encode(tag)[0], self._config, self._tokenizer, _MAX_TAG_TOKENS)
        applies = pad_to_length(np.array([labels.get(row, False) for row in rows]), row_count)
        example = create_text_example(ids, _MAX_TAG_TOKENS)
        return example._replace(entity=pad_to_length(rows, row_count, -1), applies=applies)


def create_docent_dataset(inputs: TaskInputs, split: Split) -> PerExampleDataset:
    if inputs.corpus is None:
        raise TomeError("DOCENT takes its entities from the titles of a prepared corpus, but CORPUS is not set.")
    return (_TagDataset if inputs.questions else _SentenceDataset)(inputs, inputs.corpus, split)
