"""Probes: scoring a TOME-family model on the passages held out from pretraining."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from tome.checkpoints.checkpoint import check_memory_corpus
from tome.corpus import Corpus
from tome.errors import TomeError
from tome.inference.reader_runner import ReaderRunner
from tome.io.paths import Location
from tome.models import losses
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.models.family import ReaderModel
from tome.models.weights import bind_weights
from tome.progress import create_progress_bar
from tome.tasks.markers import Budget
from tome.tasks.metrics.scoring import Scores, score_ratios
from tome.tasks.pipeline import MaskingConfig, TaskInputs
from tome.tasks.registry import create_dataset
from tome.training import data_loader
from tome.types import Batch, Metrics, Table, WeightedMean, Weights

_POOL_SIZE = 32  # related passages that attend to each other, on any number of devices


def _score_masked_tokens(model: ReaderModel, batch: Batch, table: Table | None) -> dict[str, WeightedMean]:
    model_losses, metrics, _ = model.compute_losses(batch, table, None)
    output = model.encode_batch(batch, table)
    accuracy = losses.compute_mention_accuracy(model.reader.compute_mlm_logits(output.hidden, batch), batch)
    reported_metrics = {name: mean for name, mean in metrics.items() if not name.startswith("entity_")}
    return {"mention_accuracy": accuracy, **reported_metrics, "loss": model_losses["mlm"]}


def _score_coreference(model: ReaderModel, batch: Batch, table: Table | None) -> dict[str, WeightedMean]:
    columns = losses.pool_targets(model.encode_batch(batch, table).encodings, batch, _POOL_SIZE)
    return {
        "accuracy": losses.compute_coreference_accuracy(*columns),
        "loss": losses.compute_coreference_loss(*columns),
    }


# Every selected token becomes [MASK], so that the model cannot copy a target from its input.
_MASK_MENTIONS = MaskingConfig(mention_rate=0.2, token_rate=0, random_rate=0, keep_rate=0)
PROBES: dict[str, tuple[MaskingConfig, Callable[[ReaderModel, Batch, Table | None], Metrics]]] = {
    "mlm": (dataclasses.replace(_MASK_MENTIONS, token_rate=0.1), _score_masked_tokens),
    "masked_mentions": (_MASK_MENTIONS, _score_masked_tokens),
    "coreference": (MaskingConfig(mention_rate=0, token_rate=0), _score_coreference),
}


def evaluate_probe(model: ReaderRunner, probe: str, data: Location) -> Scores:
    """Runs `probe` on the pretraining corpus `data`. A passage's own rows and its near-duplicates' are excluded."""
    corpus, checkpoint, (masking, score_batch) = Corpus.open(data), model.checkpoint, PROBES[probe]
    if corpus.tokenizer.fingerprint != checkpoint.metadata.tokenizer:
        raise TomeError(
            f"Tokenizer mismatch: corpus {corpus.directory} has the tokenizer fingerprint "
            f"{corpus.tokenizer.fingerprint}, but {checkpoint.stage_directory} expects "
            f"{checkpoint.metadata.tokenizer}."
        )
    if model.config.reader.classes:
        raise TomeError(f"{checkpoint.stage_directory} is a classifier. Pass a pretraining stage.")
    checkpoint.check_entities(corpus)
    if model.table is not None:
        check_memory_corpus(model.memory, corpus)
    mention_count = checkpoint.metadata.budget.mentions
    masked_count = corpus.max_passage_length // 2 if masking.mention_rate else 1
    budget = Budget(mention_count, targets=mention_count, blanks=masked_count)
    inputs = TaskInputs(corpus.tokenizer, corpus.catalogue, corpus, None, budget, masking)
    passages = create_dataset("related_mlm", inputs, "validation")
    if not len(passages):
        raise TomeError(
            f"Corpus {corpus.directory} ({len(corpus):,} passages) is too small for a validation split, which "
            "requires 100 clusters."
        )

    config = model.config
    if isinstance(config, BatchTomeConfig):
        config = dataclasses.replace(config, pool_size=_POOL_SIZE)
    abstract_model = build_abstract_model(config)

    @jax.jit
    def run_probe(weights: Weights, pools: Batch, table: Table | None) -> dict[str, WeightedMean]:
        return score_batch(bind_weights(abstract_model, weights), jax.tree.map(lambda column: column[0], pools), table)

    batch_size = math.lcm(_POOL_SIZE, model.mesh.size)
    steps = range(-(-len(passages) // batch_size))
    batches = data_loader.load_batches(passages, steps, (1, batch_size), 0, model.mesh, end=len(passages))
    progress_bar = create_progress_bar("Scoring", len(steps), "batch", iterable=batches)
    batch_means = [jax.device_get(run_probe(model.weights, batch, model.table)) for batch in progress_bar]
    means = jax.tree.map(lambda *batches: np.array(batches), *batch_means)
    return score_ratios({name: mean for name, mean in means.items() if mean.count.any()}, len(passages))
