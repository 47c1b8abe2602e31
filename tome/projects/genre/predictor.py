"""Entity linking and document retrieval with a trained GENRE model."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.io.paths import Location
from tome.layers.automaton import END_NODE, Automaton
from tome.layers.beam_search import Beams
from tome.linking import DictionaryLinker
from tome.linking.candidates import CandidateGenerator
from tome.linking.linker import MentionSpans
from tome.linking.priors import Priors
from tome.linking.tokens import TokenSequence
from tome.linking.words import SpanIndices, WordSequence
from tome.projects.genre.dataset import SequenceFormatter, TokenIds
from tome.projects.genre.model import Genre, GenreConfig
from tome.projects.linking.predictor import LinkerPredictor
from tome.ragged import Ragged
from tome.tasks.batching import pad_to_length, stack_examples
from tome.tasks.markers import get_padded_length
from tome.tasks.metrics.kilt import format_provenance, resolve_pages, score_retrieval
from tome.tasks.metrics.scoring import Scores
from tome.tasks.readers.links import read_kilt_pages, read_kilt_queries
from tome.types import AnyArray

log = logging.getLogger(__name__)

Constraint = Literal["candidates", "catalogue", "none"]
Ranking = list[tuple[str, float]]  # names and their mean log-probabilities, in descending order

_BEAMS_PER_DEVICE = 96
_TOKENS_PER_LINK = 8  # an estimate of what one link adds to the output length
_MIN_MENTION_PROBABILITY = 0.05  # a phrase below this probability cannot be generated as a mention


class _Path(NamedTuple):
    """A token sequence that leads from the automaton's node `source` to `target`."""

    tokens: TokenIds
    source: int
    target: int
    link: Sequence[int] = ()  # the start word, stop word and entity of the link that it generates, if any


