"""KGLM's generative model, and the proposal model that samples annotations for it."""

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome.config import NonNegativeInt, PositiveInt, Probability
from tome.layers.dense import Dense, Embedding
from tome.layers.dropout import apply_dropout
from tome.models.config import StandaloneConfig
from tome.projects.kglm.batch import CONTINUES_ALIAS, IN_ALIAS, Shortlist, Window
from tome.projects.kglm.mention_choices import (
    AGE_BUCKET_COUNT,
    EPSILON,
    NEW,
    MentionLogits,
    MentionState,
    ProposalLogits,
    encode_edge_endpoints,
    gather_option,
    gather_slot,
)
from tome.projects.reasoning.lstm import Lstm
from tome.projects.reasoning.pooling import MASKED_LOGIT
from tome.projects.reasoning.vocabulary import PADDING_ID, UNKNOWN_ID
from tome.types import AnyArray, LossOutput, WeightedMean

EntityVectors = Float[AnyArray, "entities entity"]  # row 0 is padding

_LOGIT_SCALE = 10  # multiplies weights that enter a logit directly, which Adam would otherwise update too slowly


@dataclass(frozen=True)
class KglmConfig(StandaloneConfig):
    graph: Literal["facts", "aliases", "none"] = "facts"  # "aliases" is EntityCopyNet
    layers: PositiveInt = 3  # LSTM layer count
    width: PositiveInt = 1150  # of the LSTM state
    word_width: PositiveInt = 400  # of the word embeddings
    entity_width: PositiveInt = 256  # of the entity embeddings
    small_width: PositiveInt = 256  # width of the alias LSTM and the proposal LSTM
    input_dropout: Probability = 0.65  # of the inputs of the first LSTM layer
    layer_dropout: Probability = 0.3  # between LSTM layers
    output_dropout: Probability = 0.4  # of the outputs of the last LSTM layer
    weight_dropout: Probability = 0.5  # of the recurrent weights
    embedding_dropout: Probability = 0.1  # of whole word embeddings
    least_count: PositiveInt = 3  # minimum frequency of a vocabulary word

    tokens: PositiveInt = 70  # window length
    recent: PositiveInt = 30  # number of tokens for which a mentioned entity can be a parent
    entities: PositiveInt = 32  # shortlist size, and the maximum number of annotated mentions per window
    edges: NonNegativeInt = 96  # maximum number of edges among shortlist entities
    aliases: PositiveInt = 3  # per entity
    alias_words: PositiveInt = 6  # maximum alias length

    # Derived from the data.
    vocabulary: NonNegativeInt = 0
    relation_count: NonNegativeInt = 0
    unknown_words: NonNegativeInt = 0  # number of distinct out-of-vocabulary words in the training text

    model_type: ClassVar = "kglm"
    LOSSES: ClassVar = ("generation", "proposal")

    def build_model(self, rngs: nnx.Rngs) -> "Kglm":
        return Kglm(self, rngs)


class TokenLogits(NamedTuple):
    """A token's logits are the concatenation of `base + offset` and `copy`. Slot 0 means no mention."""

    base: Float[Array, "batch tokens vocabulary"]
    offset: Float[Array, "batch slots vocabulary"]
    copy: Float[Array, "batch tokens slots positions"]

    def compute_log_normalizers(self) -> Float[Array, "batch tokens slots"]:
        """Normalizes over the vocabulary for all slots with one matmul instead of one softmax per slot."""
        base_max, offset_max = (jax.lax.stop_gradient(x.max(-1, keepdims=True)) for x in (self.base, self.offset))
        product = jnp.exp(self.base - base_max) @ jnp.exp(self.offset - offset_max).mT
        return jnp.logaddexp(jnp.log(product + EPSILON) + base_max + offset_max.mT, jax.nn.logsumexp(self.copy, -1))


