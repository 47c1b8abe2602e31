"""The distribution over a token's annotation: no mention, a continued mention, a new entity or a related entity.

Axis `n` indexes tokens in training, and samples for a single token in inference.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tome.projects.kglm.batch import Shortlist
from tome.projects.reasoning.pooling import MASKED_LOGIT, compute_attention_weights
from tome.types import AnyArray

# Mention types; type 0 is no mention. The choices are types 0 and 1, then NEW per slot, then RELATED per slot.
CONTINUED, NEW, RELATED = 1, 2, 3
EPSILON = 1e-30
AGE_BUCKET_COUNT = 8

Choices = Float[Array, "batch n choices"]


class MentionState(NamedTuple):
    """The sufficient statistics of previous choices."""

    age: Int[Array, "batch n slots"]  # tokens since each entity's last mention; 0 if it has none
    slot: Int[Array, "batch n"]  # slot of the previous token's entity

    def advance_token(self, slot: Int[AnyArray, "*batch"]) -> "MentionState":
        is_mentioned = slot[..., None] == jnp.arange(1, self.age.shape[-1] + 1)
        return MentionState(jnp.where(is_mentioned, 1, self.age + (self.age > 0)), jnp.asarray(slot))

    @classmethod
    def from_annotation(cls, slot: Int[AnyArray, "batch tokens"], slot_count: int) -> "MentionState":
        """Returns the state before each token, given the annotated `slot` of every token."""
        initial = cls(jnp.zeros((len(slot), slot_count), int), jnp.zeros(len(slot), int))
        _, states = jax.lax.scan(lambda state, token_slot: (state.advance_token(token_slot), state), initial, slot.T)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), states)

    def get_choice_slot(self, choice: Int[Array, "..."]) -> Int[Array, "batch n"]:
        return jnp.where(choice < NEW, self.slot * choice, (choice - NEW) % self.age.shape[-1] + 1)


class MentionLogits(NamedTuple):
    """The terms that depend only on the words, and are therefore shared by all sampled annotations."""

    mention_type: Float[Array, "batch n 4"]
    continuation: Float[Array, "batch n slots"]  # added to the CONTINUED logit for the current entity
    new: Float[Array, "batch n slots"]  # log probabilities
    parent: Float[Array, "batch n slots"]
    age: Float[Array, "batch n ages"]  # added to the parent logit
    edge: Float[Array, "batch n edges"]  # p(edge | parent)

    def compute_edge_probabilities(
        self, state: MentionState, shortlist: Shortlist, max_age: int
    ) -> Float[Array, "batch n edges"]:
        """Returns p(edge | RELATED). Entities mentioned in the last `max_age` tokens can be parents."""
        age_bucket = jnp.minimum(32 - jax.lax.clz(state.age), AGE_BUCKET_COUNT - 1)
        logits = self.parent + jnp.take_along_axis(self.age, age_bucket, -1)
        parent = compute_attention_weights(logits, (state.age > 0) & (state.age <= max_age))
        return parent @ encode_edge_endpoints(shortlist, 0).mT * self.edge

    def compute_choice_log_probs(self, state: MentionState, shortlist: Shortlist, max_age: int) -> Choices:
        """Returns the log probability of each choice. The remaining mass belongs to entities outside `shortlist`."""
        has_parent, in_mention = ((state.age > 0) & (state.age <= max_age)).any(-1), state.slot > 0
        is_allowed = jnp.stack(jnp.broadcast_arrays(True, in_mention, True, has_parent), -1)
        continuation = gather_slot(self.continuation, state.slot)[..., None] * (jnp.arange(4) == CONTINUED)
        types = jax.nn.log_softmax(jnp.where(is_allowed, self.mention_type + continuation, MASKED_LOGIT))
        children = self.compute_edge_probabilities(state, shortlist, max_age) @ encode_edge_endpoints(shortlist, 2)
        related = jnp.where(children > 0, jnp.log(children + EPSILON), MASKED_LOGIT)
        parts = [types[..., :NEW], types[..., NEW, None] + self.new, types[..., RELATED, None] + related]
        return jnp.concatenate(parts, -1)


class ProposalLogits(NamedTuple):
    """The proposal distribution: mention logits plus a bias from the alias matches."""

    mention_logits: MentionLogits
    match_bias: Float[Array, "batch n 3 slots"]  # for CONTINUED, NEW and RELATED

    def compute_choice_log_probs(self, state: MentionState, shortlist: Shortlist, max_age: int) -> Choices:
        logits, bias = self.mention_logits.compute_choice_log_probs(state, shortlist, max_age), self.match_bias
        logits = logits.at[..., CONTINUED].add(gather_slot(bias[:, :, 0], state.slot))
        return jax.nn.log_softmax(logits.at[..., NEW:].add(bias[:, :, 1:].reshape(*bias.shape[:2], -1)))


def gather_option(values: Float[Array, "batch #n options"], index: Int[AnyArray, "batch n"]) -> Float[Array, "batch n"]:
    return jnp.take_along_axis(values, index[..., None], -1)[..., 0]


def gather_slot(values: Float[Array, "batch #n slots"], slot: Int[AnyArray, "batch n"]) -> Float[Array, "batch n"]:
    """Returns `values` at the 1-based `slot`, or 0 where `slot` is 0."""
    return gather_option(values, jnp.maximum(slot - 1, 0)) * (slot > 0)


def encode_edge_endpoints(shortlist: Shortlist, endpoint: Literal[0, 2]) -> Float[Array, "batch edges slots"]:
    """One-hot encodes the parent slot (`endpoint` 0) or child slot (`endpoint` 2) of each edge."""
    return jax.nn.one_hot(shortlist.edges[:, endpoint] - 1, shortlist.entity.shape[-1])
