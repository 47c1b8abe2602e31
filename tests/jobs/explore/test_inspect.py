import dataclasses
import gc
import weakref

import jax
import numpy as np
import pytest

import tome
from tome.memory.table import load_table
from tome.models.config import build_abstract_model
from tome.models.weights import bind_weights
from tome.tasks.examples import Example
from tome.tasks.finetuning.encoder import ExampleEncoder
from tome.training.mesh import create_mesh


@pytest.fixture(scope="module")
def model(smoke_run):
    return tome.load(smoke_run)


def test_inspect_matches_ask_and_row_weights_sum_to_probabilities(model, smoke_run, question):
    inspection = model.inspect(question, rows=1000)
    assert inspection.reply == model.ask(question)
    assert inspection.final.retrieved == len({row.row for row in inspection.final.rows})
    searched = tome.load(smoke_run, no_anchoring=True).inspect(question, rows=1000).final
    assert searched.retrieved == len(searched.rows) == model.config.final_k
    assert {row.row for row in searched.rows} < {row.row for row in inspection.final.rows}
    for answer in inspection.reply.answers:
        weights = [row.weight for row in inspection.final.rows if row.entity == answer.entity]
        assert sum(weights) == pytest.approx(answer.probability)
    assert model.inspect(question, rows=2).final == dataclasses.replace(
        inspection.final, rows=inspection.final.rows[:2]
    )


def test_inspect_matches_model_retrievals_per_mention(smoke_run):
    model, mesh = tome.load(smoke_run / "phase2"), create_mesh(1)
    checkpoint, memory, config = model.checkpoint, model.memory, model.config
    rows = memory.live_rows()[1::2]  # so table indices differ from row IDs
    first, second = memory.catalogue.get_name(1), memory.catalogue.get_name(2)
    text = f"🙂 {first} taught ___ in {second}."
    model.use(memory, rows)
    mentions = model.inspect(text, rows=config.k).mentions
    assert [(m.entity, text[m.start : m.end]) for m in mentions] == [(None, "___"), (first, first), (second, second)]

    encoder = ExampleEncoder(memory.tokenizer, memory.catalogue, checkpoint.metadata.budget, 32, mask_token_count=2)
    compute_retrievals = jax.jit(
        lambda weights, *inputs: bind_weights(build_abstract_model(config), weights).encode_batch(*inputs).retrievals
    )
    batch = encoder.build_batch([encoder.encode_example(Example(text))], 32)
    (layer,) = jax.device_get(
        compute_retrievals(checkpoint.read_weights(config, mesh), batch, load_table(memory, rows, mesh))
    )
    for mention, indices, weights in zip(mentions, layer.row[0], layer.weight[0], strict=False):
        (lookup,) = mention.layers
        expected = dict(zip(rows[indices].tolist(), weights.tolist(), strict=True))
        assert {row.row: row.weight for row in lookup.rows} == pytest.approx(expected, rel=1e-3)
        assert (np.diff([row.weight for row in lookup.rows]) <= 0).all()


def test_use_releases_previous_memory_with_host_values(model, question):
    memory = model.memory
    model.use(tome.Memory(memory.directory, dataclasses.replace(memory.manifest, placement="host")))
    model.ask(question)
    previous = weakref.ref(model.memory)
    model.use(memory)
    gc.collect()
    assert previous() is None
