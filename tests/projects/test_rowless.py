from dataclasses import replace

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

from tests.commands import get_error_message, run_tome, write_jsonl
from tests.projects.reasoning.synthetic_data import (
    PEOPLE,
    TEST_FACTS,
    TOWNS,
    TRAIN_FACTS,
    build_train_arguments,
    train_model,
    write_facts,
)
from tome import Memory
from tome.jobs.training.stage import Stage
from tome.models.weights import get_flat_weights
from tome.projects.reasoning.facts import Fact, read_facts
from tome.projects.rowless.dataset import RowlessDataset, find_held_out_rows
from tome.projects.rowless.matrix import get_fact_cells
from tome.projects.rowless.metrics import score_facts
from tome.projects.rowless.model import RowlessConfig
from tome.tasks.holdout import Holdout

pytestmark = pytest.mark.devices(2)

SMALL_SETTINGS = {"Rowless__width": 8, "Rowless__evidence": 4, "BATCH_SIZE": 64, "Optimizer__learning_rate": 0.05}
CONFIG = RowlessConfig(width=4, evidence=3, negative_columns=5, negative_rows=2, composes=False, least_count=1)
HOLDOUT = Holdout(0.1, 0.3)


@pytest.fixture(scope="module")
def facts_path(tmp_path_factory):
    return write_facts(tmp_path_factory.mktemp("facts") / "facts.tsv", TRAIN_FACTS)


def create_dataset(facts_path, holdout=HOLDOUT, **settings):
    config = replace(CONFIG, **settings)
    return RowlessDataset(Stage(config, facts=str(facts_path), holdout=holdout), config)


def compute_reference_row_vector(aggregation, weights, row_id, evidence, query):
    if aggregation == "explicit":
        return weights["rows/embedding"][row_id]
    if aggregation == "attention":
        keys, values = (weights[f"{name}/table/embedding"][evidence] for name in ("keys", "values"))
        return scipy.special.softmax(keys @ query) @ values
    vectors = weights["columns/table/embedding"][evidence]
    best_vector = vectors[(vectors @ query).argmax()]
    return {"mean_pool": vectors.mean(0), "max_pool": vectors.max(0), "max_relation": best_vector}[aggregation]


@pytest.mark.parametrize("aggregation", ["explicit", "mean_pool", "max_pool", "max_relation", "attention"])
def test_scores_and_losses_match_reference(facts_path, aggregation):
    dataset = create_dataset(facts_path, aggregation=aggregation)
    batch = dataset.build_split("train").get_batch(np.arange(6), 0)

    def apply_model(batch):
        model = dataset.config.build_model(nnx.Rngs(0))
        return model(batch.rows, batch.columns), model.compute_losses(batch, None, None).losses, get_flat_weights(model)

    (scores, support), losses, weights = jax.device_get(jax.jit(apply_model)(batch))
    for index, row, column in np.ndindex(scores.shape):
        evidence = batch.rows.evidence.number[index, row, batch.rows.evidence.is_valid[index, row]]
        query = weights["columns/table/embedding"][batch.columns.number[index, column]]
        if len(evidence):
            vector = compute_reference_row_vector(aggregation, weights, batch.rows.number[index, row], evidence, query)
            assert scores[index, row, column] == pytest.approx(vector @ query, abs=1e-6)
    np.testing.assert_allclose(support.sum(2), scores * (aggregation != "explicit"), atol=1e-6)
    margins = np.exp(np.c_[scores[:, 0, 1:], scores[:, 1:, 0]] - scores[:, :1, 0]) * batch.is_negative
    assert losses["bpr"].total == pytest.approx(np.log1p(margins).sum(), rel=1e-5)
    assert losses["softmax"].total == pytest.approx(np.log1p(margins.sum(1)).sum(), rel=1e-5)


@pytest.mark.parametrize(
    "settings", [{"aggregation": "explicit"}, {"aggregation": "max_pool"}, {}, {"own_queries": True}], ids=str
)
def test_compute_scores_equals_the_training_scores(facts_path, settings):
    dataset = create_dataset(facts_path, **settings)
    batch = dataset.build_split("train").get_batch(np.arange(6), 0)
    rows, columns = jax.tree.map(lambda x: x[:, 0], batch.rows), jax.tree.map(lambda x: x[0], batch.columns)
    rows.evidence.is_valid[0] = False

    def compute_both(rows, columns):
        model = dataset.config.build_model(nnx.Rngs(0))
        return model.compute_scores(model.encode_rows(rows), model.encode_columns(columns)), model(rows, columns).score

    np.testing.assert_allclose(*jax.jit(compute_both)(rows, columns), atol=1e-6)


@pytest.mark.parametrize("rows", ["entities", "pairs"])
def test_batch_excludes_target_evidence_held_out_rows_and_false_negatives(facts_path, rows):
    dataset = create_dataset(facts_path, rows=rows, aggregation="explicit", evidence=99)
    batch, names = dataset.build_split("train").get_batch(np.arange(400), 1), dataset.names
    assert not (batch.rows.evidence.number[:, 0] == batch.columns.number[:, :1]).any()
    assert batch.rows.number.all() and not find_held_out_rows(names.rows, HOLDOUT).any()
    is_observed = (batch.rows.evidence.number[:, 0, None] == batch.columns.number[:, 1:, None]).any(-1)
    assert is_observed.any() and not (is_observed & batch.is_negative[:, :5]).any()
    cells = {cell for fact in TRAIN_FACTS for cell in get_fact_cells(fact, dataset.config)}
    positives = zip(batch.rows.number[:, 0], batch.columns.number[:, 0], strict=True)
    assert {(names.rows[row - 1], names.columns[column - 1]) for row, column in positives} <= cells


