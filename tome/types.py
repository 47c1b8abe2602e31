"""Array containers and protocols shared by datasets, models and the trainer.

All slot counts are per passage, so no shape depends on the device count.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Num

AnyArray = Array | np.ndarray  # datasets produce NumPy arrays; the train step sees the same pytrees on devices
Weights = dict[str, Array]  # model parameters by path, such as "reader/backbone/layers/0/mlp_in/kernel"
HostWeights = dict[str, np.ndarray]

NO_GROUP = -1  # group ID that excludes no memory row from retrieval
NEIGHBOR_FEATURE_VOCAB_SIZE = 72


class Mentions(NamedTuple):
    """The marked mentions of each passage. Target mentions occupy the first slots."""

    start: Int[AnyArray, "batch mentions"]  # position of the opening marker
    end: Int[AnyArray, "batch mentions"]  # position of the closing marker
    entity: Int[AnyArray, "batch mentions"]  # 0 if unlinked; used by losses and neighbor lookup, never a model input
    is_valid: Bool[AnyArray, "batch mentions"]

    def truncate_mentions(self, count: int) -> "Mentions":
        return Mentions(*(column[:, :count] for column in self))


class Targets(NamedTuple):
    """Labels of the mentions that the entity losses score."""

    answers: Int[AnyArray, "batch targets answers"]  # correct entity or class IDs; 0 is padding
    is_masked: Bool[AnyArray, "batch targets"]
    is_valid: Bool[AnyArray, "batch targets"]


class MlmTargets(NamedTuple):
    """Positions and labels of the masked tokens that the MLM head must predict."""

    position: Int[AnyArray, "batch masked"]
    token: Int[AnyArray, "batch masked"]
    in_mention: Bool[AnyArray, "batch masked"]
    is_valid: Bool[AnyArray, "batch masked"]


class NeighborRows(NamedTuple):
    """Memory rows whose mentions are adjacent to a mention of an entity that the input text names."""

    row: Int[AnyArray, "batch neighbors"]  # -1 is padding
    feature_ids: Int[AnyArray, "batch neighbors features"]  # relative position; below `NEIGHBOR_FEATURE_VOCAB_SIZE`
    between_tokens: Int[AnyArray, "batch neighbors words"]  # between the two mentions, if they fit; -1 is padding


@jax.tree_util.register_static
@dataclass(frozen=True)
class PackedShape:
    """The shape of a batch's tokens without the padding between passages. It is static under `jax.jit`."""

    device_count: int
    slot_count: int  # per device; at least the total length of that device's passages


class Batch(NamedTuple):
    """The input batch of the TOME family of models."""

    tokens: Int[AnyArray, "batch tokens"]  # after masking and marker insertion
    length: Int[AnyArray, "batch"]
    group: Int[AnyArray, "batch"]  # a passage never retrieves rows of its group: itself and its near-duplicates
    mentions: Mentions
    targets: Targets
    mlm_targets: MlmTargets
    neighbor_rows: NeighborRows | None = None
    packed_shape: PackedShape | None = None  # set by the trainer; it changes the speed, not the result

    @property
    def target_mentions(self) -> Mentions:
        return self.mentions.truncate_mentions(self.targets.is_valid.shape[1])

    def mask_examples(self, is_scored: Bool[AnyArray, "batch"]) -> "Batch":
        """Invalidates all targets of the examples where `is_scored` is False, so no loss or metric counts them."""
        return self._replace(
            targets=self.targets._replace(is_valid=self.targets.is_valid & is_scored[:, None]),
            mlm_targets=self.mlm_targets._replace(is_valid=self.mlm_targets.is_valid & is_scored[:, None]),
        )


@runtime_checkable
class AnyBatch(Protocol):
    """The batch of any model: a NamedTuple of arrays whose leading axis indexes examples.

    Every batch type except `Batch` also needs a boolean `is_scored` field, which is False for padding examples.
    """

    @property
    def length(self) -> Int[AnyArray, "..."]:
        """Token count of each example, from which the trainer reports throughput."""

    def _replace(self, *_: Any, **fields: Any) -> Self: ...


