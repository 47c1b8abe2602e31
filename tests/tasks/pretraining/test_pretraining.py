import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tome.corpus import Passages, Preparation, prepare
from tome.tasks.markers import Budget, insert_markers
from tome.tasks.pipeline import MaskingConfig, TaskInputs
from tome.tasks.pretraining.masking import mask_tokens
from tome.tasks.randomness import StatelessRng, shuffle_positions
from tome.tasks.registry import create_dataset
from tome.text.tokenizer import SpecialTokens

SPECIAL = SpecialTokens(pad=9, cls=3, sep=4, mask=5, open=1, close=2)


def create_inputs(corpus, **settings):
    return TaskInputs(corpus.tokenizer, corpus.catalogue, corpus, **settings)


@given(st.integers(1, 3000), st.integers(0, 2**31))
def test_shuffle_positions_permutes_each_epoch(size, seed):
    epochs = shuffle_positions(np.arange(2 * size), size, seed).reshape(2, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 20 or (epochs[0] != epochs[1]).any()


def test_shuffle_and_rng_are_uniform_and_uncorrelated():
    order = shuffle_positions(np.arange(20_000), 20_000, seed=0)
    samples = StatelessRng(0, np.arange(20_000)).sample_uniform("test", 2)
    assert abs(np.corrcoef([np.arange(20_000), order, np.roll(order, 1), *samples.T]) - np.eye(5)).max() < 0.03
    assert np.ptp(np.histogram(samples, 10, (0, 1))[0]) < 400


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), max_size=6), st.integers(1, 7), st.randoms())
def test_insert_markers_matches_reference_loop(gaps_and_sizes, slots, random):
    spans, end = [], 0
    for gap, size in gaps_and_sizes:
        spans.append((end + 1 + gap, end := end + gap + size))
    tokens = list(range(100, 102 + end))
    start, stop = np.array([*spans, (-1, -1)], np.int32).T[:, None]
    passages = Passages(np.array([[*tokens, 0]]), np.array([len(tokens)]), start, stop, start.clip(0), np.zeros(1, int))
    priority = random.sample(range(len(spans)), len(spans))
    selected = [span for _, span in sorted(zip(priority, spans, strict=True))][:slots]

    marked = insert_markers(passages, np.array([[*priority, -1.0]]), slots, 60, SPECIAL)

    expected = []
    for index, token in enumerate(tokens):
        expected += [1] * any(index == s for s, _ in selected) + [token] + [2] * any(index == e for _, e in selected)
    assert marked.tokens[0].tolist() == expected + [9] * (60 - len(expected))
    assert marked.length[0] == len(expected)
    assert marked.mentions.is_valid[0].tolist() == [slot < len(selected) for slot in range(slots)]
    for (s, e), opening, closing in zip(selected, marked.mentions.start[0], marked.mentions.end[0], strict=False):
        assert expected[opening : closing + 1] == [1, *tokens[s : e + 1], 2]


def test_mask_tokens_matches_rates_and_masks_all_mentions_of_entity(small_corpus):
    passages = small_corpus.take(np.arange(4000) % len(small_corpus))
    special = small_corpus.tokenizer.special
    masked = mask_tokens(passages, MaskingConfig(), small_corpus.tokenizer, StatelessRng(0, np.arange(4000)))

    masked_count = entity_count = repeat_count = 0
    for row, is_masked in enumerate(masked.is_masked):
        for entity in set(passages.entity[row]) - {0}:
            (indices,) = np.nonzero(passages.entity[row] == entity)
            assert len(set(is_masked[indices])) == 1
            if is_masked[indices[0]]:
                assert all(
                    masked.is_selected[row, passages.start[row, m] : passages.end[row, m] + 1].all() for m in indices
                )
            masked_count, entity_count, repeat_count = (
                masked_count + is_masked[indices[0]],
                entity_count + 1,
                repeat_count + (len(indices) > 1),
            )
    assert repeat_count > 1000
    # Most of these passages have under five entities, indices rounding down would never mask.
    assert masked_count / entity_count == pytest.approx(0.2, abs=0.01)
    is_word = (passages.tokens > 0) & ~np.isin(passages.tokens, [special.cls, special.sep])
    assert not masked.is_selected[~is_word].any()
    assert masked.is_selected[is_word & ~masked.in_mention].mean() == pytest.approx(0.1, abs=0.01)
    assert (masked.tokens == passages.tokens)[~masked.is_selected].all()
    assert (masked.tokens == special.mask)[masked.is_selected].mean() == pytest.approx(0.8, abs=0.02)
    assert (masked.tokens == passages.tokens)[masked.is_selected].mean() == pytest.approx(0.1, abs=0.02)
    assert not np.isin(masked.tokens[masked.is_selected], [special.open, special.close, special.pad]).any()