class TokenLogProbs(NamedTuple):
    """The log probability of generating or copying each observed word, given each slot. Slot 0 means no mention."""

    generated: Float[Array, "batch tokens slots"]
    copied: Float[Array, "batch tokens slots"]
    is_unknown: Bool[Array, "batch tokens 1"]

    def marginalize_source(self, unknown_count: int | Int[AnyArray, ""]) -> Float[Array, "batch tokens slots"]:
        """Sums both sources. The unknown token's probability is divided equally among `unknown_count` words."""
        return jnp.logaddexp(self.generated - self.is_unknown * jnp.log(jnp.maximum(unknown_count, 1)), self.copied)


class KglmOutput(NamedTuple):
    token_logits: TokenLogits
    token_log_probs: TokenLogProbs
    mention_logits: MentionLogits
    proposal_logits: ProposalLogits


class MentionPredictor(nnx.Module):
    """Projects LSTM states to `MentionLogits`. The generative model and the proposal each have an instance."""

    def __init__(self, input_width: int, config: KglmConfig, rngs: nnx.Rngs) -> None:
        self.widths = config.entity_width, config.entity_width, 4, 1, AGE_BUCKET_COUNT
        self.split = Dense(input_width, sum(self.widths), rngs=rngs)
        self.labels = Embedding(2 * config.relation_count, config.entity_width, rngs=rngs)
        self.going_on = nnx.Param(jnp.zeros(()))  # bias of the continuation logit

    def __call__(
        self,
        states: Float[Array, "batch tokens inputs"],
        vectors: Float[Array, "batch slots entity"],
        shortlist: Shortlist,
        can_continue: Bool[Array, "batch tokens slots"],
    ) -> tuple[MentionLogits, Float[Array, "batch tokens entity"]]:
        """Returns the logits with `new` unnormalized, and the entity query with which the caller normalizes it."""
        outputs = jnp.split(self.split(states), list(accumulate(self.widths[:-1])), -1)
        parent, relation, mention_type, continuation, age = outputs
        weights = jax.nn.softmax(self.labels.attend(relation))
        normalizers = weights @ shortlist.label_counts.mT @ encode_edge_endpoints(shortlist, 0).mT
        edge = jnp.take_along_axis(weights, shortlist.edges[:, None, 1], -1) / jnp.maximum(normalizers, 1e-15)
        edge = jnp.where(shortlist.edges[:, None, 0] > 0, edge, 0)
        new = jnp.where(shortlist.entity[:, None] > 0, (parent + relation) @ vectors.mT, MASKED_LOGIT)
        continuation = (continuation + _LOGIT_SCALE * self.going_on[...]) * (2 * can_continue - 1)
        return MentionLogits(mention_type, continuation, new, parent @ vectors.mT, age, edge), parent + relation