def test_hides_pair_masks_evidence_with_the_target_entity(tmp_path):
    parallel_facts = [(head, "knows", tail) for head, _, tail in TRAIN_FACTS[::2]]
    path = write_facts(tmp_path / "facts.tsv", TRAIN_FACTS + parallel_facts)
    datasets = (create_dataset(path, composes=True, hides_pair=hides_pair) for hides_pair in (False, True))
    unmasked, masked = (dataset.build_split("train").get_batch(np.arange(100), 0) for dataset in datasets)
    evidence = unmasked.rows.evidence
    has_target = evidence.entity == unmasked.columns.entity[:, :1, None]
    assert has_target.any() and (evidence.is_valid & ~has_target).any()
    np.testing.assert_array_equal(masked.rows.evidence.is_valid, evidence.is_valid & ~has_target)


def test_score_facts_filters_true_facts_and_counts_unrankable_cells(tmp_path):
    matrix = create_dataset(write_facts(tmp_path / "facts.tsv", ["arx", "bry", "brz", "crw"]), Holdout()).matrix

    def score_cells(rows, columns):
        return np.array([[-"xyzwabc".index(matrix.columns[column].other) for column in columns]] * len(rows), float)

    facts = {Fact("a", "r", "z"): True, Fact("new", "r", "new"): True}
    metrics = score_facts(score_cells, matrix, facts, bool).metrics
    assert (metrics["mrr"], metrics["coverage"]) == pytest.approx(((1 / 2 + 1) / 4, 1 / 2))


def test_predictor_completes_unseen_rows_with_evidence(facts_path, tmp_path):
    settings = SMALL_SETTINGS | {"TRAIN_STEPS": 120, "Holdout__test": 0.3, "Rowless__negative_columns": 8}
    model = train_model("rowless", tmp_path / "run", FACTS=facts_path, **settings)
    test_path = write_facts(tmp_path / "test.tsv", TEST_FACTS)
    scores = run_tome("eval", model, "--task=fact_ranking", "--data", test_path)
    assert scores["mrr_unseen_rows"] > 1.5 * scores["chance_mrr_unseen_rows"] > 0
    assert run_tome("eval", model, "--task=entity_typing", "--data", test_path)["map"] > 0.9

    new_facts = write_facts(tmp_path / "new.tsv", [("Newcomer", "born in", "Town6")])
    queries = write_facts(tmp_path / "queries.tsv", [("Newcomer", "citizen of", "?"), ("Nobody",)])
    arguments = ("predict", model, "--facts", new_facts, "--data", queries)
    completed, unknown = run_tome(*arguments)["predictions"]
    best = completed["facts"][0]
    assert (best["tail"], best["evidence"][0]["tail"], best["probability"] > 0.8) == (TOWNS["Town6"], "Town6", True)
    assert read_facts(write_jsonl(tmp_path / "best.jsonl", [best])) == [("Newcomer", "citizen of", best["tail"])]
    assert unknown["facts"] == [] and "exists for 'Nobody'" in unknown["warning"]
    write_facts(queries, [("A", "citizen", "")])
    assert "Did you mean 'citizen of'" in get_error_message(*arguments)


@pytest.mark.slow
def test_lstm_encodes_unseen_patterns(tmp_path):
    relations, adverbs, facts = ["born in", "works in"], ["once", "now", "also"], []
    for index, (person, town) in enumerate(PEOPLE.items()):
        relation = relations[index % 2]
        facts += [(person, relation, town), (person, f"[X] {adverbs[index % 3]} {relation} [Y]", town, 2)]
    settings = {"FACTS": write_facts(tmp_path / "facts.tsv", facts), "TRAIN_STEPS": 40, "Rowless__pattern_words": 6}
    model = train_model("rowless rowless_pairs rowless_lstm", tmp_path / "run", **settings, **SMALL_SETTINGS)
    patterns = [("A", "$ARG1 works in $ARG2", "B"), ("C", "[XXX]:born:in:[YYY]", "D")]
    queries = write_facts(tmp_path / "queries.tsv", ["A?B", "C?D"])
    result = run_tome("predict", model, "--facts", write_facts(tmp_path / "new.tsv", patterns), "--data", queries)
    assert [prediction["facts"][0]["relation"] for prediction in result["predictions"]] == ["works in", "born in"]


@pytest.mark.slow
def test_memory_rows_serve_as_evidence_and_report_their_passages(smoke_run, tmp_path):
    memory = Memory.open(smoke_run)
    names = list(dict.fromkeys(memory.row(row).entity for row in memory.live_rows()))[:16]
    types = [(name, "type", f"kind{index % 2}") for index, name in enumerate(names)]
    path = write_facts(tmp_path / "types.tsv", [(name, entity_type, 1) for name, _, entity_type in types])
    settings = {"FACTS": path, "MEMORY": smoke_run, "TRAIN_STEPS": 60, "Rowless__negative_columns": 4, **SMALL_SETTINGS}
    model = train_model("rowless", tmp_path / "run", **settings)
    predictions = run_tome("predict", model, "--data", write_facts(tmp_path / "queries.tsv", types))["predictions"]
    facts = [prediction["facts"][0] for prediction in predictions]
    evidence = [(fact["head"], row) for fact in facts for row in fact["evidence"]]
    assert evidence
    assert all(row["entity"] == name and row["text"] == memory.row(row["row"]).text for name, row in evidence)
    assert np.mean([fact["probability"] > 0.5 for fact in facts]) > 0.75
    arguments = build_train_arguments("rowless rowless_pairs", tmp_path / "other", **settings)
    assert "incompatible with Rowless.rows='pairs'" in get_error_message(*arguments)
