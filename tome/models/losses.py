"""Losses and metrics that models share. Each is a `WeightedMean`, which the trainer normalizes over the batch."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from tome.layers.dense import contract_arrays
from tome.layers.memory_attention import flatten_pool_rows
from tome.types import AnyArray, Batch, LossOutput, MlmTargets, Retrieval, Targets, WeightedMean

Logits = Float[AnyArray, "*tokens vocab"]
Labels = Integer[AnyArray, "*tokens"]
PoolIds = Integer[AnyArray, "pools rows"]


def compute_mlm_loss(logits: Logits, targets: MlmTargets) -> LossOutput:
    loss, is_correct = _compute_cross_entropy(logits, targets.token), _is_top_prediction(logits, targets.token)
    mean_loss = WeightedMean.from_values(loss, targets.is_valid)
    metrics = {
        "mention_token_accuracy": WeightedMean.from_values(is_correct, targets.is_valid & targets.in_mention),
        "other_token_accuracy": WeightedMean.from_values(is_correct, targets.is_valid & ~targets.in_mention),
    }
    return LossOutput({"mlm": mean_loss}, metrics)


def compute_generation_loss(
    logits: Logits, labels: Labels, is_valid: Bool[AnyArray, "*tokens"], smoothing: float
) -> LossOutput:
    """Returns the cross-entropy of `labels` with label `smoothing`, and the token accuracy, over `is_valid` tokens."""
    loss = _compute_cross_entropy(logits, labels)
    if smoothing:
        loss += smoothing * (_get_label_logits(logits, labels)[..., 0] - logits.mean(-1))
    accuracy = WeightedMean.from_values(_is_top_prediction(logits, labels), is_valid)
    return LossOutput({"generation": WeightedMean.from_values(loss, is_valid)}, {"token_accuracy": accuracy})


def _get_label_logits(logits: Logits, labels: Labels) -> Float[Array, "*tokens 1"]:
    return jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")


def _is_top_prediction(logits: Logits, labels: Labels) -> Bool[Array, "*tokens"]:
    """Returns whether each label has the strictly highest logit. Counting vectorizes on a CPU, unlike `argmax`."""
    return jnp.sum(logits >= _get_label_logits(logits, labels), -1) == 1


@jax.custom_vjp
def _compute_cross_entropy(logits: Logits, labels: Labels) -> Float[Array, "*tokens"]:
    """Softmax cross-entropy whose gradient is one pass over `logits`; autodiff would save exponentials and scatter."""
    return _compute_cross_entropy_forward(logits, labels)[0]


def _compute_cross_entropy_forward(logits: Logits, labels: Labels) -> tuple[Array, tuple[Logits, Labels, Array]]:
    log_normalizer = jax.nn.logsumexp(logits, -1, keepdims=True)
    return (log_normalizer - _get_label_logits(logits, labels))[..., 0], (logits, labels, log_normalizer)


def _compute_cross_entropy_backward(residuals: tuple[Logits, Labels, Array], cotangent: Array) -> tuple[Array, None]:
    logits, labels, log_normalizer = residuals
    return cotangent[..., None] * (jnp.exp(logits - log_normalizer) - jax.nn.one_hot(labels, logits.shape[-1])), None


_compute_cross_entropy.defvjp(_compute_cross_entropy_forward, _compute_cross_entropy_backward)


def compute_mention_accuracy(logits: Float[AnyArray, "batch masked vocab"], batch: Batch) -> WeightedMean:
    """Returns the fraction of masked target mentions whose tokens are all MLM targets and all predicted correctly."""
    masked, (start, end, *_) = batch.mlm_targets, batch.target_mentions
    is_inside = (start[..., None] < masked.position[:, None]) & (masked.position[:, None] < end[..., None])
    correct_count = jnp.sum(is_inside & (masked.is_valid & _is_top_prediction(logits, masked.token))[:, None], -1)
    return WeightedMean.from_values(correct_count == end - start - 1, batch.targets.is_valid & batch.targets.is_masked)


def pool_targets(encodings: Float[Array, "batch targets width"], batch: Batch, pool_size: int) -> list[AnyArray]:
    """Returns the arguments of `compute_coreference_loss`, grouped into pools of `pool_size` passages."""
    is_valid = batch.targets.is_valid
    group = jnp.broadcast_to(batch.group[:, None], is_valid.shape)
    return [flatten_pool_rows(x, pool_size) for x in (encodings, batch.target_mentions.entity, group, is_valid)]


def compute_coreference_loss(
    encodings: Float[AnyArray, "pools rows _"], entity: PoolIds, group: PoolIds, is_valid: Bool[AnyArray, "pools rows"]
) -> WeightedMean:
    """Contrastive loss on mentions of one `entity` in different groups. Each positive competes only with negatives."""
    scores, is_positive, is_negative = _score_pairs(encodings, entity, group, is_valid)
    negative_score = jax.nn.logsumexp(jnp.where(is_negative, scores, -1e30), axis=-1, keepdims=True)
    loss = jnp.sum(jax.nn.softplus(negative_score - scores), -1, where=is_positive)
    loss /= jnp.maximum(is_positive.sum(-1), 1)
    return WeightedMean.from_values(loss, is_positive.any(-1) & is_negative.any(-1))


def compute_coreference_accuracy(*columns: AnyArray) -> WeightedMean:
    """Returns the fraction of mentions whose nearest neighbor in another group has the same entity.

    `columns` are the arguments of `compute_coreference_loss`. Only mentions with a positive and a negative count.
    """
    scores, is_positive, is_negative = _score_pairs(*columns)
    positive, negative = (jnp.max(scores, -1, where=mask, initial=-jnp.inf) for mask in (is_positive, is_negative))
    return WeightedMean.from_values(positive > negative, is_positive.any(-1) & is_negative.any(-1))


def _score_pairs(
    encodings: AnyArray, entity: AnyArray, group: AnyArray, is_valid: AnyArray
) -> tuple[Float[Array, "pools rows rows"], Bool[Array, "pools rows rows"], Bool[Array, "pools rows rows"]]:
    scores = contract_arrays("pid,pjd->pij", encodings, encodings)
    is_pair = is_valid[:, :, None] & is_valid[:, None] & (group[:, :, None] != group[:, None])
    is_same = entity[:, :, None] == entity[:, None]
    return scores, jnp.logical_and(is_pair, is_same), jnp.logical_and(is_pair, ~is_same)


def is_answer(entity: Integer[Array, "batch targets k"], targets: Targets) -> Bool[Array, "batch targets k"]:
    return (entity > 0) & (entity[..., None] == targets.answers[:, :, None]).any(-1)


def compute_answer_probability(retrieval: Retrieval, targets: Targets) -> Float[Array, "batch targets"]:
    return jnp.sum(retrieval.weight, -1, where=is_answer(retrieval.entity, targets))


def compute_entity_prediction_loss(probability: Float[Array, "batch targets"], targets: Targets) -> WeightedMean:
    """Returns the negative log of `probability`. A target with no correct row adds a constant, with zero gradient."""
    return WeightedMean.from_values(-jnp.log(probability + 1e-10), targets.is_valid)


def compute_entity_overlap_loss(retrieval: Retrieval, targets: Targets, min_overlap: int) -> WeightedMean:
    """Returns the negative log of the attention on passages that share `min_overlap` entities with the query's.

    Only targets that retrieved both such a row and another row count.
    """
    assert retrieval.overlap is not None
    is_retrieved = retrieval.row >= 0
    is_relevant = is_retrieved & (retrieval.overlap >= min_overlap)
    loss = -jnp.log(jnp.sum(retrieval.weight, -1, where=is_relevant) + 1e-5)
    is_scored = targets.is_valid & is_relevant.any(-1) & (is_retrieved & ~is_relevant).any(-1)
    return WeightedMean.from_values(loss, is_scored)


def compute_memory_attention_losses(retrievals: Sequence[Retrieval], targets: Targets, min_overlap: int) -> LossOutput:
    """Returns both attention losses, averaged over `retrievals`, and each layer's attention on the correct entity."""
    terms, metrics = [], {}
    for layer_number, retrieval in enumerate(retrievals, start=1):
        retrieval = retrieval.truncate_queries(targets.is_valid.shape[1])
        probability = compute_answer_probability(retrieval, targets)
        terms.append({"same_entity": compute_entity_prediction_loss(probability, targets)})
        if retrieval.overlap is not None:
            terms[-1]["entity_overlap"] = compute_entity_overlap_loss(retrieval, targets, min_overlap)
        name = "same_entity_attention" + ("" if layer_number == 1 else f"_{layer_number}")
        metrics[name] = WeightedMean.from_values(probability, targets.is_valid)
        metrics[f"masked_{name}"] = WeightedMean.from_values(probability, targets.is_valid & targets.is_masked)
    return LossOutput(sum_terms(terms) if terms else {}, metrics)


def sum_terms[Tree](terms: Sequence[Tree]) -> Tree:
    """Sums the pytrees `terms` leaf by leaf. For `WeightedMean` leaves, the result is the mean over all their items."""
    return jax.tree.map(lambda *leaves: sum(leaves), *terms)
