"""GENRE's input and output sequences in each mode."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from jaxtyping import Int

from tome.errors import TomeError
from tome.linking.tokens import TokenSequence
from tome.projects.genre.model import GenreBatch, GenreConfig
from tome.tasks.batching import PerExampleDataset, pad_to_length
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.pretraining.hyperlinks import HyperlinkSource, LinkedText
from tome.tasks.readers.links import read_kilt_queries
from tome.text.tokenizer import Tokenizer

TokenIds = list[int]


class SequenceFormatter:
    """Builds token sequences. An output is `name SEP`, or the input with each mention as `{ mention } [ name ]`."""

    def __init__(self, config: GenreConfig, tokenizer: Tokenizer) -> None:
        self.config, self._tokenizer, self._special = config, tokenizer, tokenizer.special
        # A warm start has useful embeddings for brackets. If the vocabulary lacks them, use tokens that no text has.
        brackets, special = tuple(tokenizer.encode("{ } [ ]")[0]), tokenizer.special
        has_brackets = len(brackets) == len(set(brackets)) == 4 and "UNK" not in tokenizer.decode(brackets).upper()
        self._markers = brackets if has_brackets else (special.open, special.close, special.cls, special.mask)
        self.mention_open, self.mention_close, self._name_open, self._name_close = self._markers
        self.end_token = special.sep

    def escape_markers(self, ids: Sequence[int] | Int[np.ndarray, "tokens"]) -> TokenIds:
        """Replaces each marker token in `ids` with the padding token, which preserves positions."""
        return [self._special.pad if token in self._markers else token for token in map(int, ids)]

    def add_special_tokens(self, ids: TokenIds) -> TokenIds:
        return [self._special.cls, *ids[: self.config.tokens - 2], self.end_token]

    def encode_query(self, text: str) -> TokenIds:
        return self.add_special_tokens(self.escape_markers(self._tokenizer.encode(text)[0]))

    def encode_names(self, names: Sequence[str]) -> list[TokenIds]:
        """Tokenizes `names` and adds the delimiters of the configured mode."""
        sequences = map(self.escape_markers, self._tokenizer.encode_batch(names))
        if self.config.mode == "end_to_end":
            return [[self.mention_close, self._name_open, *ids, self._name_close] for ids in sequences]
        return [[*ids, self.end_token] for ids in sequences]

    def encode_mention(self, tokens: TokenSequence, start_word: int, stop_word: int) -> tuple[TokenIds, TokenIds]:
        """Returns the input for one mention with its context, and the output prefix that precedes the entity name."""
        max_length, start = max(1, self.config.tokens - 4), int(tokens.word_start[start_word])
        stop = min(int(tokens.word_stop[stop_word - 1]), start + max_length)
        context = tokens.get_context_range(start, stop, max_length, tokens.get_document_range(start_word))
        spans = pairwise((context[0], start, stop, context[1]))
        left, mention, right = (self.escape_markers(tokens.ids[slice(*span)]) for span in spans)
        if self.config.mode == "end_to_end":
            return self.add_special_tokens(left + mention + right), [*left, self.mention_open, *mention]
        return self.add_special_tokens([*left, self.mention_open, *mention, self.mention_close, *right]), []

    def split_chunks(self, tokens: TokenSequence) -> Iterator[tuple[int, int]]:
        return tokens.split_chunks(max(1, self.config.tokens - 2))

    def create_example(self, source: TokenIds, target: TokenIds) -> GenreBatch:
        tokens, output = pad_to_length(source, self.config.tokens), pad_to_length(target, self.config.output_tokens)
        output_length = np.array(min(len(target), len(output)))
        return GenreBatch(tokens, np.array(len(source)), output, output_length, np.array(True))


class _LinkDataset(HyperlinkSource, PerExampleDataset):
    """Examples from hyperlinks. A passage without a usable target gives an empty output, which adds no loss."""

    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        super().__init__(inputs, split)
        self._formatter = SequenceFormatter(inputs.require_config(GenreConfig), self.tokenizer)

    def get_example(self, index: int, rng: np.random.Generator) -> GenreBatch:
        formatter, linked = self._formatter, self.get_linked_text(index)
        mode, tokens = formatter.config.mode, linked.tokens
        source, target = formatter.add_special_tokens([]), list[int]()
        if mode == "end_to_end" and (chunks := list(formatter.split_chunks(tokens))):
            source, target = self._annotate_chunk(linked, *chunks[rng.integers(len(chunks))])
        elif mode == "disambiguation" and linked.entity.any():
            mention = rng.choice(np.flatnonzero(linked.entity))
            source, _ = formatter.encode_mention(tokens, int(linked.start[mention]), int(linked.stop[mention]))
            target = self._encode_name(int(linked.entity[mention]))
        elif mode == "retrieval" and linked.subject and len(tokens.text):  # a random sentence serves as the query
            word = int(rng.integers(len(tokens.text)))
            sentence = formatter.escape_markers(tokens.ids[slice(*tokens.get_sentence_range(word, word + 1))])
            source, target = formatter.add_special_tokens(sentence), self._encode_name(linked.subject)
        return formatter.create_example(source, target)

    def _encode_name(self, entity: int) -> TokenIds:
        return self._formatter.encode_names([self.corpus.catalogue.get_name(entity)])[0]

    def _annotate_chunk(self, linked: LinkedText, chunk_start: int, chunk_stop: int) -> tuple[TokenIds, TokenIds]:
        formatter, tokens = self._formatter, linked.tokens
        ids, position, target = formatter.escape_markers(tokens.ids), chunk_start, list[int]()
        links = np.c_[tokens.word_start[linked.start], tokens.word_stop[linked.stop - 1], linked.entity]
        for start, stop, entity in links.tolist():
            if entity and position <= start < stop <= chunk_stop:
                target += [*ids[position:start], formatter.mention_open, *ids[start:stop], *self._encode_name(entity)]
                position = stop
        target += [*ids[position:chunk_stop], formatter.end_token]
        return formatter.add_special_tokens(ids[chunk_start:chunk_stop]), target


class _QueryDataset(PerExampleDataset):
    """Retrieval examples from a file of KILT queries."""

    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        if (config := inputs.require_config(GenreConfig)).mode != "retrieval":
            raise TomeError(f"QUESTIONS requires Genre.mode = 'retrieval'; mode '{config.mode}' trains on CORPUS.")
        examples = [query.example for query in read_kilt_queries(inputs.questions or "")]
        self._queries = inputs.holdout.select_examples(examples, split)
        self._formatter = SequenceFormatter(config, inputs.require_tokenizer())

    def __len__(self) -> int:
        return len(self._queries)

    def get_example(self, index: int, rng: np.random.Generator) -> GenreBatch:
        query = self._queries[index]
        (title,) = self._formatter.encode_names([query.answers[rng.integers(len(query.answers))]])
        return self._formatter.create_example(self._formatter.encode_query(query.text), title)


def create_genre_dataset(inputs: TaskInputs, split: Split) -> PerExampleDataset:
    return (_QueryDataset if inputs.questions else _LinkDataset)(inputs, split)
