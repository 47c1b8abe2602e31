"""Compares each Path RNN pooling method with the Path Ranking Algorithm, on the same paths and negatives."""

from pathlib import Path
from statistics import mean

from benchmarks.quality.graphs import GRAPHS, HIDES_PAIR
from benchmarks.quality.runner import ExperimentRunner, Json

_GIN_FILES = {"fb15k237": [], "nell995_v4": ["reasoning/path_rnn_small"]}
_MODELS: dict[str, tuple[list[str], Json]] = {
    **{pooling: ([], {"PathRnn.pooling": pooling}) for pooling in ("logsumexp", "average", "max", "top_k")},
    **{scorer: (["reasoning/pra"], {"PathRnn.scorer": scorer}) for scorer in ("pra", "pra_bigrams")},
}
_BASELINES = ("average", "pra")
# PRA overfits the small graph sooner than the RNN. These settings were tuned on held-out training facts.
_PRA_SETTINGS: dict[str, Json] = {
    "nell995_v4": {"Optimizer.learning_rate": 0.02, "PathRnn.path_dropout": 0.4, "TRAIN_STEPS": 300}
}


def _train_on_graph(runner: ExperimentRunner, graph: str, name: str, files: list[str], settings: Json) -> Path:
    settings = settings | {"FACTS": runner.data_directory / graph / "train.txt.xz", "Holdout.validation": 0.0}
    return runner.train_stage(f"path_rnn/{graph}/{name}", files, settings)


def evaluate_across_seeds(runner: ExperimentRunner, graph: str, name: str) -> Json:
    """Averages the compared models over five seeds on NELL, where seed variance is as large as their differences."""
    seed_count = 5 if graph == "nell995_v4" and name in ("logsumexp", *_BASELINES) else 1
    runs = [_evaluate_one_seed(runner, graph, name, seed) for seed in range(seed_count)]
    return runs[0] | {"map": mean(run["map"] for run in runs), "by_seed": [run["map"] for run in runs]}


def _evaluate_one_seed(runner: ExperimentRunner, graph: str, name: str, seed: int) -> Json:
    if name == "zero_shot":
        files = ["reasoning/rowless", "reasoning/rowless_pairs"]
        source = _train_on_graph(
            runner, graph, "relations", files, {"Rowless.aggregation": "mean_pool", "TRAIN_STEPS": 500}
        )
        extra_files = ["reasoning/zero_shot"]
        settings: Json = {"INITIAL_CHECKPOINT_PATH": source}
    else:
        extra_files, settings = _MODELS[name]
        settings = settings | (_PRA_SETTINGS.get(graph, {}) if name.startswith("pra") else {})
    settings = settings | {"PathRnn.hides_pair": HIDES_PAIR[graph], "Loop.seed": seed}
    run = _train_on_graph(
        runner, graph, f"{name}_{seed}", ["reasoning/path_rnn", *_GIN_FILES[graph], *extra_files], settings
    )
    return runner.evaluate_run(run, "fact_ranking", runner.data_directory / graph / "valid.txt.xz") | {"run": str(run)}


def measure_path_rnn(runner: ExperimentRunner) -> Json:
    graphs = {
        graph: {name: evaluate_across_seeds(runner, graph, name) for name in (*_MODELS, "zero_shot")}
        for graph in GRAPHS
    }
    logsumexp, pra = (graphs[GRAPHS[0]][name] for name in ("logsumexp", "pra"))
    meets_target = all(
        rows["logsumexp"]["map"] > rows[baseline]["map"] for rows in graphs.values() for baseline in _BASELINES
    )
    return {
        "score": logsumexp["map"],
        "baseline": pra["map"],
        "run": logsumexp["run"],
        "graphs": graphs,
        "meets_target": meets_target,
    }
