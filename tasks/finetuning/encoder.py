"""Encodes questions, claims and sentences as model inputs.

A question is `CLS question SEP MASK`, where the MASK is the answer slot and the only target. In a cloze sentence the
answer slot replaces the placeholder, like a masked mention in pretraining. A classification input has no answer slot;
the spans to classify occupy the first mention slots.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tome.catalog.catalog import Catalog
from tome.corpus import Passages
from tome.errors import TomeError
from tome.linking import Linker, QuestionLinker
from tome.tasks.examples import Example
from tome.tasks.markers import Budget, insert_markers
from tome.tasks.pipeline import TaskInputs
from tome.text.tokenizer import Tokenizer
from tome.types import NO_GROUP, Batch, MlmTargets, Targets

MAX_CHARACTERS = 10_000
_CLOZE_PATTERN = re.compile(r"_{3,}|\[MASK\]")
_MAX_ANSWER_COUNT = 32  # applies to the loss only; evaluation uses all answers

MentionSpans = list[tuple[int, int, int]]  # (start, end, entity ID) per mention


class EncodedExample(NamedTuple):
    tokens: list[int]
    spans: MentionSpans  # inclusive token indices; the answer slot or `Example.spans` come first
    detected_mentions: MentionSpans  # character offsets of the mentions found in the text
    answer_slot: tuple[int, int]  # character offsets of the cloze placeholder, or an empty span at the end of the text

    @property
    def length(self) -> int:
        """The token count including mention markers."""
        return len(self.tokens) + 2 * len(self.spans)


class ExampleEncoder(NamedTuple):
    """Tokenizes examples, detects their mentions and batches them."""

    tokenizer: Tokenizer
    catalog: Catalog
    budget: Budget
    max_length: int
    mask_token_count: int = 1  # MASK tokens per cloze placeholder; 0 for classification
    links: Mapping[str, MentionSpans] | None = None  # precomputed mentions by text; replaces detection by `catalog`

    @classmethod
    def from_inputs(cls, inputs: TaskInputs, *, is_classification: bool) -> "ExampleEncoder":
        return cls(inputs.require_tokenizer(), inputs.catalogue, inputs.budget, inputs.window, 1 - is_classification)

    def link_texts(self, linker: Linker, texts: Sequence[str]) -> "ExampleEncoder":
        """Returns an encoder for `texts` only, with the mentions from `linker`. Entities are matched by name."""
        texts = [text for text in texts if len(text) <= MAX_CHARACTERS]
        return self._replace(links=dict(zip(texts, linker.link_to_ids(texts, self.catalog), strict=True)))

    def encode_example(self, example: Example) -> EncodedExample:
        """Encodes `example`; raises `TomeError` if its text is empty or exceeds `MAX_CHARACTERS` or `max_length`."""
        text, location = example.text, example.location
        if len(text) > MAX_CHARACTERS:
            raise TomeError(f"{location} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
        if not text.strip():
            raise TomeError(f"{location} is empty.")
        encoded = self._encode_question(text) if self.mask_token_count else self._encode_classification_input(example)
        if encoded.length > self.max_length:
            raise TomeError(f"{location} has {encoded.length} tokens, and the model reads at most {self.max_length}.")
        return encoded

    def _detect_mentions(self, text: str, start: int, end: int) -> MentionSpans:
        if self.links is not None:
            return [link for link in self.links[text] if start <= link[0] and link[1] <= end]
        matches = QuestionLinker(self.catalog).link_to_ids([text[start:end]], self.catalog)[0] if start < end else []
        return [(start + match_start, start + match_end, entity) for match_start, match_end, entity in matches]

    def _encode_question(self, text: str) -> EncodedExample:
        special, placeholder = self.tokenizer.special, _CLOZE_PATTERN.search(text)
        slot = slot_start, slot_end = placeholder.span() if placeholder else (len(text), len(text))
        # Each side of the slot is searched separately, so no mention spans the placeholder.
        mentions = self._detect_mentions(text, 0, slot_start) + self._detect_mentions(text, slot_end, len(text))
        ids, token_index = self._tokenize_text(text, [slot, *mentions])
        mentions = self._select_mentions(mentions, token_index, used_count=1)

        prefix, suffix = [special.cls, *ids[: token_index[slot_start]]], [*ids[token_index[slot_end] :], special.sep]
        if placeholder:
            masks = [special.mask] * self.mask_token_count
        else:
            prefix, masks, suffix = prefix + suffix, [special.mask], []
        spans = [(len(prefix), len(prefix) + len(masks) - 1, 0)]
        for start, end, entity in mentions:
            shift = 1 if start < slot_start else len(prefix) + len(masks) - token_index[slot_end]
            spans.append((token_index[start] + shift, token_index[end] + shift - 1, entity))
        return EncodedExample(prefix + masks + suffix, spans, mentions, slot)

    def _encode_classification_input(self, example: Example) -> EncodedExample:
        text, targets, special = example.text, example.spans, self.tokenizer.special
        if len(targets) > self.budget.mentions:
            raise TomeError(
                f"{example.location} has {len(targets)} mentions to classify; increase Budget.mentions "
                f"({self.budget.mentions})."
            )
        mentions = self._detect_mentions(text, 0, len(text))
        mentions = [span for span in mentions if all(span[1] <= start or end <= span[0] for start, end in targets)]
        ids, token_index = self._tokenize_text(text, [*targets, *mentions])
        if empty_spans := [span for span in targets if token_index[span[0]] == token_index[span[1]]]:
            raise TomeError(f"{example.location}: the mention to classify at characters {empty_spans[0]} has no token.")

        offset, stop = 0, len(ids)
        if targets:  # truncates the context evenly on both sides, and never between the targets
            left, right = min(token_index[start] for start, _ in targets), max(token_index[end] for _, end in targets)
            context_length = max(0, self.budget.tokens - (right - left))
            offset = max(0, left - max(context_length // 2, context_length - (stop - right)))
            stop = min(stop, right + context_length - (left - offset))
        mentions = [span for span in mentions if offset <= token_index[span[0]] and token_index[span[1]] <= stop]
        mentions = self._select_mentions(mentions, token_index, used_count=len(targets))
        marked = [(start, end, 0) for start, end in targets] + mentions
        spans = [(token_index[start] + 1 - offset, token_index[end] - offset, entity) for start, end, entity in marked]
        return EncodedExample([special.cls, *ids[offset:stop], special.sep], spans, mentions, (len(text), len(text)))

    def _tokenize_text(self, text: str, spans: Sequence[tuple[int, ...]]) -> tuple[list[int], dict[int, int]]:
        """Returns the token IDs of `text`, and the token index for each character offset that bounds one of `spans`."""
        return self.tokenizer.encode_segments(text, {0, len(text), *(offset for span in spans for offset in span[:2])})

    def _select_mentions(self, mentions: MentionSpans, token_index: dict[int, int], used_count: int) -> MentionSpans:
        """Fills the slots after the first `used_count` with the longest, most informative `mentions`, in text order."""
        nonempty = [(start, end, entity) for start, end, entity in mentions if token_index[start] < token_index[end]]
        return sorted(sorted(nonempty, key=lambda span: span[0] - span[1])[: self.budget.mentions - used_count])

    def build_batch(
        self, examples: Sequence[EncodedExample], length: int, answers: Sequence[Sequence[int]] | None = None
    ) -> Batch:
        """Inserts markers and pads `examples` to `length` tokens. `answers` are each example's gold IDs."""
        batch_size, slot_count = len(examples), self.budget.mentions
        start, end, entity = (_pad_rows([[s[i] for s in e.spans] for e in examples], slot_count, -1) for i in range(3))
        tokens = _pad_rows([example.tokens for example in examples], length, 0)
        lengths = np.array([len(example.tokens) for example in examples], np.int32)
        passages = Passages(tokens, lengths, start, end, np.maximum(entity, 0), np.full(batch_size, NO_GROUP, np.int32))
        marked = insert_markers(passages, np.zeros(start.shape), slot_count, length, self.tokenizer.special)
        all_true, empty = np.ones((batch_size, 1), bool), np.zeros((batch_size, 0), np.int32)
        targets = Targets(_pad_rows(answers or [[]] * batch_size, _MAX_ANSWER_COUNT, 0)[:, None], all_true, all_true)
        mlm_targets = MlmTargets(empty, empty, empty > 0, empty > 0)
        return Batch(marked.tokens, marked.length, passages.group, marked.mentions, targets, mlm_targets)


def _pad_rows(rows: Sequence[Sequence[int]], width: int, fill_value: int) -> Int[np.ndarray, "rows width"]:
    array = np.full((len(rows), width), fill_value, np.int32)
    for padded_row, row in zip(array, rows, strict=True):
        padded_row[: len(row)] = row[:width]
    return array
