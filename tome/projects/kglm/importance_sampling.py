"""Marginalization over the latent annotation of a text by importance sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tome.projects.kglm.batch import Window
from tome.projects.kglm.mention_choices import MentionState, gather_option
from tome.projects.kglm.model import EntityVectors, Kglm, KglmOutput
from tome.types import AnyArray


class Samples(NamedTuple):
    state: MentionState  # after the last word
    log_weight: Float[Array, "batch samples 2"]  # log p / q, without and with the unknown-word penalty


class NextWordDistribution(NamedTuple):
    """The probabilities of the word that follows a window."""

    generated: Float[Array, "batch vocabulary"]
    copied: Float[Array, "batch slots positions"]
    edge: Float[Array, "batch edges"]


def sample_annotations(
    output: KglmOutput, window: Window, max_age: int, unknown_count: int | Int[AnyArray, ""], sample_count: int
) -> Samples:
    """Samples from the proposal. All windows share the random numbers, so a result does not depend on its batch."""
    (batch_size, token_count), slot_count = window.spellings.shape, window.shortlist.entity.shape[1]

    def sample_token(samples: Samples, inputs: tuple) -> tuple[Samples, None]:
        position, uniform, (mention_logits, proposal_logits, word_log_probs) = inputs
        context = samples.state, window.shortlist, max_age
        log_q = proposal_logits.compute_choice_log_probs(*context)
        cumulative = jnp.cumsum(jnp.exp(log_q), -1)
        choice = jnp.argmax((cumulative >= (1 - uniform[:, None]) * cumulative[..., -1:]) & (jnp.exp(log_q) > 0), -1)
        slot, log_p = samples.state.get_choice_slot(choice), mention_logits.compute_choice_log_probs(*context)
        log_ratio = gather_option(log_p, choice) - gather_option(log_q, choice)
        increments = jnp.stack([log_ratio + gather_option(log_probs, slot) for log_probs in word_log_probs], -1)
        updated = Samples(samples.state.advance_token(slot), samples.log_weight + increments)
        is_valid = position < window.length
        return jax.tree.map(lambda new, old: jnp.where(is_valid, new.T, old.T).T, updated, samples), None

    shape, log_probs = (batch_size, sample_count), [*map(output.token_log_probs.marginalize_source, (1, unknown_count))]
    initial = Samples(MentionState(jnp.zeros((*shape, slot_count), int), jnp.zeros(shape, int)), jnp.zeros((*shape, 2)))
    inputs = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], (*output[2:], log_probs))
    uniform = jax.random.uniform(jax.random.key(0), (token_count, sample_count))
    return jax.lax.scan(sample_token, initial, (jnp.arange(token_count), uniform, inputs))[0]


def estimate_log_likelihood(
    model: Kglm, window: Window, table: EntityVectors, unknown_count: Int[AnyArray, ""], *, sample_count: int
) -> Float[Array, "batch 2"]:
    """Returns each window's log likelihood without and with the unknown-word penalty. The estimate is biased low."""
    if model.config.graph == "none":
        log_probs = [*map(model.compute_base_log_probs(window).marginalize_source, (1, unknown_count))]
        mask = jnp.arange(window.spellings.shape[1]) < window.length[:, None]
        return jnp.concatenate(log_probs, -1).sum(1, where=mask[..., None])
    output = model.score_window(window, table)
    samples = sample_annotations(output, window, model.config.recent, unknown_count, sample_count)
    return jax.nn.logsumexp(samples.log_weight, 1) - jnp.log(sample_count)


def predict_next_word(model: Kglm, window: Window, table: EntityVectors, *, sample_count: int) -> NextWordDistribution:
    """Returns the distribution at position `window.length`, which must be less than `config.tokens`."""
    config, position = model.config, (jnp.arange(len(window.length)), window.length)
    if config.graph == "none":
        logits, empty = model.compute_base_logits(window)[0][position], jnp.zeros((len(window.length), 0, 0))
        return NextWordDistribution(jax.nn.softmax(logits), empty, empty.sum(-1))
    output = model.score_window(window, table)
    state, log_weight = sample_annotations(output, window, config.recent, config.unknown_words, sample_count)
    weight, context = jax.nn.softmax(log_weight[..., 1])[..., None], (state, window.shortlist, config.recent)
    mention_logits = jax.tree.map(lambda x: x[*position, None], output.mention_logits)
    choices = weight * jnp.exp(mention_logits.compute_choice_log_probs(*context))
    slots = jax.vmap(state.get_choice_slot, out_axes=2)(jnp.arange(choices.shape[-1]))
    slot_probabilities = (choices[..., None] * jax.nn.one_hot(slots, config.entities + 1)).sum((1, 2))[..., None]

    base, offset, copy = output.token_logits
    logits = jnp.concatenate([base[*position, None] + offset, copy[position]], -1)
    generated, copied = jnp.split(slot_probabilities * jax.nn.softmax(logits), [config.vocabulary], -1)
    edge = (weight * mention_logits.compute_edge_probabilities(*context)).sum(1)
    return NextWordDistribution(generated.sum(1), copied[:, 1:], edge)
