"""Training examples for CHOLAN: BIO tags, and (mention, candidate) pairs."""

from collections.abc import Iterator
from itertools import islice

import jax
import numpy as np
from jaxtyping import Float

from tome.catalog.catalog import Catalog
from tome.linking.candidates import CANDIDATE_FEATURE_COUNT, CandidateGenerator
from tome.linking.priors import Priors
from tome.linking.tokens import TokenSequence
from tome.projects.cholan.descriptions import EntityDescriptions
from tome.projects.cholan.features import compute_token_features
from tome.projects.cholan.model import BEGIN, INSIDE, OUTSIDE, CandidatePairs, CholanBatch, CholanConfig
from tome.ragged import concatenate_ranges
from tome.tasks.batching import PerExampleDataset, pad_to_length, stack_examples
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.pretraining.hyperlinks import HyperlinkSource, LinkedText
from tome.text.tokenizer import Tokenizer


class PairEncoder:
    """Builds the cross-encoder's input for the mention at word `span` and the candidate `entity`."""

    def __init__(
        self, config: CholanConfig, tokenizer: Tokenizer, catalog: Catalog, descriptions: EntityDescriptions
    ) -> None:
        self._config, self._tokenizer, self._catalog, self._descriptions = config, tokenizer, catalog, descriptions
        self._delimiter = tokenizer.encode("|")[0]

    def __call__(
        self,
        tokens: TokenSequence,
        span: tuple[int, int],
        entity: int,
        features: Float[np.ndarray, "features"],
        omit_description: bool = False,
    ) -> CandidatePairs:
        length, special, name = self._config.pair_tokens, self._tokenizer.special, self._catalog.get_name(entity)
        start, stop = int(tokens.word_start[span[0]]), int(tokens.word_stop[span[1] - 1])
        mention, candidate = [special.cls, *tokens.ids[start:stop][: length // 6]], self._tokenizer.encode(name)[0]
        if self._config.sentence:
            sentence = tokens.get_sentence_range(*span)
            start, stop = tokens.get_context_range(start, stop, length // 2 - len(self._delimiter), sentence)
            mention += [*self._delimiter, *tokens.ids[start:stop]]
        if self._config.description and not omit_description:
            description = self._tokenizer.encode(self._descriptions[name])[0]
            candidate = candidate + (self._delimiter + description if description else [])
        ids = np.array([*[*mention, special.sep, *candidate][: length - 1], special.sep], np.int32)
        return CandidatePairs(pad_to_length(ids, length), np.array(len(ids)), np.array(len(mention) + 1), features)


class CholanDataset(HyperlinkSource, PerExampleDataset):
    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        super().__init__(inputs, split)
        self._config, catalog = inputs.require_config(CholanConfig), self.corpus.catalogue
        self._generate_candidates = CandidateGenerator(catalog, self._config.candidates, self._config.source)
        descriptions = EntityDescriptions.from_corpus(self.corpus)
        self._encode_pair = PairEncoder(self._config, self.tokenizer, catalog, descriptions)

    def get_example(self, index: int, rng: np.random.Generator) -> CholanBatch:
        config, linked, priors = self._config, self.get_linked_text(index), self.get_priors(index)
        tokens, text = linked.tokens, linked.tokens.text
        tags = np.full(len(text), OUTSIDE, np.int32)
        tags[concatenate_ranges(linked.start, linked.stop - linked.start)], tags[linked.start] = INSIDE, BEGIN
        is_unlinked_name = text.is_capitalized & ~text.is_sentence_start & (tags == OUTSIDE)
        weights = tokens.scatter_to_tokens(np.where(is_unlinked_name, config.unlinked_names, 1.0))
        features = compute_token_features(tokens, priors if config.counts else None)
        columns = (column[: config.tokens - 2] for column in (features, tokens.scatter_to_tokens(tags), weights))
        features, tags, weights = (np.roll(pad_to_length(column, config.tokens), 1, 0) for column in columns)

        zeros = np.zeros(CANDIDATE_FEATURE_COUNT, np.float32)
        padding = CandidatePairs(pad_to_length([], config.pair_tokens), np.array(1), np.array(0), zeros)
        samples = list(islice(self._sample_pairs(linked, priors, rng), config.pairs))
        samples += [(padding, False, 0.0)] * (config.pairs + 1 - len(samples))  # the extra row allows `pairs == 0`
        pairs, is_match, pair_weight = jax.tree.map(lambda column: column[:-1], stack_examples(samples))
        ids = tokens.add_special_tokens(0, config.tokens - 2)
        inputs = pad_to_length(ids, config.tokens), np.array(len(ids))
        return CholanBatch(*inputs, features, tags, weights, pairs, is_match, pair_weight, np.array(True))

    def _sample_pairs(
        self, linked: LinkedText, priors: Priors, rng: np.random.Generator
    ) -> Iterator[tuple[CandidatePairs, bool, float]]:
        """Yields `(pair, is_match, weight)`. A mention without its gold candidate trains the model to abstain."""
        mentions = linked.tokens.text.get_span_texts(linked.start, linked.stop)
        for index in rng.permutation(np.flatnonzero(linked.entity)).tolist():
            ((entities, features),) = self._generate_candidates([mentions[index]], priors)
            span, is_match = (int(linked.start[index]), int(linked.stop[index])), entities == linked.entity[index]
            negatives = rng.permutation(np.flatnonzero(~is_match))
            sampled = negatives[: self._config.negatives]
            for rank in rng.permutation(np.r_[np.flatnonzero(is_match), sampled]).tolist():
                entity = int(entities[rank])
                pair = self._encode_pair(linked.tokens, span, entity, features[rank], entity == linked.subject)
                yield pair, bool(is_match[rank]), 1.0 if is_match[rank] else len(negatives) / len(sampled)