class Kglm(nnx.Module):
    def __init__(self, config: KglmConfig, rngs: nnx.Rngs) -> None:
        self.config, word_width, small = config, config.word_width, config.small_width
        self.words = Embedding(config.vocabulary, word_width, rngs=rngs)
        input_widths = [word_width, *[config.width] * (config.layers - 1)]
        self.layers = nnx.List([Lstm(width, config.width, rngs, config.weight_dropout) for width in input_widths])
        self.to_word, self.bias = Dense(config.width, word_width, rngs=rngs), nnx.Param(jnp.zeros(config.vocabulary))
        if config.graph == "none":
            return
        self.chooser = MentionPredictor(config.width, config, rngs)
        self.entity_to_word = Dense(config.entity_width, word_width, rngs=rngs)
        self.alias_reader, self.alias_key = Lstm(word_width, small, rngs), Dense(small, small, rngs=rngs)
        self.to_copy, self.copy_bias = Dense(config.width, small + 3, rngs=rngs), nnx.Param(jnp.zeros(3))

        self.proposal_words = Embedding(config.vocabulary, small, rngs=rngs)
        self.proposal_matches = Embedding(2 * CONTINUES_ALIAS, small, rngs=rngs)
        self.proposal_reader, self.proposal = Lstm(small, small, rngs), MentionPredictor(small, config, rngs)
        self.proposal_tilt = nnx.Param(jnp.zeros((2 * CONTINUES_ALIAS, 3)))

    def _to_vocabulary_ids(self, extended_ids: Int[AnyArray, "*shape"]) -> Int[Array, "*shape"]:
        return jnp.where(extended_ids < self.config.vocabulary, extended_ids, UNKNOWN_ID)

    def compute_base_logits(
        self, window: Window, rngs: nnx.Rngs | None = None
    ) -> tuple[Float[Array, "batch tokens vocabulary"], Float[Array, "batch tokens width"]]:
        """Returns the logits of tokens outside mentions, and the LSTM states, which encode only preceding tokens."""
        config, inputs = self.config, self._to_vocabulary_ids(_shift_right(window.spellings))

        def apply_locked_dropout(x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
            return x * apply_dropout(jnp.ones_like(x[:, :1]), rate, rngs)  # one mask for all tokens of a window

        x = self.words(inputs) * apply_dropout(jnp.ones((config.vocabulary, 1)), config.embedding_dropout, rngs)[inputs]
        for index, layer in enumerate(self.layers):
            x = layer(apply_locked_dropout(x, config.layer_dropout if index else config.input_dropout), rngs)
        states = apply_locked_dropout(x, config.output_dropout)
        return self.words.attend(self.to_word(states)) + self.bias[...], states

    def compute_base_log_probs(self, window: Window, rngs: nnx.Rngs | None = None) -> TokenLogProbs:
        """Returns the token log probabilities of a model with `config.graph == "none"`."""
        logits, word = self.compute_base_logits(window, rngs)[0], self._to_vocabulary_ids(window.spellings)[..., None]
        generated = jnp.take_along_axis(logits, word, -1) - jax.nn.logsumexp(logits, -1, keepdims=True)
        return TokenLogProbs(generated, jnp.full_like(generated, MASKED_LOGIT), word == UNKNOWN_ID)

    def score_window(
        self, window: Window, table: EntityVectors, rngs: nnx.Rngs | None = None, *, normalize_all: bool = True
    ) -> KglmOutput:
        """Runs both models. Unless `normalize_all`, new-entity probabilities are valid only at `window.is_start`."""
        shortlist, (base, states) = window.shortlist, self.compute_base_logits(window, rngs)
        vectors, aliases = jnp.asarray(table)[shortlist.entity], shortlist.aliases
        shape = (len(aliases), 1, aliases.shape[1], -1)  # batch, tokens, slots, alias positions
        token, previous = window.spellings[..., None, None], _shift_right(window.spellings)[..., None, None]
        is_valid, alias_previous = aliases.reshape(shape) != PADDING_ID, _shift_right(aliases).reshape(shape)
        is_equal = is_valid & (aliases.reshape(shape) == token)
        is_next = is_valid & (alias_previous == previous) & (previous != PADDING_ID)

        keys = jnp.tanh(self.alias_key(self.alias_reader(self.words(self._to_vocabulary_ids(aliases)))))
        query, gates = jnp.split(self.to_copy(states), [self.config.small_width], -1)
        bias, first_bias, next_bias = jnp.unstack((gates + _LOGIT_SCALE * self.copy_bias[...])[..., None, None], axis=2)
        copy = jnp.einsum("btd,bsawd->btsaw", query, keys).reshape(is_equal.shape)
        copy = copy + bias + first_bias * (alias_previous == PADDING_ID) + next_bias * is_next
        copy, offset = jnp.where(is_valid, copy, MASKED_LOGIT), self.words.attend(self.entity_to_word(vectors))
        logits = TokenLogits(base, _prepend_null_slot(offset, 1, 0.0), _prepend_null_slot(copy, 2, MASKED_LOGIT))

        word, normalizers = self._to_vocabulary_ids(window.spellings)[..., None], logits.compute_log_normalizers()
        generated = jnp.take_along_axis(base, word, -1) + jnp.take_along_axis(logits.offset, word.mT, -1).mT
        copied = _prepend_null_slot(jax.nn.logsumexp(jnp.where(is_equal, copy, MASKED_LOGIT), -1), 2, MASKED_LOGIT)
        log_probs = TokenLogProbs(generated - normalizers, copied - normalizers, word == UNKNOWN_ID)

        mention, query = self.chooser(states, vectors, shortlist, can_continue := is_next.any(-1))
        positions = None if normalize_all else jnp.argsort(~window.is_start, 1)[:, : self.config.entities]
        mention = mention._replace(new=mention.new - _compute_entity_normalizers(query, table, positions)[..., None])
        matches = shortlist.matches + IN_ALIAS * is_equal.any(-1) + CONTINUES_ALIAS * (is_equal & is_next).any(-1)

        # Unlike the generative model, the proposal conditions on the token that it annotates.
        inputs = apply_dropout(self.proposal_words(word[..., 0]), self.config.input_dropout, rngs)
        states = self.proposal_reader(inputs + self.proposal_matches(jnp.bitwise_or.reduce(matches, axis=-1)))
        proposal, _ = self.proposal(states, vectors, shortlist, can_continue)
        match_bias = _LOGIT_SCALE * self.proposal_tilt[...][matches].mT
        proposal = proposal._replace(new=jax.nn.log_softmax(proposal.new))
        return KglmOutput(logits, log_probs, mention, ProposalLogits(proposal, match_bias))

    def compute_losses(self, window: Window, table: EntityVectors, rngs: nnx.Rngs | None) -> LossOutput:
        """Computes both models' negative log likelihood. A mention is RELATED if an edge leads to it, else NEW."""
        config, slot, mean = self.config, window.slot, WeightedMean.from_values
        mask = (jnp.arange(window.spellings.shape[1]) < window.length[:, None]) & window.is_scored[:, None]
        if config.graph == "none":
            loss = -self.compute_base_log_probs(window, rngs).marginalize_source(config.unknown_words)[..., 0]
            return LossOutput({"generation": mean(loss, mask)}, {})
        _, tokens, mention_logits, proposal_logits = self.score_window(window, table, rngs, normalize_all=False)
        context = MentionState.from_annotation(slot, config.entities), window.shortlist, config.recent
        log_p, log_q = (logits.compute_choice_log_probs(*context) for logits in (mention_logits, proposal_logits))
        is_related = gather_slot(log_p[..., NEW + config.entities :], slot) > MASKED_LOGIT / 2
        choice = jnp.where(window.is_start, NEW + slot - 1 + config.entities * is_related, slot > 0)
        joint = gather_option(log_p, choice) + gather_option(tokens.marginalize_source(config.unknown_words), slot)
        losses = {"generation": mean(-joint, mask), "proposal": mean(-gather_option(log_q, choice), mask)}
        return LossOutput(losses, {"related_mentions": mean(is_related, window.is_start & mask)})


def _shift_right(word_ids: Int[AnyArray, "*lists words"]) -> Int[Array, "*lists words"]:
    return jnp.roll(word_ids, 1, -1).at[..., 0].set(PADDING_ID)


def _prepend_null_slot(values: Float[Array, "..."], axis: int, fill_value: float) -> Float[Array, "..."]:
    return jnp.pad(values, [(int(index == axis), 0) for index in range(values.ndim)], constant_values=fill_value)


def _compute_entity_normalizers(
    query: Float[Array, "batch tokens entity"], table: EntityVectors, positions: Int[Array, "batch n"] | None
) -> Float[Array, "batch tokens"]:
    """Returns the logsumexp over all entities. This is the step's largest matmul, so `positions` can restrict it."""
    if positions is None:
        return jax.nn.logsumexp(query @ table[1:].T, -1)
    indices = jnp.arange(len(positions))[:, None], positions
    return jnp.zeros(query.shape[:2]).at[indices].set(_compute_entity_normalizers(query[indices], table, None))
