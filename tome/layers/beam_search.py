"""Beam search constrained by an automaton, as one compiled loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tome.layers.automaton import END_NODE, Automaton
from tome.layers.decoder import Decoder, DecoderState, KeyValueCache
from tome.types import AnyArray

Tokens = Int[Array, "batch beams"]


class Beams(NamedTuple):
    """Hypotheses in descending score order. If there are fewer outputs than beams, the other beams score -inf."""

    edges: Int[AnyArray, "batch beams steps"]  # -1 after the last token
    score: Float[AnyArray, "batch beams"]


class _BeamState(NamedTuple):
    step: Int[Array, ""]
    node: Int[Array, "batch beams"]
    token: Tokens
    score: Float[Array, "batch beams"]
    edges: Int[Array, "batch beams steps"]
    ancestry: Bool[Array, "batch beams steps beams"]  # the cache positions that hold each beam's prefix
    cache: KeyValueCache | None


def run_beam_search(
    decoder: Decoder,
    next_logits: Callable[[Tokens, DecoderState], tuple[Float[Array, "batch beams vocab"], KeyValueCache | None]],
    automaton: Automaton,
    start: Int[AnyArray, "batch"],
    *,
    first_token: int,
    beam_count: int,
    max_length: int,
    length_penalty: float,
) -> Beams:
    """Decodes paths of at most `max_length` tokens from each `start` node of `automaton` to `END_NODE`.

    Log-probabilities are not renormalized over the allowed tokens; their sum is divided by `length ** length_penalty`.
    Beams lie along the decoder's token axis, so they share one encoder output and one cache, which is never reordered.
    """
    batch_size, rows, edge_slots = len(start), jnp.arange(len(start))[:, None], jnp.arange(automaton.max_degree)
    graph = jax.tree.map(jnp.asarray, automaton)

    def extend_beams(state: _BeamState) -> _BeamState:
        ancestry = state.ancestry.at[:, :, state.step].set(jnp.eye(beam_count, dtype=bool))
        mask = ancestry.reshape(batch_size, 1, beam_count, -1)
        logits, cache = next_logits(state.token, DecoderState(state.step[None], mask, state.cache))

        edge = graph.edge_offsets[state.node][..., None] + edge_slots
        is_allowed = edge < graph.edge_offsets[state.node + 1][..., None]
        is_allowed &= graph.distance[edge] < max_length - state.step
        log_prob = jnp.take_along_axis(logits, graph.token[edge], -1) - jax.nn.logsumexp(logits, -1, keepdims=True)
        log_prob = jnp.where(is_allowed, log_prob + graph.bonus[edge], -jnp.inf)
        is_done = (state.node == END_NODE)[..., None]
        log_prob, edge = jnp.where(is_done & (edge_slots == 0), 0, log_prob), jnp.where(is_done, -1, edge)

        score, indices = jax.lax.top_k((state.score[..., None] + log_prob).reshape(batch_size, -1), beam_count)
        parent = indices // automaton.max_degree
        edge = jnp.where(score > -jnp.inf, edge.reshape(batch_size, -1)[rows, indices], -1)
        node = jnp.where(edge < 0, END_NODE, graph.target[edge])
        edges = state.edges[rows, parent].at[..., state.step].set(edge)
        return _BeamState(state.step + 1, node, graph.token[edge], score, edges, ancestry[rows, parent], cache)

    shape = (batch_size, beam_count)
    state = _BeamState(
        step=jnp.int32(0),
        node=jnp.broadcast_to(start[:, None], shape),
        token=jnp.full(shape, first_token, jnp.int32),
        score=jnp.full(shape, -jnp.inf, jnp.float32).at[:, 0].set(0),
        edges=jnp.full((*shape, decoder.validate_length(max_length)), -1, jnp.int32),
        ancestry=jnp.zeros((*shape, max_length, beam_count), bool),
        cache=decoder.create_cache(batch_size, max_length * beam_count),
    )
    state = jax.lax.while_loop(lambda state: jnp.any(state.node != END_NODE), extend_beams, state)
    score = state.score / jnp.maximum((state.edges >= 0).sum(-1), 1) ** length_penalty
    order = jnp.argsort(-score, axis=-1)
    return Beams(state.edges[rows, order], score[rows, order])
