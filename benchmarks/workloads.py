"""Tables, batches and train steps for benchmarks, built with the same loaders and step as training jobs."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.measurements import Measurement, Measurements
from benchmarks.timing import measure_median_ms
from tome.api.models import load
from tome.corpus import Corpus
from tome.inference.question_answering import QuestionAnswerer
from tome.layers.transformer import BackboneConfig
from tome.memory import Memory
from tome.memory.codec import Codec, StoredVectors
from tome.memory.shard import RowIds
from tome.memory.table import load_table
from tome.models.config import build_abstract_model, resolve_precision
from tome.models.family import AnyReaderConfig
from tome.models.initialization import initialize_weights
from tome.models.optimizer import Optimizer
from tome.models.reader import ReaderConfig
from tome.models.tome import TomeConfig
from tome.tasks.markers import Budget
from tome.tasks.pipeline import MapDataset, TaskInputs
from tome.tasks.registry import create_dataset
from tome.training.mesh import get_batch_sharding, get_replicated_sharding
from tome.training.step import Objective, TrainState, run_train_step
from tome.types import Batch, Mentions, MlmTargets, Table, Targets

TOKEN_COUNT, MENTION_COUNT, TARGET_COUNT, MASKED_TOKEN_COUNT = 128, 32, 10, 32
ENTITY_COUNT = 1000
VECTOR_POOL_SIZE = 1 << 18

BASE_READER = ReaderConfig().to_paper_variant()
_SMALL_BACKBONE = BackboneConfig(layers=4, width=256, heads=4, mlp_width=1024)
# The precision is resolved here, so that the baselines use the same one.
SMALL_READER = resolve_precision(TomeConfig(ReaderConfig(_SMALL_BACKBONE).to_paper_variant())).reader


class SyntheticMemory:
    """A stub of `Memory` for the table loader. Each chunk of keys is the pool with rotated and negated columns."""

    directory = SimpleNamespace(url="The synthetic memory")

    def __init__(self, keys: Any, values: Any) -> None:
        normal = np.random.default_rng(0).standard_normal((VECTOR_POOL_SIZE, 512), np.float32)
        codecs = Codec.from_sample(keys, normal[:4096, :128]), Codec.from_sample(values, normal[:4096])
        self.manifest = SimpleNamespace(keys=codecs[0], values=codecs[1], placement="device")
        self._keys, self._values = codecs[0].encode_vectors(normal[:, :128]), codecs[1].encode_vectors(normal)

    def read_stored_keys(self, rows: RowIds) -> StoredVectors:
        chunk_index = int(rows[0]) // VECTOR_POOL_SIZE if len(rows) else 0
        keys = np.roll(self._keys[: len(rows)], chunk_index, axis=1)
        keys[:, chunk_index // 128 :: 8] *= -1
        return keys

    def read_stored_values(self, rows: RowIds) -> StoredVectors:
        return self._values[: len(rows)]

    def entities(self, rows: RowIds) -> RowIds:
        return 1 + rows % ENTITY_COUNT

    def read_groups(self, rows: RowIds) -> RowIds:
        return rows // 8


def create_synthetic_table(rows: int, keys: str, values: str, mesh: Mesh) -> Table:
    return load_table(cast(Memory, SyntheticMemory(keys, values)), np.arange(rows, dtype=np.int32), mesh)


def create_unpadded_batch(passage_count: int) -> Batch:
    rng, vocab_size = np.random.default_rng(0), BASE_READER.backbone.vocab_size

    def sample_integers(high: int, *shape: int) -> np.ndarray:
        return rng.integers(1, high, (passage_count, *shape), np.int32)

    start, entity = (
        np.tile(4 * np.arange(MENTION_COUNT, dtype=np.int32), (passage_count, 1)),
        sample_integers(ENTITY_COUNT, MENTION_COUNT),
    )
    return Batch(
        tokens=sample_integers(vocab_size, TOKEN_COUNT),
        length=np.full(passage_count, TOKEN_COUNT, np.int32),
        group=sample_integers(VECTOR_POOL_SIZE),
        mentions=Mentions(start, start + 3, entity, entity > 0),
        targets=Targets(entity[:, :TARGET_COUNT, None], entity[:, :TARGET_COUNT] > 0, entity[:, :TARGET_COUNT] > 0),
        mlm_targets=MlmTargets(
            start[:, :MASKED_TOKEN_COUNT] + 1,
            sample_integers(vocab_size, MASKED_TOKEN_COUNT),
            *[np.ones((passage_count, MASKED_TOKEN_COUNT), bool)] * 2,
        ),
    )


def load_question_answerer(run: Path, memory: Path | None = None) -> QuestionAnswerer:
    return cast(QuestionAnswerer, load(run, memory=memory))


def load_passage_dataset(
    corpus_directory: Path, task: str = "mlm", budget: Budget = Budget(MENTION_COUNT, TARGET_COUNT, MASKED_TOKEN_COUNT)
) -> MapDataset:
    corpus = Corpus.open(corpus_directory)
    return create_dataset(task, TaskInputs(corpus.tokenizer, corpus.catalogue, corpus, budget=budget), "train")


class TrainStepBenchmark:
    """Times a model's train step from random weights."""

    def __init__(self, config: AnyReaderConfig, losses: Mapping[str, float], batch: Batch, mesh: Mesh) -> None:
        objective, optimizer = Objective(build_abstract_model(config), losses), Optimizer(1e-4, 1)
        self.step = functools.partial(run_train_step, objective=objective, optimizer=optimizer, total_steps=100, seed=0)
        self.compiled_step = jax.jit(self.step, donate_argnums=0, out_shardings=get_replicated_sharding(mesh))
        self.initialize_state: Callable[[], TrainState] = jax.jit(
            lambda: TrainState.from_weights(initialize_weights(config, "bert", 0, {}), optimizer),
            out_shardings=get_replicated_sharding(mesh),
        )
        self.batch = jax.device_put(jax.tree.map(lambda column: column[None], batch), get_batch_sharding(mesh, axis=1))
        self.losses: list[jax.Array] = []

    def measure_step_ms(self, table: Table | None) -> float:
        state = self.initialize_state()

        def run_step() -> TrainState:
            nonlocal state
            state, metrics = self.compiled_step(state, self.batch, table)
            self.losses.append(metrics["loss"].total)
            return state

        return measure_median_ms(run_step, repeats=11)

    def check_loss_decrease(self) -> Measurements:
        """Checks that the loss fell over the timed steps. A skipped step reports a loss of 0 and fails the check."""
        first, last = float(self.losses[0]), float(self.losses[-1])
        decrease = 1 - last / first if all(loss > 0 for loss in self.losses) else np.nan
        return {"loss decrease": Measurement(decrease, at_least=0.01, is_check=True)}
