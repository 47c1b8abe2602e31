"""Compares neighbor expansion with a reference loop over the memory."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import write_jsonl
from tests.memory.helpers import ENCODER
from tome import Memory
from tome.corpus import prepare
from tome.memory import MemoryBuildConfig
from tome.memory.build import write_memory
from tome.tasks.finetuning.neighbors import (
    _FEATURE_SIZES,
    _MAX_ROW_DISTANCE,
    _OVERLAP_BOUNDARIES,
    _OVERLAP_WINDOW_TOKENS,
    NeighborFinder,
)
from tome.types import NEIGHBOR_FEATURE_VOCAB_SIZE, Batch, Mentions

UNLIMITED_SLOT_COUNT = 1000
questions = st.lists(st.lists(st.integers(0, 20), min_size=3, max_size=3), min_size=1, max_size=4)  # 0 is no mention
fractions = st.sampled_from([1, 1, 0.5, 0.05, 0])


@pytest.fixture(scope="module")
def memories(small_corpus, tmp_path_factory):
    """The same memory as one shard and as many shards, with the same rows removed."""
    directory = tmp_path_factory.mktemp("neighbors")
    for size in (10_000, 25):
        write_memory(directory / str(size), small_corpus, ENCODER, MemoryBuildConfig(shard_size=size))
        memory = Memory.open(directory / str(size))
        memory.remove(entities=[memory.catalogue.get_name(3)], rows=[0, 5, 6, len(memory) - 1])
    return Memory.open(directory / "10000"), Memory.open(directory / "25")


@pytest.fixture(scope="module")
def documents(memories):
    return {row: memories[0].row(row).document for row in memories[0].live_rows().tolist()}


def find_neighbors(memory, rows, slot_count, entities, tokens=range(20, 60)):
    batch = Batch(
        np.tile(tokens, (len(entities), 1)),
        None,
        None,
        Mentions(None, None, np.array(entities, np.int32), None),
        None,
        None,
    )
    return NeighborFinder(memory, rows, slot_count)(batch).neighbor_rows


def sample_rows(memory, fraction, seed):
    rows = memory.live_rows()
    return rows[np.random.default_rng(seed).random(len(rows)) < fraction]


@given(questions, fractions, st.integers(0, 9), st.sampled_from([1, 7, UNLIMITED_SLOT_COUNT]))
def test_neighbors_are_rows_within_max_distance_in_same_document(
    memories, documents, entities, fraction, seed, slot_count
):
    rows = sample_rows(memory := memories[1], fraction, seed)
    neighbors, row_entities = find_neighbors(memory, rows, slot_count, entities), memory.entities(rows)
    assert neighbors.row.shape == (len(entities), slot_count)
    assert ((neighbors.feature_ids >= 0) & (neighbors.feature_ids < NEIGHBOR_FEATURE_VOCAB_SIZE)).all()
    for query_entities, actual in zip(entities, neighbors.row, strict=True):
        expected = {
            index
            for source in np.flatnonzero(np.isin(row_entities, query_entities))
            for index in range(max(0, source - _MAX_ROW_DISTANCE), min(len(rows), source + _MAX_ROW_DISTANCE + 1))
            if documents[rows[index]] == documents[rows[source]]
        }
        actual = actual[actual >= 0].tolist()
        assert len(set(actual)) == len(actual)
        assert set(actual) == expected if slot_count == UNLIMITED_SLOT_COUNT else set(actual) <= expected
        assert bool(actual) == bool(expected)


@given(questions, fractions, st.sampled_from([7, 64]))
def test_neighbors_are_independent_of_batch_and_sharding(memories, entities, fraction, slot_count):
    unsharded, sharded = memories
    rows = sample_rows(unsharded, fraction, 0)
    batched = find_neighbors(sharded, rows, slot_count, entities)
    individual = [find_neighbors(unsharded, rows, slot_count, [query_entities]) for query_entities in entities]
    jax.tree.map(
        lambda actual, *expected: np.testing.assert_array_equal(actual, np.concatenate(expected)), batched, *individual
    )


def test_read_positions_matches_corpus(memories, small_corpus, documents):
    passages, rows = small_corpus.take(np.arange(len(small_corpus))), memories[1].live_rows()[::-1]
    passage, mention = (column[rows] for column in np.nonzero(passages.entity))
    positions = memories[1].read_positions(rows)
    expected = mention, passages.start[passage, mention], passages.end[passage, mention]
    np.testing.assert_array_equal((positions.mention, positions.start, positions.end), expected)
    for actual_ids, expected_ids in [
        (positions.passage, passage),
        (positions.document, [documents[row] for row in rows]),
    ]:
        assert len(set(actual_ids)) == len(set(expected_ids)) == len(set(zip(actual_ids, expected_ids, strict=True)))


def test_neighbor_features_encode_position_name_overlap_and_between_tokens(tmp_path):
    text = (
        "In Kent , Ada King , wife of Bill King , met Ada Hall and much later , after a long , long , long time , Zed ."
    )
    names = ("Kent", "Ada King", "Bill King", "Ada Hall", "Zed")
    mentions = [{"start": (start := text.index(name)), "end": start + len(name), "entity": name} for name in names]
    corpus = prepare(
        [write_jsonl(tmp_path / "a.jsonl", [{"title": "Story", "text": text, "mentions": mentions}])], tmp_path / "c"
    )
    memory = write_memory(tmp_path / "memory", corpus, ENCODER)
    neighbors = find_neighbors(memory, memory.live_rows(), 8, [[memory.catalogue.entity("Ada King")]])

    id_offsets, actual = np.cumsum([0, *_FEATURE_SIZES.values()])[:-1], {}
    for row, feature_ids, words in zip(
        neighbors.row[0], neighbors.feature_ids[0] - id_offsets, neighbors.between_tokens[0], strict=True
    ):
        if row >= 0:
            features = dict(zip(_FEATURE_SIZES, feature_ids, strict=True))
            actual[memory.row(row).entity] = (
                features["position"],
                features["name_overlap"],
                words[words >= 0].tolist(),
            )

    def tokenize_text(words):
        return corpus.tokenizer.encode_segments(words, {0, len(words)})[0]

    assert actual["Story"][:2] == (9, 0)
    assert actual["Kent"] == (3, 0, tokenize_text(","))
    assert actual["Ada King"] == (4, 0, [])
    assert actual["Bill King"] == (5, 3, tokenize_text(", wife of"))
    assert actual["Ada Hall"][:2] == (6, 2)
    assert actual["Zed"] == (7, 0, [])


@given(st.integers(1, 20), st.lists(st.integers(10, 200), min_size=1, max_size=30))
def test_word_overlap_sums_inverse_frequencies_of_question_tokens_around_each_neighbor(
    memories, small_corpus, entity, tokens
):
    memory, passages = memories[1], small_corpus.take(np.arange(len(small_corpus)))
    neighbors = find_neighbors(memory, memory.live_rows(), UNLIMITED_SLOT_COUNT, [[entity]], tokens)
    is_filled, mentions = neighbors.row[0] >= 0, np.argwhere(passages.entity)
    matches = []
    for passage, mention in mentions[memory.live_rows()[neighbors.row[0, is_filled]]]:
        text, start, end = passages.tokens[passage], passages.start[passage, mention], passages.end[passage, mention]
        context = [*text[max(0, start - _OVERLAP_WINDOW_TOKENS) : start], *text[end + 1 :][:_OVERLAP_WINDOW_TOKENS]]
        matches.append(set(context) & set(tokens))
    overlaps = [
        sum(np.log((len(matches) + 1) / sum(token in other for other in matches)) for token in match)
        for match in matches
    ]
    first_id = sum(_FEATURE_SIZES.values()) - _FEATURE_SIZES["word_overlap"]
    actual = neighbors.feature_ids[0, is_filled, -1] - first_id
    assert actual.tolist() == np.digitize(overlaps, _OVERLAP_BOUNDARIES).tolist()


@pytest.fixture(scope="module")
def frequent_entity_memory(tmp_path_factory):
    """Ada has an article, stored between 60 other documents that mention her. Only her article mentions Kent."""

    def create_document(title, name):
        text = f"Ada met {name} ."
        mentions = [{"start": (start := text.index(n)), "end": start + len(n), "entity": n} for n in ("Ada", name)]
        return {"title": title, "text": text, "mentions": mentions}

    documents = [create_document(f"Story {index}", f"Guest {index}") for index in range(60)]
    documents.insert(31, create_document("Ada", "Kent"))
    directory = tmp_path_factory.mktemp("frequent")
    corpus = prepare([write_jsonl(directory / "a.jsonl", documents)], directory / "corpus")
    return write_memory(directory / "memory", corpus, ENCODER, MemoryBuildConfig(shard_size=25))


@pytest.mark.parametrize(("doublings", "expected_bucket"), [(0, 5), (1, 4), (3, 2)])
def test_large_table_scales_frequencies_and_keeps_own_article(
    frequent_entity_memory, monkeypatch, doublings, expected_bucket
):
    memory = frequent_entity_memory
    monkeypatch.setattr("tome.tasks.finetuning.neighbors._REFERENCE_ROW_COUNT", len(memory) >> doublings)
    neighbors = find_neighbors(memory, memory.live_rows(), 16, [[memory.catalogue.entity("Ada")]])
    names = [memory.row(row).entity for row in neighbors.row[0]]
    assert ("Kent" in names) == bool(doublings)
    assert names.count("Ada") <= 2 if doublings else names.count("Ada") == 8
    index = list(_FEATURE_SIZES).index("source_frequency")
    assert set(neighbors.feature_ids[0, :, index] - sum(list(_FEATURE_SIZES.values())[:index])) == {expected_bucket}


def test_lookup_reads_rows_in_proportion_to_slot_count_not_mention_count(frequent_entity_memory, monkeypatch):
    memory, slot_count, read_counts = frequent_entity_memory, 2, []
    finder = NeighborFinder(memory, memory.live_rows(), slot_count)
    mentions = Mentions(None, None, np.array([[memory.catalogue.entity("Ada")]]), None)
    batch = Batch(np.ones((1, 4), np.int32), None, None, mentions, None, None)
    finder(batch)  # builds the index
    group_by_shard = memory.group_by_shard
    monkeypatch.setattr(memory, "group_by_shard", lambda rows: read_counts.append(len(rows)) or group_by_shard(rows))
    finder(batch)
    assert 0 < max(read_counts) <= slot_count // 2 * (2 * _MAX_ROW_DISTANCE + 1)
