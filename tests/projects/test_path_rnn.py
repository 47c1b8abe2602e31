from collections import Counter

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import get_error_message, run_tome
from tests.projects.reasoning.synthetic_data import (
    PEOPLE,
    TEST_FACTS,
    TRAIN_FACTS,
    build_train_arguments,
    train_model,
    write_facts,
)
from tome.checkpoints.checkpoint import Checkpoint
from tome.jobs.training.stage import Stage
from tome.models.weights import get_flat_weights
from tome.projects.path_rnn.dataset import PathRnnDataset
from tome.projects.path_rnn.model import PathRnnConfig
from tome.projects.path_rnn.path_search import find_paths
from tome.projects.path_rnn.precomputed_paths import Step, read_precomputed_pairs
from tome.projects.reasoning.facts import Fact
from tome.projects.reasoning.graph import Graph
from tome.projects.reasoning.matrix_names import load_matrix_names
from tome.projects.rowless.model import RowlessConfig
from tome.tasks.holdout import Holdout
from tome.training.mesh import create_mesh

SMALL_SETTINGS = {
    "PathRnn__width": 8,
    "PathRnn__paths": 6,
    "PathRnn__steps": 2,
    "BATCH_SIZE": 64,
    "TRAIN_STEPS": 60,
    "Optimizer__learning_rate": 0.05,
}
ENTITIES = st.sampled_from("abcdef")


@pytest.fixture(scope="module")
def facts_path(tmp_path_factory):
    return write_facts(tmp_path_factory.mktemp("facts") / "facts.tsv", TRAIN_FACTS)


def create_dataset(config, facts, holdout, directory):
    stage = Stage(config, facts=str(write_facts(directory / "facts.tsv", facts)), holdout=holdout)
    return PathRnnDataset(stage, config)


def find_paths_depth_first(graph, entities, labels, target, max_depth):
    if entities[-1] == target:
        yield labels
    elif max_depth:
        for edge in np.flatnonzero(graph.source == entities[-1]):
            if graph.target[edge] not in entities:
                extended = (*entities, graph.target[edge]), (*labels, graph.label[edge])
                yield from find_paths_depth_first(graph, *extended, target, max_depth - 1)


@given(st.sets(st.tuples(ENTITIES, st.sampled_from("rs"), ENTITIES), min_size=6, max_size=14), st.integers(1, 5))
def test_find_paths_matches_depth_first_search_or_returns_a_subset_when_limited(triples, max_length):
    graph = Graph([Fact(*triple) for triple in triples], "abcdef")
    heads, tails = np.array([0, 1, 2, 5, -1]), np.array([1, 0, 4, 3, 2])
    for max_expansions, min_length in ((10_000, 1), (10_000, 2), (2, 1)):
        paths = find_paths(graph, heads, np.zeros(5, int), tails, max_length, 200, max_expansions, min_length)
        for head, tail, labels, entities, counts in zip(heads, tails, *paths, strict=True):
            sequences = [tuple(row[row >= 0]) for row in labels if row[0] >= 0]
            all_paths = find_paths_depth_first(graph, (head,), (), tail, max_length)
            expected = Counter(path for path in all_paths if path != (0,) and len(path) >= min_length)
            actual = Counter(dict(zip(sequences, counts, strict=False)))
            assert actual == expected if max_expansions > 2 else actual <= expected
            assert list(map(len, sequences)) == sorted(map(len, sequences))
            for sequence, targets in zip(sequences, entities, strict=False):
                nodes = np.r_[head, targets[: len(sequence)]]
                assert nodes[-1] == tail and graph.has_edge(nodes[:-1], np.array(sequence), nodes[1:]).all()


@pytest.fixture(scope="module")
def typed_dataset(tmp_path_factory):
    facts = [*TRAIN_FACTS, *((name, "type", "town") for name in set(PEOPLE.values()))]
    config = PathRnnConfig(width=4, type_width=3, paths=5)
    return create_dataset(config, facts, Holdout(0.2), tmp_path_factory.mktemp("typed"))


def test_graph_excludes_held_out_facts_and_types(typed_dataset):
    graph, held_out = typed_dataset._encoder.graph, typed_dataset.build_split("validation")._triples
    assert held_out.size and not graph.has_edge(held_out[0], 2 * held_out[1], held_out[2]).any()
    assert "town" not in {graph.entities[target] for target in graph.target}


def test_rnn_matches_reference(typed_dataset):
    batch = typed_dataset.build_split("train").get_batch(np.arange(8), 0)
    assert batch.types.any()
    np.testing.assert_array_equal((batch.degrees > 0).sum(-1), np.maximum((batch.labels > 0).sum(-1) - 1, 0))

    def apply_model(batch):
        return (model := typed_dataset.config.build_model(nnx.Rngs(0)))(batch), get_flat_weights(model)

    (actual, weights), step_features = jax.device_get(jax.jit(apply_model)(batch)), set()
    for index in np.flatnonzero(batch.length):
        scores, target = [], 2 * batch.target[index]
        for labels, types, degrees, count in zip(*(array[index] for array in batch[3:7]), strict=True):
            state, previous = np.zeros(4), 0
            for label, type_ids, degree in zip(labels[labels > 0], types, degrees, strict=False):
                feature = {target: 3, target + 1: 6}.get(label, 0) + {previous: 1, previous ^ 1: 2}.get(label, 0)
                inputs = weights["relations/embedding"][label] @ weights["step/kernel"]
                inputs += weights["types/embedding"][type_ids[type_ids > 0]].sum(0) @ weights["typed/kernel"]
                inputs += np.log10(1 + degree) * weights["hub"] + weights["marks/embedding"][feature]
                state, previous = np.maximum(state @ weights["recurrent"] + inputs, 0), label
                step_features.add(feature)
            scores += [state @ (weights["targets/embedding"][batch.target[index]] + weights["any_target"])] * count
        assert actual.logit[index] == pytest.approx(scipy.special.logsumexp(scores) + weights["bias"], abs=1e-5)
    assert len(step_features) > 2


