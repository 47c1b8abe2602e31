"""Pretraining datasets: passages with masked mentions and tokens, shuffled individually or by cluster."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from tome.corpus import Corpus, Passages
from tome.errors import TomeError
from tome.tasks.markers import gather_columns, insert_markers, select_by_priority
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.pretraining.masking import MaskingResult, mask_tokens
from tome.tasks.randomness import Positions, StatelessRng, shuffle_positions
from tome.types import Batch, MlmTargets, Targets

_VALIDATION_FRACTION = 0.01
_MAX_VALIDATION_PASSAGES = 16_384


def _select_mlm_targets(passages: Passages, masked: MaskingResult, rng: StatelessRng, slot_count: int) -> MlmTargets:
    """Selects up to `slot_count` masked tokens to predict, mention tokens first.

    The remaining tokens stay masked, because unmasking them would reveal part of an entity's name.
    """
    priority = rng.sample_uniform("blanks", masked.tokens.shape[1]) + ~masked.in_mention
    positions, is_valid = select_by_priority(np.where(masked.is_selected, priority, np.inf), slot_count)
    tokens, in_mention = gather_columns(passages.tokens, positions), gather_columns(masked.in_mention, positions)
    return MlmTargets(positions, tokens, in_mention, is_valid)


def mask_sequence(
    ids: Int[np.ndarray, "tokens"],
    inputs: TaskInputs,
    rng: np.random.Generator,
    mentions: Sequence[tuple[int, int, int]] = (),
    prefix_length: int = 0,
) -> tuple[Int[np.ndarray, "tokens"], MlmTargets]:
    """Masks `ids`, which include the special tokens, like a passage. Returns the masked IDs and the MLM targets.

    `mentions` are `(first token, last token, entity ID)`, relative to `ids[prefix_length:]`. The `prefix_length` tokens
    after the first token are never masked.
    """
    start, end, entity = np.array(mentions or [(-1, -1, 0)], np.int32).T[:, None]
    tokens = ids[None, prefix_length:]
    passages = Passages(tokens, np.array([tokens.shape[1]]), start, end, entity, np.zeros(1, np.int32))
    sequence_rng = StatelessRng(int(rng.integers(1 << 62)), np.zeros(1, np.int64))
    masked = mask_tokens(passages, inputs.masking, inputs.require_tokenizer(), sequence_rng)
    targets = _select_mlm_targets(passages, masked, sequence_rng, inputs.budget.blanks)
    position, *other_fields = (column[0] for column in targets)
    return np.r_[ids[:prefix_length], masked.tokens[0]], MlmTargets(position + prefix_length, *other_fields)


def find_duplicates(corpus: Corpus, held_out: Int[np.ndarray, "passages"]) -> Bool[np.ndarray, "passages"]:
    """Marks the `held_out` passages that have a duplicate or near-duplicate among the other passages of `corpus`."""
    return np.isin(corpus.groups[held_out], np.delete(corpus.groups, held_out))


class MlmDataset:
    """Masked passages in random order. Entire clusters of related articles are held out for validation."""

    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        if inputs.corpus is None:
            raise TomeError("Pretraining requires a prepared corpus; set CORPUS.")
        if (budget := inputs.budget).targets > budget.mentions:
            raise TomeError(f"Budget.targets ({budget.targets}) cannot exceed Budget.mentions ({budget.mentions}).")
        self._inputs, self._corpus = inputs, inputs.corpus
        self._cluster_size = size = inputs.corpus.preparation.cluster_size
        full_cluster_count, remainder = divmod(len(inputs.corpus), size)
        held_out_count = min(int(full_cluster_count * _VALIDATION_FRACTION), -(-_MAX_VALIDATION_PASSAGES // size))
        held_out = ((np.arange(held_out_count) + 0.5) * full_cluster_count / max(held_out_count, 1)).astype(np.int64)
        # The last cluster may be incomplete; it is always the last cluster of the training split.
        clusters = np.arange(full_cluster_count + (remainder > 0))
        self._clusters = held_out if split == "validation" else np.setdiff1d(clusters, held_out)
        self._size = held_out_count * size if split == "validation" else len(inputs.corpus) - held_out_count * size
        self._unscored_groups = None
        if split == "validation":
            passages = inputs.corpus.related[(held_out[:, None] * size + np.arange(size)).ravel()]
            self._unscored_groups = inputs.corpus.groups[passages[find_duplicates(inputs.corpus, passages)]]

    def __len__(self) -> int:
        return self._size

    def _get_passage_indices(self, positions: Positions, seed: int) -> Int[np.ndarray, "examples"]:
        """Maps `positions` to passage indices within the split, whose passages are ordered by cluster."""
        return shuffle_positions(positions, self._size, seed)

    def get_batch(self, positions: Positions, seed: int) -> Batch:
        budget, tokenizer, rng = self._inputs.budget, self._inputs.require_tokenizer(), StatelessRng(seed, positions)
        cluster, offset = np.divmod(self._get_passage_indices(positions, seed), self._cluster_size)
        passages = self._corpus.take(self._corpus.related[self._clusters[cluster] * self._cluster_size + offset])
        masked = mask_tokens(passages, self._inputs.masking, tokenizer, rng)

        priority = rng.sample_uniform("slots", passages.start.shape[1]) + (passages.entity == 0)
        length = budget.get_marked_length(self._corpus.max_passage_length)
        masked_passages = passages._replace(tokens=masked.tokens)
        marked = insert_markers(masked_passages, priority, budget.mentions, length, tokenizer.special)
        entity = np.asarray(marked.mentions.entity[:, : budget.targets])
        is_masked = gather_columns(masked.is_masked, marked.mention_indices[:, : budget.targets]) & (entity > 0)

        mlm_targets = _select_mlm_targets(passages, masked, rng, budget.blanks)
        marked_positions = gather_columns(marked.token_positions, np.asarray(mlm_targets.position))
        mlm_targets = mlm_targets._replace(position=marked_positions)
        targets = Targets(entity[..., None], is_masked, entity > 0)
        batch = Batch(marked.tokens, marked.length, passages.group, marked.mentions, targets, mlm_targets)
        if self._unscored_groups is None:
            return batch
        # Duplicates of training passages stay in the batch as padding, so that clusters keep their size.
        return batch.mask_examples(~np.isin(passages.group, self._unscored_groups))


class RelatedMlmDataset(MlmDataset):
    """Shuffles clusters instead of passages, so a batch shares entities for coreference and in-batch memory."""

    def __len__(self) -> int:
        return len(self._clusters) * self._cluster_size

    def _get_passage_indices(self, positions: Positions, seed: int) -> Int[np.ndarray, "examples"]:
        cluster_positions, offset = np.divmod(positions, self._cluster_size)
        # An incomplete last cluster wraps around to the first, which keeps every cluster aligned with the batches.
        clusters = shuffle_positions(cluster_positions, len(self._clusters), seed)
        return (clusters * self._cluster_size + offset) % self._size