@pytest.mark.parametrize("task", ["mlm", "related_mlm"])
def test_mlm_targets_reconstruct_every_passage(small_corpus, task):
    examples = create_dataset(
        task, create_inputs(small_corpus, budget=Budget(mentions=3, targets=2, blanks=32)), "train"
    )
    batch = examples.get_batch(np.arange(len(examples)), seed=3)
    assert batch.mlm_targets.is_valid.any()
    tokens, special = batch.tokens.copy(), small_corpus.tokenizer.special
    rows = np.nonzero(batch.mlm_targets.is_valid)[0]
    tokens[rows, batch.mlm_targets.position[batch.mlm_targets.is_valid]] = batch.mlm_targets.token[
        batch.mlm_targets.is_valid
    ]
    restored = {tuple(row[~np.isin(row, [special.open, special.close, special.pad])]) for row in tokens}
    assert restored == {tuple(row) for row in small_corpus.table(0, len(small_corpus))["tokens"].to_pylist()}

    for row, slot in zip(*np.nonzero(batch.targets.is_valid), strict=True):
        name = tokens[row, batch.mentions.start[row, slot] + 1 : batch.mentions.end[row, slot]]
        entity = small_corpus.catalogue.get_name(batch.targets.answers[row, slot, 0])
        assert small_corpus.tokenizer.decode(name.tolist()) == entity.lower()


def test_mention_tokens_beyond_target_limit_stay_masked(small_corpus):
    masking = MaskingConfig(mention_rate=1, token_rate=1, random_rate=0, keep_rate=0)
    inputs = create_inputs(small_corpus, budget=Budget(blanks=2), masking=masking)
    batch = create_dataset("mlm", inputs, "train").get_batch(np.arange(16), seed=0)
    assert np.isin(batch.tokens, dataclasses.astuple(small_corpus.tokenizer.special)).all()
    assert batch.mlm_targets.in_mention.all()


@pytest.mark.parametrize("task", ["mlm", "related_mlm", "entity_qa"])
def test_get_batch_depends_only_on_seed_and_position(small_corpus, world, task):
    inputs = create_inputs(small_corpus, questions=str(world / "questions.jsonl"))
    full_batch = create_dataset(task, inputs, "train").get_batch(np.arange(1000, 1064), seed=7)
    for indices in ([5], [63, 2, 40]):
        subset = create_dataset(task, inputs, "train").get_batch(1000 + np.array(indices), seed=7)
        jax.tree.map(
            lambda expected, actual, indices=indices: np.testing.assert_array_equal(expected[indices], actual),
            full_batch,
            subset,
        )
    assert (
        create_dataset(task, inputs, "train").get_batch(np.arange(1000, 1064), seed=8).tokens != full_batch.tokens
    ).any()


def test_related_mlm_batches_clusters_and_splits_are_disjoint(world, tmp_path):
    preparation = Preparation(sentences_per_passage=1, titles=False, cluster_size=2)
    corpus = prepare([world / "articles.jsonl"], tmp_path, preparation)
    groups = {
        (task, split): (examples := create_dataset(task, create_inputs(corpus), split))
        .get_batch(np.arange(len(examples)), 0)
        .group
        for task in ("mlm", "related_mlm")
        for split in ("train", "validation")
    }
    clusters = {tuple(cluster) for cluster in corpus.groups[corpus.related].reshape(-1, 2)}
    assert {tuple(pair) for pair in groups["related_mlm", "train"].reshape(-1, 2)} < clusters
    assert len(groups["mlm", "validation"]) == 2
    assert set(groups["mlm", "validation"]) == set(groups["related_mlm", "validation"])
    for task in ("mlm", "related_mlm"):
        assert sorted([*groups[task, "train"], *groups[task, "validation"]]) == sorted(corpus.groups)
