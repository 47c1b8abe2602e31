"""Factories for small models, memory tables and datasets."""

import dataclasses

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tome.layers.transformer import BackboneConfig, Numerics
from tome.models.config import build_abstract_model
from tome.models.reader import ReaderConfig
from tome.models.weights import get_flat_weights
from tome.tasks import registry
from tome.tasks.markers import Budget
from tome.tasks.pipeline import TaskInputs
from tome.types import Table


def create_reader_config(corpus, layers=2, dropout=0.0, **overrides):
    backbone = BackboneConfig(layers, 16, 2, 32, corpus.tokenizer.vocab_size, positions=48)
    config = ReaderConfig(backbone, Numerics(dropout, dropout, "float32"), key_width=8, value_width=12)
    return dataclasses.replace(config.to_paper_variant(), **overrides)


def create_random_weights(config, seed=0):
    """Samples weights for `config` with a scale at which every weight affects the output."""
    rng, shapes = np.random.default_rng(seed), get_flat_weights(build_abstract_model(config))
    return {path: (path.endswith("scale") + 0.2 * rng.normal(size=x.shape)).astype("f4") for path, x in shapes.items()}


def create_dataset(corpus, task="related_mlm"):
    inputs = TaskInputs(corpus.tokenizer, corpus.catalogue, corpus, budget=Budget(4, 3, 6))
    return registry.create_dataset(task, inputs, "train")


def create_random_table(batch, rows=1000, mesh=None):
    """Returns a table of `rows` random vectors with entities and groups from `batch`, including some padding rows."""
    rng = np.random.default_rng(0)
    keys, values = (rng.normal(size=(rows, width)).astype(np.float32) for width in (8, 12))
    entity, context = (rng.choice(np.append(batch.mentions.entity, 0), size) for size in (rows, (rows, 16)))
    table = Table(keys, values, entity.astype(np.int32), rng.choice(batch.group, rows), context.astype(np.int32))
    if mesh is None:
        return jax.device_put(table)
    return jax.device_put(dataclasses.replace(table, mesh=mesh), NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
