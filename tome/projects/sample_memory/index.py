"""A collection of samples with its symbol vocabulary, example encoding and nearest-neighbor search."""

import functools
import logging
import re
import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from tome.errors import TomeError
from tome.projects.sample_memory import targets
from tome.projects.sample_memory.arrays import BAG_SIZE, COPY, END, PAD, SampleBatch, SampleRows, SampleTable
from tome.projects.sample_memory.model import SampleMemoryConfig
from tome.projects.sample_memory.targets import CONTINUATION_PREFIX, Analysis, Span
from tome.tasks.batching import pad_to_length
from tome.tasks.examples import Example
from tome.tasks.tfidf import TfIdf, extract_terms
from tome.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

LENGTH_LIMITS = "SampleMemory.tokens or SampleMemory.symbols"
_MAX_SYMBOL_COUNT = 32_000
_TOKENS_PER_SYMBOL = 8


def _hash_values(*values: object) -> int:
    """Returns a positive 31-bit hash of `values` that is stable across processes."""
    return 1 + zlib.crc32(repr(values).encode()) // 4


def compute_group_id(text: str) -> int:
    """Returns an ID that is equal for inputs that differ only in case, whitespace or punctuation."""
    return _hash_values(extract_terms(text))


class SampleIndex:
    """Holds the `samples` that are within the length limits of `config`, and logs how many are skipped."""

    def __init__(self, samples: Sequence[Example], config: SampleMemoryConfig, tokenizer: Tokenizer) -> None:
        self.config, self._tokenizer, self.is_tree = config, tokenizer, config.writes == "trees"
        for sample in samples if self.is_tree else ():
            targets.validate_tree(sample)
        self.samples = list(filter(self.is_within_limits, samples))
        if not self.samples:
            location = samples[0].location if samples else "QUESTIONS"
            raise TomeError(f"{location}: no sample remains after skipping those that exceed {LENGTH_LIMITS}.")
        if skipped_count := len(samples) - len(self.samples):
            log.warning("Skipping %d of %d samples that exceed %s.", skipped_count, len(samples), LENGTH_LIMITS)
        symbols = targets.collect_symbols(self.samples, self.is_tree)[:_MAX_SYMBOL_COUNT]
        self.symbols = ["<nothing>", "<end>", "<copy>", *symbols]
        self._symbol_ids = {symbol: id_ for id_, symbol in enumerate(symbols, start=COPY + 1)}

    @functools.cached_property
    def symbol_table(self) -> SampleTable:
        """Each symbol as two hashed tokens, which distinguish similar symbols, followed by the tokens of its text."""
        vocab_size, rows = self._tokenizer.vocab_size, []
        texts = [symbol.removeprefix(CONTINUATION_PREFIX) for symbol in self.symbols]
        is_label = np.array(list(map(targets.is_label, self.symbols)))
        for index in np.flatnonzero(is_label):
            texts[index] = re.sub(r"[\W_]+", " ", texts[index].lower())
        for symbol, ids in zip(self.symbols, self._tokenizer.encode_batch(texts), strict=True):
            hashed_ids = [_hash_values(symbol) % vocab_size, _hash_values(symbol, 2) % vocab_size]
            rows.append(pad_to_length([*hashed_ids, *ids], _TOKENS_PER_SYMBOL, -1))
        tokens, is_renamable = np.array(rows), is_label if self.is_tree else np.arange(len(rows)) > COPY
        is_label_type = is_label[:, None] & (np.arange(_TOKENS_PER_SYMBOL) == 2)  # the token `in` or `sl`
        return SampleTable(tokens, is_renamable[:, None] & (tokens >= 0) & ~is_label_type)

    def is_within_limits(self, sample: Example) -> bool:
        """Returns whether the target of `sample` fits in `config.symbols` and its input in `config.tokens`."""
        target_length = len(targets.split_target(sample, self.is_tree))
        return target_length < self.config.symbols and len(self._tokenize_input(sample.text)[0]) <= self.config.tokens

    def encode_sample(self, sample: Example, exemplars: Sequence[int] = ()) -> SampleBatch:
        """Encodes `sample`, truncated to the model's limits, with `exemplars` appended. Rows require a target."""
        config, (ids, starts) = self.config, self._tokenize_input(sample.text)
        ids = [*ids[:-1][: config.tokens - 1], ids[-1]]
        starts, group = [min(start, len(ids) - 1) for start in starts], compute_group_id(sample.text)
        analysis = self._analyze_target(sample) if sample.answers else Analysis([], [], [], {})
        rows, signatures = self._create_rows(analysis, starts, group)

        offset, symbol_ids, items = config.tokens, self._symbol_ids, analysis.output
        output = [starts[item] if isinstance(item, int) else offset + symbol_ids.get(item, -1) for item in items]
        output = [item for item in output if item != offset - 1 or item in starts] + [offset + END]
        pairs = [(token, PAD) for token in ids] + [pair for index in exemplars for pair in self._encode_exemplar(index)]
        length = config.tokens + config.exemplars * config.exemplar_tokens
        tokens, symbols = (pad_to_length(column, length) for column in zip(*pairs, strict=True))
        inputs = tokens, np.array(len(pairs)), np.array(len(ids)), symbols, np.isin(np.arange(length), [0, *starts])
        outputs = pad_to_length(output, config.symbols), np.array(min(len(output), config.symbols))
        return SampleBatch(*inputs, np.array(group), rows, signatures, *outputs, np.array(True))

    def _create_rows(
        self, analysis: Analysis, word_starts: list[int], group: int
    ) -> tuple[SampleRows, Int[np.ndarray, "tokens 2"]]:
        """Returns a sample's rows, and the signatures of the word row and node row that each token should retrieve."""
        config, nodes = self.config, analysis.nodes
        row_count, target_signatures = config.tokens + config.nodes, np.zeros((config.tokens, 2), np.int32)
        first, last, signature = np.zeros((3, row_count), np.int32)
        bags = np.zeros((row_count, 2, BAG_SIZE), np.int32)

        def set_row(row: int, first_token: int, last_token: int, span: Span, row_signature: int) -> None:
            first[row], last[row], signature[row] = first_token, last_token, row_signature
            for bag, symbols in zip(bags[row], (span.symbols, span.context), strict=True):
                ids = [self._symbol_ids[symbol] for symbol in dict.fromkeys(symbols) if symbol in self._symbol_ids]
                bag[: len(ids)] = ids[:BAG_SIZE]
            bags[row, 0, 0] = bags[row, 0, 0] or (END if first_token == word_starts[-1] else COPY)

        hashes = [_hash_values("node", node.symbols, sorted(node.context) if self.is_tree else ()) for node in nodes]
        for span in analysis.words if config.word_rows else ():
            position = word_starts[span.first]
            set_row(position, position, position, span, _hash_values(span.symbols, span.context[:1]))
            target_signatures[position, 0] = signature[position]
        for index, node in enumerate(nodes[: config.nodes + 1]):  # the root takes the row of CLS
            endpoints = (word_starts[node.first], word_starts[node.last]) if index and node.last >= 0 else (0, 0)
            set_row(index and config.tokens + index - 1, *endpoints, node, hashes[index])
        for word, node_index in analysis.innermost.items() if not config.word_rows else ():
            target_signatures[word_starts[word], 1] = hashes[node_index]
        target_signatures[0, 1] = hashes[0] if hashes else 0
        return SampleRows(first, last, bags, signature, np.full(row_count, group)), target_signatures

    def decode_output(self, text: str, output: Sequence[int]) -> str:
        """Converts `output` for the input `text` to a target. In a tree, adjacent copied words keep their spacing."""
        spans, word_starts = targets.find_piece_spans(text), self._tokenize_input(text)[1][:-1]
        word_by_position = {position: word for word, position in enumerate(word_starts)}
        result, previous_piece, previous_word = "", "", None
        for item in output:
            if item >= self.config.tokens:
                piece, word = self.symbols[item - self.config.tokens], None
            elif (word := word_by_position.get(item)) is not None:
                piece = text[slice(*spans[word])]
            else:
                continue
            if self.is_tree:
                is_joined = word is not None and previous_word == word - 1 and spans[word - 1][1] == spans[word][0]
            else:
                is_joined = piece.startswith(CONTINUATION_PREFIX) or previous_piece == CONTINUATION_PREFIX
            result += piece.removeprefix(CONTINUATION_PREFIX) if is_joined else f" {piece}"
            previous_word, previous_piece = word, piece
        return result.strip()

    def find_neighbors(
        self, text: str, count: int, draft: str | None = None, *, exclude_duplicates: bool = False
    ) -> Int[np.ndarray, "samples"]:
        """Returns the top `count` samples by TF-IDF similarity of their input to `text` and their target to `draft`."""
        similarity = self._input_index.compute_similarities(extract_terms(text))
        if draft is not None:
            draft_similarity = self._target_index.compute_similarities(self._extract_target_terms(draft))
            similarity = (1 - self.config.draft_weight) * similarity + self.config.draft_weight * draft_similarity
        (indices,) = np.nonzero(self._group_ids != compute_group_id(text) * exclude_duplicates)
        if len(indices) > count:
            indices = np.sort(indices[np.argpartition(-similarity[indices], count)[:count]])
        return indices[np.argsort(-similarity[indices], kind="stable")]

    def _tokenize_input(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the token IDs with CLS and SEP, and the positions of each word's first token and of SEP."""
        offsets, special = [start for start, _ in targets.find_piece_spans(text)], self._tokenizer.special
        ids, token_by_offset = self._tokenizer.encode_segments(text, {0, len(text), *offsets})
        return [special.cls, *ids, special.sep], [*(1 + token_by_offset[offset] for offset in offsets), 1 + len(ids)]

    def _encode_exemplar(self, index: int) -> list[tuple[int, int]]:
        """Returns `(token ID, symbol ID)` pairs for sample `index`. A tree contains its input, so that is omitted."""
        sample, special = self.samples[index], self._tokenizer.special
        pairs = [] if self.is_tree else [(token, PAD) for token in self._tokenize_input(sample.text)[0][1:]]
        pieces = targets.split_target(sample, self.is_tree)
        words = {*targets.split_pieces(sample.text)} - {targets.CLOSE}
        for piece, ids in zip(pieces, self._tokenizer.encode_batch(pieces), strict=True):
            is_symbol = piece in self._symbol_ids and piece not in words
            pairs += [(special.mask, self._symbol_ids[piece])] if is_symbol else [(token, PAD) for token in ids]
        return [*pairs[: self.config.exemplar_tokens - 1], (special.sep, PAD)]

    def _extract_target_terms(self, target: str) -> list[str]:
        return list(filter(targets.is_label, targets.get_tree_shape(target))) if self.is_tree else extract_terms(target)

    def _analyze_target(self, sample: Example) -> Analysis:
        words = targets.split_pieces(sample.text)
        if self.is_tree:
            return targets.analyze_tree(words, sample.answers[0])
        return self._aligner(words, targets.split_target(sample, is_tree=False))

    @functools.cached_property
    def _aligner(self) -> targets.WordAligner:
        return targets.WordAligner(self.samples)

    @functools.cached_property
    def _input_index(self) -> TfIdf:
        return TfIdf(extract_terms(sample.text) for sample in self.samples)

    @functools.cached_property
    def _target_index(self) -> TfIdf:
        return TfIdf(self._extract_target_terms(sample.answers[0]) for sample in self.samples)

    @functools.cached_property
    def _group_ids(self) -> Int[np.ndarray, "samples"]:
        return np.array([compute_group_id(sample.text) for sample in self.samples])
