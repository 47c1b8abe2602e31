"""Tests the encoders against outputs of the original implementation for the same weights and inputs."""

import dataclasses
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from tome.interop import original
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.models.weights import bind_weights, get_flat_weights
from tome.types import NO_GROUP, Batch, Mentions, MlmTargets, Table, Targets

DATA_DIRECTORY = os.environ.get("TOME_TEST_DATA")
CASES = (
    sorted(file.parent for file in Path(DATA_DIRECTORY, "mentionmemory").glob("*/expected.npz"))
    if DATA_DIRECTORY
    else []
)
NO_DATA = pytest.param(None, id="no-data", marks=pytest.mark.skip(reason="TOME_TEST_DATA has no mentionmemory cases"))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def convert_inputs(inputs):
    """Converts the original's flat mention `inputs` to a `Batch`, and the (passage, slot) of mentions and targets."""
    passage, passage_count = inputs["mention_batch_positions"], len(inputs["text_ids"])
    targets = inputs["mention_target_indices"][inputs["mention_target_weights"] > 0]
    valid_mentions = np.flatnonzero(inputs["mention_mask"])
    slot, slot_counts = np.zeros_like(passage), np.zeros(passage_count, int)
    for mention in [*targets, *np.setdiff1d(valid_mentions, targets)]:
        slot[mention] = slot_counts[passage[mention]]
        slot_counts[passage[mention]] += 1

    def scatter_to_slots(mentions, values):
        column = np.zeros((passage_count, slot_counts.max()), values.dtype)
        column[passage[mentions], slot[mentions]] = values
        return column

    entity = scatter_to_slots(targets, inputs["mention_target_ids"][inputs["mention_target_weights"] > 0])
    start, end = (
        scatter_to_slots(valid_mentions, inputs[f"mention_{edge}_positions"][valid_mentions])
        for edge in ("start", "end")
    )
    is_valid, is_target = (
        scatter_to_slots(indices, np.ones(len(indices), bool)) for indices in (valid_mentions, targets)
    )
    empty = np.zeros((passage_count, 0), np.int32)
    batch = Batch(
        tokens=inputs["text_ids"],
        length=inputs["text_mask"].sum(1),
        group=NO_GROUP - np.arange(passage_count),
        mentions=Mentions(start, end, entity, is_valid),
        targets=Targets(entity[..., None], is_target & False, is_target),
        mlm_targets=MlmTargets(empty, empty, empty > 0, empty > 0),
    )
    return batch, (passage[valid_mentions], slot[valid_mentions]), (passage[targets], slot[targets])


def read_table(directory):
    keys, values, labels = (
        np.concatenate([np.load(file) for file in sorted(directory.glob(f"{name}-*"))])
        for name in ("key_encodings", "encodings", "labels")
    )
    # The original searches rows of entity 0 too, which marks padding in a `Table`.
    return jax.device_put(Table(keys, values, labels + 1, np.zeros_like(labels)))


def assert_retrieval_matches(retrieval, indices, expected, prefix, is_valid):
    actual_rows, expected_rows = retrieval.row[indices], expected[f"{prefix}top_memory_ids"][is_valid]
    np.testing.assert_array_equal(np.sort(actual_rows), np.sort(expected_rows))
    assert_close(
        np.take_along_axis(retrieval.weight[indices], np.argsort(actual_rows), 1),
        np.take_along_axis(expected[f"{prefix}memory_attention_weights"][is_valid], np.argsort(expected_rows), 1),
    )


@pytest.mark.parametrize("case", [pytest.param(case, id=case.name) for case in CASES] or [NO_DATA])
def test_encoder_outputs_match_original_implementation(case):
    inputs, expected = np.load(case / "inputs.npz"), np.load(case / "expected.npz")
    batch, mentions, targets = convert_inputs(inputs)
    is_mention, is_target = inputs["mention_mask"] > 0, inputs["mention_target_weights"] > 0
    config, weights = original.read_weights(case / "weights")
    numerics = dataclasses.replace(config.reader.numerics, precision="float32")
    config = dataclasses.replace(config, reader=dataclasses.replace(config.reader, numerics=numerics))
    if isinstance(config, BatchTomeConfig):
        config = dataclasses.replace(config, pool_size=len(batch.tokens))
    else:
        k, final_k = (expected[f"{prefix}top_memory_ids"].shape[1] for prefix in ("", "final_"))
        config = dataclasses.replace(config, k=k, final_k=final_k)
    model = build_abstract_model(config)
    unused_head = {name: np.zeros(leaf.shape) for name, leaf in get_flat_weights(model).items() if "/mlm/" in name}
    assert weights.keys() == get_flat_weights(model).keys() - unused_head.keys()
    model = bind_weights(model, jax.device_put(weights | unused_head))

    with jax.default_matmul_precision("highest"):
        if isinstance(config, BatchTomeConfig):
            _, memory, output = model(batch)
            encoder_rows = model.get_mention_encoder()(batch.tokens, batch.length, batch.mentions)
            for keys, values in [(memory.keys, memory.values), encoder_rows]:
                assert_close(keys[targets], expected["memory_keys"][is_target])
                assert_close(values[targets], expected["memory_values"][is_target])
        else:
            output = model.encode_batch(batch, table := read_table(case / "memory"))
            output, final = jax.device_get((output, model.predict_entities(output, batch, table)))
            assert len(output.retrievals) == 1 + ("second_top_memory_ids" in expected)
            for retrieval, prefix in zip(output.retrievals, ("", "second_"), strict=False):
                assert_retrieval_matches(retrieval, mentions, expected, prefix, is_mention)
            assert_retrieval_matches(final, targets, expected, "final_", is_target)

    is_token = inputs["text_mask"] > 0
    assert_close(output.hidden[is_token], expected["hidden"][is_token])
    assert_close(output.encodings[targets], expected["target_mention_encodings"][is_target])
