"""Entity linking with a trained CHOLAN model."""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from tome.catalog.mention_detection import MAX_MENTION_WORDS
from tome.linking.candidates import CandidateGenerator
from tome.linking.capitalization import find_antecedents
from tome.linking.linker import MentionSpans
from tome.linking.priors import Priors
from tome.linking.tokens import TokenSequence
from tome.linking.words import SpanIndices, WordSequence
from tome.projects.cholan.dataset import PairEncoder
from tome.projects.cholan.descriptions import DESCRIPTIONS_FILE, EntityDescriptions
from tome.projects.cholan.features import compute_token_features
from tome.projects.cholan.model import BEGIN, INSIDE, OUTSIDE, CandidatePairs, CholanConfig
from tome.projects.linking.predictor import LinkerPredictor
from tome.tasks.batching import stack_examples
from tome.text.spans import select_non_overlapping_spans

_PAIRS_PER_DEVICE = 64
_LENGTH_MULTIPLE = 16  # padding to a multiple limits recompilation


class CholanPredictor(LinkerPredictor[CholanConfig]):
    """A link's score is the tagger's span probability times the cross-encoder's entity probability."""

    DEFAULT_THRESHOLD = 0.35

    def get_candidates(self, mentions: Sequence[str]) -> Sequence[Collection[int]]:
        return [entities.tolist() for entities, _ in self._candidate_generator(mentions, Priors(self.catalog))]

    def _find_mentions(self, text: WordSequence) -> MentionSpans:
        tokens = TokenSequence(text, self.tokenizer)
        start, stop, span_probability = self.detect_mentions(tokens)
        mentions = self._rank_candidates(tokens, start, stop)
        scores = span_probability * mentions.score
        return mentions._replace(entity=mentions.entity * (scores >= self.threshold), score=scores)

    def _resolve_mentions(self, text: WordSequence, start: SpanIndices, stop: SpanIndices) -> MentionSpans:
        return self._rank_candidates(TokenSequence(text, self.tokenizer), start, stop)

    def detect_mentions(self, tokens: TokenSequence) -> tuple[SpanIndices, SpanIndices, Float[np.ndarray, "spans"]]:
        features = compute_token_features(tokens, Priors(self.catalog) if self.config.counts else None)
        tag_probabilities = self.predict_per_word(self._tagger, tokens, self.config.tokens, features)
        return decode_spans(tag_probabilities, tokens.text.sentence_stop, self.threshold)

    def _rank_candidates(self, tokens: TokenSequence, start: SpanIndices, stop: SpanIndices) -> MentionSpans:
        """Scores each distinct phrase once per document. An abbreviated name reuses its antecedent's result."""
        text, priors = tokens.text, Priors(self.catalog)
        antecedents = find_antecedents(text, start, stop, priors)
        keys = np.c_[text.get_document_indices(start).astype(np.uint64), text.hash_spans(start, stop)][antecedents]
        _, first_indices, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        spans = np.c_[start, stop][antecedents[first_indices]]
        mentions = text.get_span_texts(*spans.T)
        candidates = dict(zip(phrases := list(set(mentions)), self._candidate_generator(phrases, priors), strict=True))
        pairs = [
            self._pair_encoder(tokens, tuple(span), int(entity), features)
            for span, mention in zip(spans.tolist(), mentions, strict=True)
            for entity, features in zip(*candidates[mention], strict=True)
        ]

        def create_inputs(indices: Int[np.ndarray, "batch"]) -> tuple[CandidatePairs]:
            batch = stack_examples([pairs[index] for index in indices])
            length = -(-batch.length.max() // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
            return (batch._replace(tokens=batch.tokens[:, :length]),)

        lengths = [int(pair.length) for pair in pairs]
        scores = iter(self.map_examples(self._cross_encoder, lengths, create_inputs, _PAIRS_PER_DEVICE, "Scoring"))
        scored = ([(entity, next(scores)) for entity in candidates[mention].entity] for mention in mentions)
        best = np.array([max(row, key=lambda item: item[1], default=(0, 0)) for row in scored], float).reshape(-1, 2)
        return MentionSpans(start, stop, best[inverse, 0].astype(np.int32), best[inverse, 1], antecedents)

    @functools.cached_property
    def _candidate_generator(self) -> CandidateGenerator:
        return CandidateGenerator(self.catalog, self.config.candidates, self.config.source)

    @functools.cached_property
    def _pair_encoder(self) -> PairEncoder:
        descriptions = EntityDescriptions(self.checkpoint.read_file(DESCRIPTIONS_FILE))
        return PairEncoder(self.config, self.tokenizer, self.catalog, descriptions)

    @functools.cached_property
    def _tagger(self) -> Callable:
        return self.compile_function(lambda model, *inputs: jax.nn.softmax(model.tagger(*inputs)))

    @functools.cached_property
    def _cross_encoder(self) -> Callable:
        return self.compile_function(lambda model, pairs: jax.nn.sigmoid(model.judge(pairs)))


def decode_spans(
    tags: Float[np.ndarray, "words 3"], sentence_stop: Int[np.ndarray, "words"], threshold: float
) -> tuple[SpanIndices, SpanIndices, Float[np.ndarray, "spans"]]:
    """Decodes the BIO probabilities `tags` into non-overlapping spans, each within one sentence.

    A span's score is the minimum probability of its tags, and must exceed `threshold`.
    """
    starts = np.arange(len(tags))
    inside = np.append(tags[:, INSIDE] * (np.roll(sentence_stop, 1) > starts) * (starts > 0), 0)
    # An INSIDE tag that continues no mention counts as BEGIN.
    orphaned = tags[:, INSIDE] - np.minimum(inside[:-1], np.roll(1 - tags[:, OUTSIDE], 1))
    prefix_scores, spans = tags[:, BEGIN] + orphaned, []
    for length in range(1, MAX_MENTION_WORDS + 1):
        starts, prefix_scores = starts[prefix_scores > threshold], prefix_scores[prefix_scores > threshold]
        scored = zip(starts.tolist(), np.minimum(prefix_scores, 1 - inside[starts + length]).tolist(), strict=True)
        spans += [(start, start + length, score) for start, score in scored if score > threshold]
        prefix_scores = np.minimum(prefix_scores, inside[starts + length])
    rows = np.array(select_non_overlapping_spans(sorted(spans, key=lambda span: -span[2]), len(tags))).reshape(-1, 3)
    return rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64), rows[:, 2]