class GenrePredictor(LinkerPredictor[GenreConfig]):
    """In mode "end_to_end", a link is generated if its odds exceed those of `threshold`, and its score is 1.

    In mode "disambiguation", `DictionaryLinker` detects the mentions. `pages` is a file with the `wikipedia_id` of
    each title, for `predict_file`.
    """

    TASKS = ("entity_linking", "document_retrieval")
    DEFAULT_THRESHOLD = 0.2

    def __init__(
        self, checkpoint: Checkpoint, config: GenreConfig, *, pages: Location | None = None, **options: Any
    ) -> None:
        super().__init__(checkpoint, config, **options)
        self._pages, self._formatter = pages, SequenceFormatter(config, self.tokenizer)
        self._beam_search = self.compile_function(functools.partial(Genre.run_beam_search, beam_count=config.beams))
        self._batch_size = max(1, _BEAMS_PER_DEVICE // config.beams)

    def get_candidates(self, mentions: Sequence[str]) -> list[list[int]]:
        generator = CandidateGenerator(self.catalog, self.config.candidates, "prior")
        return [candidates.entity.tolist() for candidates in generator(mentions, Priors(self.catalog))]

    def retrieve_titles(self, queries: Sequence[str], constraint: Constraint = "catalogue") -> list[Ranking]:
        """Returns up to `config.beams` page titles for each of `queries`."""
        self._check_mode("retrieval")
        return self._generate_names(list(map(self._formatter.encode_query, queries)), constraint)

    def generate_entity_names(
        self, texts: Sequence[str], spans: Sequence[tuple[int, int]], constraint: Constraint
    ) -> list[str | None]:
        """Returns the top entity name for the character span `spans[i]` of each `texts[i]`, under `constraint`."""
        self._check_mode("disambiguation")
        if constraint == "candidates":
            return [links[0].entity for links in self.disambiguate_spans(texts, [[span] for span in spans])]
        tokens = TokenSequence(text := WordSequence(texts), self.tokenizer)
        word_spans = np.transpose(text.to_word_spans(*(np.array(spans).T + text.document_offsets[:-1])))
        inputs = [self._formatter.encode_mention(tokens, *span)[0] for span in word_spans.tolist()]
        return [ranking[0][0] if ranking else None for ranking in self._generate_names(inputs, constraint)]

    def evaluate_task(self, task: str, data: Location) -> Scores:
        queries = read_kilt_queries(data)
        rankings = self.retrieve_titles([query.example.text for query in queries])
        titles = [[title for title, _ in ranking] for ranking in rankings]
        return score_retrieval(queries, titles, self.catalog, self.config.beams)

    def predict_file(self, data: Location) -> Iterator[Any]:
        if self.config.mode != "retrieval" and not self._pages:
            yield from super().predict_file(data)
            return
        queries = read_kilt_queries(data, need_answers=False)
        rankings = self.retrieve_titles([query.example.text for query in queries])
        gold_pages = (page for query in queries for evidence in query.pages for page in evidence)
        known_pages = chain(read_kilt_pages(self._pages) if self._pages else (), gold_pages)
        pages = resolve_pages({title for ranking in rankings for title, _ in ranking}, known_pages, self.catalog)
        if unknown_count := sum(not page.wikipedia_id for page in pages.values()):
            log.warning(
                f"{unknown_count} of {len(pages)} predicted pages have no wikipedia_id in {self._pages or data}, "
                "so their ID is `unknown:TITLE`. Pass KILT's knowledge source with --pages."
            )
        for (query, _), ranking in zip(queries, rankings, strict=True):
            provenance = [format_provenance(pages[title], score) for title, score in ranking]
            yield {"id": query.id, "input": query.text, "output": [{"provenance": provenance}]}

    def _find_mentions(self, text: WordSequence) -> MentionSpans:
        self._check_mode("end_to_end", "disambiguation")
        if self.config.mode == "end_to_end":
            return self._annotate_text(TokenSequence(text, self.tokenizer))
        mentions = DictionaryLinker(self.catalog, self.threshold)._find_mentions(text)
        mask = (mentions.entity > 0) & (mentions.antecedent == np.arange(len(mentions.start)))
        resolved = self._resolve_mentions(text, mentions.start[mask], mentions.stop[mask])
        mentions.entity[mask], mentions.score[mask] = resolved.entity, resolved.score
        return mentions

    def _resolve_mentions(self, text: WordSequence, start: SpanIndices, stop: SpanIndices) -> MentionSpans:
        self._check_mode("end_to_end", "disambiguation")
        tokens, candidates = TokenSequence(text, self.tokenizer), self.get_candidates(text.get_span_texts(start, stop))
        entities = np.array([ids[0] if ids else 0 for ids in candidates], np.int32)
        scores, ambiguous = (entities > 0).astype(float), [row for row, ids in enumerate(candidates) if len(ids) > 1]
        encoded = [self._formatter.encode_mention(tokens, int(start[row]), int(stop[row])) for row in ambiguous]

        def create_paths(index: int, node: int) -> Iterator[_Path]:
            ids, (_, prefix) = candidates[ambiguous[index]], encoded[index]
            for entity, name in zip(ids, self._encode_entities(ids), strict=True):
                yield _Path(prefix + name, node, END_NODE, (0, 0, entity))

        results = self._generate_links([source for source, _ in encoded], create_paths)
        for row, (links, log_probability) in zip(ambiguous, results, strict=True):
            entities[row], scores[row] = (links[0][2], math.exp(log_probability)) if links else (entities[row], 0)
        return MentionSpans(start, stop, entities, scores)

    def _annotate_text(self, tokens: TokenSequence) -> MentionSpans:
        """Links `tokens` end to end. The automaton has a node per token, whose paths copy it or generate a link."""
        formatter, matches = self._formatter, Priors(self.catalog).match_phrases(tokens.text)
        matches = matches.take_rows(matches.mention_probability >= _MIN_MENTION_PROBABILITY)
        candidates = self.get_candidates(tokens.text.get_span_texts(matches.start, matches.stop))
        starts, stops = tokens.word_start[matches.start], tokens.word_stop[matches.stop - 1]
        chunks = [chunk for chunk in formatter.split_chunks(tokens) if np.diff(starts.searchsorted(chunk)).any()]
        ids = formatter.escape_markers(tokens.ids)

        def create_paths(index: int, node: int) -> Iterator[_Path]:
            chunk = range(*chunks[index])
            offset = node - chunk.start
            yield from (_Path([ids[position]], offset + position, offset + position + 1) for position in chunk)
            yield _Path([formatter.end_token], offset + chunk.stop, END_NODE)
            for row in range(*starts.searchsorted(chunks[index])):
                if (start := int(starts[row])) < (stop := int(stops[row])) <= chunk.stop:
                    for entity, name in zip(candidates[row], self._encode_entities(candidates[row]), strict=True):
                        output = [formatter.mention_open, *ids[start:stop], *name]
                        link = (int(matches.start[row]), int(matches.stop[row]), entity)
                        yield _Path(output, offset + start, offset + stop, link)

        threshold = min(max(self.threshold, 1e-6), 1 - 1e-6)
        inputs = [formatter.add_special_tokens(ids[start:stop]) for start, stop in chunks]
        link_counts = (matches.mention_probability[slice(*starts.searchsorted(chunk))].sum() for chunk in chunks)
        lengths = [stop - start + _TOKENS_PER_LINK * next(link_counts) for start, stop in chunks]
        results = self._generate_links(inputs, create_paths, math.log((1 - threshold) / threshold), lengths)
        start, stop, entities = np.array([link for links, _ in results for link in links], np.int64).reshape(-1, 3).T
        return MentionSpans(start, stop, entities, np.ones(len(start)))

    def _generate_links(
        self,
        inputs: Sequence[TokenIds],
        create_paths: Callable[[int, int], Iterable[_Path]],
        link_bonus: float = 0.0,
        output_lengths: Sequence[float] = (),
    ) -> list[tuple[list[Sequence[int]], float]]:
        """Returns the links and the score of the top output for each of `inputs`.

        `create_paths(index, start_node)` yields the allowed paths of one input. A batch runs until its longest output
        ends, so inputs are batched by their estimated `output_lengths`.
        """
        results: list[Any] = [None] * len(inputs)
        lengths: Sequence[Any] = output_lengths or list(map(len, inputs))
        for indices in self.iterate_batches(lengths, self._batch_size, "Generating"):
            start_nodes = 1 + np.arange(len(indices)) * (self.config.tokens + 1)
            paths = chain.from_iterable(map(create_paths, indices.tolist(), start_nodes.tolist(), strict=True))
            sequences, sources, targets, links = zip(*paths, strict=True)
            bonuses = link_bonus * np.array(list(map(bool, links)))
            automaton = Automaton.from_paths(_to_ragged(sequences), np.array(sources), np.array(targets), bonuses)
            beams = self._search_batch([inputs[index] for index in indices], start_nodes, automaton)
            for index, edges, score in zip(indices, beams.edges[:, 0], beams.score[:, 0], strict=True):
                path_ids = automaton.path[edges[edges >= 0]]
                results[index] = [links[path] for path in path_ids[path_ids >= 0] if links[path]], float(score)
        return results

    def _generate_names(self, inputs: Sequence[TokenIds], constraint: Constraint) -> list[Ranking]:
        uses_trie, end_token = constraint == "catalogue", self._formatter.end_token
        automaton = self._trie if uses_trie else Automaton.create_unconstrained(self.tokenizer.vocab_size, end_token)
        results: list[Ranking] = [[] for _ in inputs]

        def decode_name(edges: Int[AnyArray, "tokens"]) -> str:
            if uses_trie:
                return self.catalog.get_name(int(self._entity_by_path[automaton.path[edges[-1]]]))
            return self.tokenizer.decode(automaton.token[edges[:-1]].tolist())

        for indices in self.iterate_batches(list(map(len, inputs)), self._batch_size, "Generating"):
            beams = self._search_batch([inputs[index] for index in indices], np.ones(len(indices), int), automaton)
            for index, edges, scores in zip(indices, *beams, strict=True):
                pairs = zip(edges, scores.tolist(), strict=True)
                results[index] = [(decode_name(path[path >= 0]), score) for path, score in pairs if score > -math.inf]
        return results

    def _search_batch(self, inputs: list[TokenIds], nodes: Int[np.ndarray, "batch"], automaton: Automaton) -> Beams:
        length = get_padded_length(max(map(len, inputs)), self.config.tokens)
        examples = [(pad_to_length(ids, length), len(ids), node) for ids, node in zip(inputs, nodes, strict=True)]
        return self._beam_search(*self.shard_batch(stack_examples(examples)), automaton)

    @functools.cached_property
    def _entity_by_path(self) -> Int[np.ndarray, "entities"]:
        """Entity IDs by descending link count, so that `_trie` keeps the most linked of identically tokenized names."""
        return self.catalog.list_most_linked(len(self.catalog))

    @functools.cached_property
    def _trie(self) -> Automaton:
        return Automaton.from_paths(_to_ragged(self._encode_entities(self._entity_by_path)), 1)

    def _encode_entities(self, ids: Sequence[int] | Int[np.ndarray, "entities"]) -> list[TokenIds]:
        return self._formatter.encode_names(self.catalog.names(np.asarray(ids)).to_pylist()) if len(ids) else []

    def _check_mode(self, *modes: str) -> None:
        if (mode := self.config.mode) not in modes:
            raise TomeError(f"{self.checkpoint.stage_directory} has Genre.mode = '{mode}'; expected '{modes[0]}'.")


def _to_ragged(rows: Sequence[TokenIds]) -> Ragged:
    return Ragged.from_lengths(np.fromiter(chain.from_iterable(rows), np.int64), list(map(len, rows)))