def mask_examples(batch: AnyBatch, is_scored: Bool[AnyArray, "batch"]) -> AnyBatch:
    """Excludes the examples where `is_scored` is False from all losses and metrics."""
    if isinstance(batch, Batch):
        return batch.mask_examples(is_scored)
    return batch._replace(is_scored=batch.is_scored & is_scored)  # type: ignore[attr-defined]


def round_up_to_power_of_two(count: int, minimum: int = 1) -> int:
    """Buckets an array size, so that few distinct shapes are compiled. Returns at least `minimum`."""
    return max(minimum, 1 << (count - 1).bit_length())


class Affine(NamedTuple):
    """Dequantization parameters: an integer code decodes to `offset + scale * code`."""

    offset: Float[Array, "width"]
    scale: Float[Array, "width"]


@runtime_checkable
class HostValues(Protocol):
    """Memory values that are stored on the host instead of the devices."""

    empty: Num[np.ndarray, "0 value"]

    def gather_rows(self, indices: Int[np.ndarray, "*slots"], /) -> Num[np.ndarray, "*slots value"]: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """A frozen memory on devices. Every column is sharded by row over all axes of `mesh`."""

    keys: Num[Array, "rows key"]
    values: Num[Array, "rows value"] | None  # uint8 packs two 4-bit codes per byte
    entity: Int[Array, "rows"]  # 0 marks padding, which is never retrieved
    group: Int[Array, "rows"]
    context: Int[Array, "rows context"] | None = None  # entities of the row's passage, for the entity overlap loss
    key_map: Affine | None = None
    value_map: Affine | None = None
    host_values: HostValues | None = field(default=None, metadata={"static": True})  # replaces `values`
    mesh: Mesh | None = field(default=None, metadata={"static": True})


class Retrieval(NamedTuple):
    """The memory rows that each query attends to."""

    row: Int[Array, "batch queries k"]  # -1 in slots that no row fills
    weight: Float[Array, "batch queries k"]  # 0 where `row` is -1
    entity: Int[Array, "batch queries k"]
    overlap: Int[Array, "batch queries k"] | None  # count of entities shared by the row's and the query's passage

    def truncate_queries(self, count: int) -> "Retrieval":
        return jax.tree.map(lambda column: column[:, :count], self)


class WeightedMean(NamedTuple):
    """A mean stored as sum and count, because devices, microbatches and steps differ in their valid item counts."""

    total: Float[AnyArray, ""] | float
    count: Float[AnyArray, ""] | float  # type: ignore[assignment]  # shadows tuple.count

    @classmethod
    def from_values(
        cls, values: Num[AnyArray, "*items"] | Bool[AnyArray, "*items"], where: Bool[AnyArray, "*items"]
    ) -> "WeightedMean":
        return cls(jnp.sum(values, where=where, dtype=jnp.float32), jnp.sum(where, dtype=jnp.float32))


Metrics = dict[str, WeightedMean]


class LossOutput(NamedTuple):
    """A model's losses and metrics on one batch. The compiler eliminates losses that the stage gives no weight.

    `loss_metrics` maps a loss name to metrics that are reported only if that loss has a weight. Use it for a metric
    that reuses an expensive intermediate of the loss, which would otherwise be computed for the metric alone.
    """

    losses: Metrics
    metrics: Metrics
    loss_metrics: dict[str, Metrics] = {}  # noqa: RUF012  (never mutated)

    def __or__(self, other: "LossOutput") -> "LossOutput":
        losses, metrics, loss_metrics = other
        return LossOutput(self.losses | losses, self.metrics | metrics, self.loss_metrics | loss_metrics)


@runtime_checkable
class TrainableModel[ModelBatch: AnyBatch = Any, ModelTable = Any](Protocol):
    """The interface through which the trainer calls a model, which must be an `nnx.Module`."""

    def compute_losses(self, batch: ModelBatch, table: ModelTable, rngs: nnx.Rngs | None, /) -> LossOutput:
        """Returns losses and metrics. `table` comes from `TrainingJob.load_table`; `rngs` is None in evaluation."""