def test_dataset_oversamples_rare_relations_up_to_the_limit(tmp_path):
    counts = {"common": 100, "rare": 25, "single": 1}
    facts = [(f"a{index}", relation, f"b{index}") for relation, count in counts.items() for index in range(count)]
    pairs = create_dataset(PathRnnConfig(repeats=4), facts, Holdout(0.0), tmp_path).build_split("train")
    epoch = pairs.get_batch(np.arange(len(pairs)), 0)
    assert sorted(np.unique_counts(epoch.target[epoch.holds]).counts) == [4, 50, 100]


@pytest.mark.parametrize("gin_files", ["path_rnn", "path_rnn pra"])
@pytest.mark.slow
def test_model_learns_a_rule_and_reports_its_path(gin_files, facts_path, tmp_path):
    pra_settings = {"PathRnn__scorer": "pra_bigrams", "PathRnn__features": 4096} if "pra" in gin_files else {}
    model = train_model(gin_files, tmp_path / "run", FACTS=facts_path, **SMALL_SETTINGS, **pra_settings)
    scores = run_tome("eval", model, "--task=fact_ranking", "--data", write_facts(tmp_path / "test.tsv", TEST_FACTS))
    assert scores["map"] > 0.95 and scores["chance_map"] < 0.3

    (person, _, country), town = TEST_FACTS[0], PEOPLE[TEST_FACTS[0].head]
    queries = write_facts(tmp_path / "queries.tsv", [(person, "?", country), (person, "citizen of", "Atlantis")])
    known, unknown = run_tome("predict", model, "--data", queries)["predictions"]
    best = known["facts"][0]
    assert best["relation"] == "citizen of"
    assert [Fact(**step) for step in best["path"]] == [(person, "born in", town), (town, "in", country)]
    assert (unknown["facts"], unknown["warning"]) == ([], "Entity 'Atlantis' occurs in no known fact.")


@pytest.mark.slow
def test_zero_shot_freezes_rowless_embeddings(facts_path, tmp_path):
    rowless_settings = {"Rowless__width": 8, "Rowless__aggregation": "explicit", "BATCH_SIZE": 8, "TRAIN_STEPS": 1}
    source = train_model("rowless rowless_pairs", tmp_path / "source", FACTS=facts_path, **rowless_settings)
    settings, directory = SMALL_SETTINGS | {"FACTS": facts_path, "TRAIN_STEPS": 2}, tmp_path / "run"
    arguments = build_train_arguments("path_rnn zero_shot", directory, **settings)
    assert "set INITIAL_CHECKPOINT_PATH" in get_error_message(*arguments)
    arguments = build_train_arguments("path_rnn", directory, **settings, Holdout__test=0.9)
    assert "set PathRnn.zero_shot=True" in get_error_message(*arguments)

    train_model("path_rnn zero_shot", directory, **settings, INITIAL_CHECKPOINT_PATH=source)
    checkpoints = {RowlessConfig: Checkpoint.open(source), PathRnnConfig: Checkpoint.open(directory)}
    source_weights, weights = (c.read_weights(c.parse_config(cls), create_mesh(1)) for cls, c in checkpoints.items())
    column_id = load_matrix_names(checkpoints[RowlessConfig]).columns.index(("born in", True, "")) + 1
    vector = np.asarray(source_weights["columns/table/embedding"])[column_id]
    actual = np.asarray(weights["relations/embedding"])[5]
    np.testing.assert_allclose(actual, vector / np.linalg.norm(vector), atol=1e-6)
    assert "targets/embedding" not in weights


@pytest.mark.slow
def test_precomputed_paths_support_training_prediction_and_evaluation(real_data, tmp_path):
    directories = real_data / "chains_of_reasoning/data_small_input.tar.xz/data_small_input/*"
    pairs = read_precomputed_pairs(positives := directories / "positive_matrix.tsv.translated")
    assert [pair.is_true for pair in pairs] == [True, True, False, False]
    assert Step("/location/location/contains", True, "/m/0r_48") in [path[0] for pair in pairs for path in pair.paths]
    settings = SMALL_SETTINGS | {"TRAIN_STEPS": 2, "BATCH_SIZE": 4}
    model = train_model("path_rnn", tmp_path / "run", QUESTIONS=f"'{positives}'", **settings)
    predictions = run_tome("predict", model, "--data", directories / "dev_matrix.tsv.translated")["predictions"]
    assert [record["tail"] in record["facts"][0]["path"][-1].values() for record in predictions] == [True, True]
    assert run_tome("eval", model, "--task=fact_ranking", "--data", positives)["pairs"] == 4
