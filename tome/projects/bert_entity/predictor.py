"""Entity linking with a trained BERT+Entity model."""

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np
from jaxtyping import Float, Int

from tome.linking.linker import MentionSpans
from tome.linking.tokens import TokenSequence
from tome.linking.words import SpanIndices, WordSequence
from tome.projects.bert_entity.model import BertEntity, BertEntityConfig
from tome.projects.linking.predictor import LinkerPredictor


class BertEntityPredictor(LinkerPredictor[BertEntityConfig]):
    """A link's score is the mean over its words of `p(entity) / (p(entity) + p(no entity))`."""

    DEFAULT_THRESHOLD = 0.25
    accepts_any_catalog = False

    def get_candidates(self, mentions: Sequence[str]) -> Sequence[Collection[int]]:
        return [frozenset(self._entity_by_row.tolist())] * len(mentions)

    def _find_mentions(self, text: WordSequence) -> MentionSpans:
        entities, scores = self._classify_words(text)
        entities = entities * (scores >= self.threshold)
        (start,) = np.nonzero((entities != np.roll(entities, 1)) | text.is_sentence_start)
        stop = np.append(start[1:], len(text))
        mean_scores, is_linked = np.add.reduceat(scores, start) / (stop - start), entities[start] > 0
        return MentionSpans(start[is_linked], stop[is_linked], entities[start[is_linked]], mean_scores[is_linked])

    def _resolve_mentions(self, text: WordSequence, start: SpanIndices, stop: SpanIndices) -> MentionSpans:
        entities, scores = self._classify_words(text)
        best_words = start + np.array([scores[slice(*span)].argmax() for span in zip(start, stop, strict=True)])
        return MentionSpans(start, stop, entities[best_words], scores[best_words])

    def _classify_words(self, text: WordSequence) -> tuple[Int[np.ndarray, "words"], Float[np.ndarray, "words"]]:
        tokens = TokenSequence(text, self.tokenizer)
        rows, probability, no_entity_probability = self.predict_per_word(self._classifier, tokens, self.config.tokens)
        return self._entity_by_row[rows], probability / np.maximum(probability + no_entity_probability, 1e-9)

    @functools.cached_property
    def _entity_by_row(self) -> Int[np.ndarray, "rows"]:
        return self.catalog.list_most_linked(self.config.entities)

    @functools.cached_property
    def _classifier(self) -> Callable:
        return self.compile_function(BertEntity.predict_rows)
