"""Benchmarks the reasoning models: core operations against baselines, and commands at two input sizes."""

import importlib.util
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from benchmarks.commands import run_tome, run_tome_subprocess
from benchmarks.growth_timing import (
    Operations,
    create_command_operation,
    create_growth_cases,
    measure_growth,
    write_articles,
    write_records,
)
from benchmarks.measurements import (
    BenchmarkCase,
    BenchmarkInputs,
    Measurement,
    Measurements,
    MissingDependencyError,
    compare_with_baseline,
)
from benchmarks.quality.graphs import write_facts
from benchmarks.quality.runner import build_gin_file_flags, build_gin_flags
from benchmarks.timing import measure_median_ms
from tome.api.training import create_training_job
from tome.jobs.training.stage import Stage
from tome.projects.kglm.model import KglmConfig
from tome.projects.path_rnn.path_search import find_paths
from tome.projects.reasoning.facts import Fact, read_facts
from tome.projects.reasoning.graph import Graph
from tome.tasks.pipeline import MapDataset
from tome.training.loop import TrainerConfig
from tome.training.step import TrainState

_SHORT_TRAINING_SETTINGS: dict[str, Any] = {"TRAIN_STEPS": 10, "Loop.eval_batches": 0}


def _require_file_and_module(inputs: BenchmarkInputs, file: str, baseline: str, extra: str) -> Path:
    if (
        inputs.data_directory is None
        or not (inputs.data_directory / file).exists()
        or not importlib.util.find_spec(baseline)
    ):
        raise MissingDependencyError(f"needs --data, a directory with {file}, and the `{extra}` extra")
    return inputs.data_directory / file


def measure_path_search(name: str, pair_count: int, inputs: BenchmarkInputs) -> Measurements:
    """Times the exhaustive search for paths of up to three edges, and the bounded search that training uses."""
    facts = read_facts(_require_file_and_module(inputs, f"{name}/train.txt.xz", "igraph", "benchmarks"))
    import igraph

    graph = Graph(facts)
    head, _, tail = graph.encode_facts(
        random.Random(0).sample([fact for fact in facts if fact.head != fact.tail], pair_count)
    )
    find_pair_paths = partial(find_paths, graph, head, np.full(pair_count, -1), tail, max_length=3)
    joined, edges = np.unique(np.c_[graph.source, graph.target], axis=0, return_counts=True)
    baseline, start = igraph.Graph(len(graph.entities), joined.tolist(), directed=True), time.perf_counter()
    baseline_paths = [
        path
        for ends in zip(head.tolist(), tail.tolist(), strict=True)
        for path in baseline.get_all_simple_paths(*ends, maxlen=3)
    ]
    baseline_ms = 1000 * (time.perf_counter() - start)

    parallel = dict(zip(map(tuple, joined.tolist()), edges.tolist(), strict=True))
    expected = sum(np.prod([parallel[step] for step in zip(path, path[1:], strict=False)]) for path in baseline_paths)  # noqa: RUF007
    find_all_paths = partial(find_pair_paths, max_paths=1 << 14, max_expansions=1 << 26)
    exhaustive_ms, bounded_ms = (
        measure_median_ms(find_all_paths, 1),
        measure_median_ms(partial(find_pair_paths, max_paths=32, max_expansions=1024)),
    )
    return {
        "all paths": Measurement(exhaustive_ms, "ms"),
        "paths that differ from igraph's": Measurement(
            abs(find_all_paths().counts.sum() - expected), at_most=0, is_check=True
        ),
        **compare_with_baseline("igraph", baseline_ms, exhaustive_ms, at_least=2),
        "as in training": Measurement(1000 * pair_count / bounded_ms, "pairs/s"),
    }


def measure_kglm_step(inputs: BenchmarkInputs) -> Measurements:
    """Times train steps at the size of `kglm_cpu.gin`. The baseline is the model without a graph in PyTorch."""
    text = _require_file_and_module(inputs, "redocred/dev_revised.json.xz", "torch", "oracles")
    sizes: dict[str, Any] = {"layers": 1, "width": 256, "word_width": 128, "entity_width": 64, "small_width": 48}

    def time_step(**settings: Any) -> tuple[float, int]:
        config, loop = KglmConfig(**sizes, tokens=112, aliases=2, **settings), TrainerConfig(batch_size=16)
        losses = dict.fromkeys(config.LOSSES[: 1 if settings else 2], 1.0)
        job = create_training_job(
            Stage(
                config, "kglm", losses, loop=loop, model_dir=str(inputs.output_directory / "none"), questions=str(text)
            )
        )
        examples = cast(MapDataset, job.trainer.train_dataset).get_batch(np.arange(16), 0)
        batch = jax.device_put(jax.tree.map(lambda x: x[None], examples))
        state, step = (
            TrainState.from_weights(job.initialize_weights(), job.stage.optimizer),
            jax.jit(job.trainer.run_step),
        )
        step_ms = measure_median_ms(lambda: step(state, batch, job.load_table(job.memory_row_ids)))
        return step_ms, cast(KglmConfig, job.config).vocabulary

    (lstm_ms, vocabulary_size), (kglm_ms, _) = time_step(graph="none"), time_step()
    return {
        "KGLM": Measurement(kglm_ms, "ms"),
        "no graph": Measurement(lstm_ms, "ms"),
        **compare_with_baseline("PyTorch", _time_torch_step(vocabulary_size), lstm_ms, at_least=2),
    }


def _time_torch_step(vocabulary_size: int) -> float:
    import torch

    table, lstm, down = torch.nn.Embedding(vocabulary_size, 128), torch.nn.LSTM(128, 256), torch.nn.Linear(256, 128)
    weights = [
        *table.parameters(),
        *lstm.parameters(),
        *down.parameters(),
        bias := torch.zeros(vocabulary_size, requires_grad=True),
    ]
    optimizer, tokens = torch.optim.AdamW(weights, fused=True), torch.randint(vocabulary_size, (113, 16))

    def run_step() -> None:
        states, _ = lstm(torch.dropout(table(tokens[:-1]), 0.4, True))
        logits = torch.nn.functional.linear(down(torch.dropout(states, 0.4, True)), table.weight, bias)
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return measure_median_ms(run_step)


def _write_table(file: Path, rows: int) -> Path:
    rng = random.Random(rows)
    lines = (f"Team {row},{rng.randrange(10**6)},{1950 + row % 70}-0{1 + row % 9}-1{row % 10}\n" for row in range(rows))
    file.write_text("Team,Score,Founded\n" + "".join(lines))
    return file


def _write_table_questions(output_directory: Path, count: int) -> Path:
    tables = [_write_table(output_directory / f"table{index}.csv", 10 + index % 20).name for index in range(count // 5)]
    questions = (
        {"question": f"What is the score of Team {index}?", "answer": 1, "table": item}
        for item in tables
        for index in range(5)
    )
    return write_records(output_directory / "questions.jsonl", questions)


def measure_table_question(inputs: BenchmarkInputs) -> Measurements:
    """Times `tome ask --table`, including its startup."""
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as temporary_directory:
        output_directory = Path(temporary_directory)
        settings = _SHORT_TRAINING_SETTINGS | {
            "QUESTIONS": _write_table_questions(output_directory, 20),
            "MODEL_DIR": output_directory / "run",
        }
        run_tome_subprocess("train", *build_gin_file_flags("reasoning/programmer_cpu"), *build_gin_flags(settings))
        measurements: Measurements = {}
        for rows in (20, 10_000, 100_000):
            arguments = (
                "ask",
                output_directory / "run",
                "Which team has the top score?",
                "--table",
                _write_table(output_directory / "t.csv", rows),
            )
            _, warm = run_tome_subprocess(*arguments), run_tome_subprocess(*arguments)
            measurements |= {
                f"{rows:,} rows": Measurement(warm.seconds, "s"),
                f"{rows:,} rows, peak": Measurement(warm.peak_bytes / 1e6, "MB"),
            }
        return measurements


def generate_programmer_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 500 questions about 100 tables, and on one table of `size` times 5,000 rows."""
    questions, model = _write_table_questions(output_directory, 500 * size), output_directory / "run"
    yield create_command_operation(
        "train",
        *build_gin_file_flags("reasoning/programmer_cpu"),
        *build_gin_flags(_SHORT_TRAINING_SETTINGS | {"QUESTIONS": questions, "MODEL_DIR": model}),
    )
    yield create_command_operation("eval", model, "--task", "table_qa", "--data", questions)
    yield create_command_operation("predict", model, "--data", questions, "--out", output_directory / "predicted.jsonl")
    yield create_command_operation(
        "ask", model, "Which team is the oldest?", "--table", _write_table(output_directory / "large.csv", 5000 * size)
    )


def _write_random_facts(directory: Path, size: int, object_count: int, test_count: int) -> tuple[Path, Path]:
    """Writes `size` times 20,000 facts over 20 relations with `object_count` objects each, as train and test files."""
    rng = random.Random(0)
    facts = [
        Fact(
            f"e{rng.randrange(2000 * size)}",
            f"r{index % 20}",
            f"e{index % 20 * object_count + rng.randrange(object_count)}",
        )
        for index in range(20_000 * size)
    ]
    directory.mkdir(exist_ok=True)
    return write_facts(directory / "known.tsv", facts[test_count:]), write_facts(
        directory / "tested.tsv", facts[:test_count]
    )


def _train_rowless(directory: Path, size: int, object_count: int, test_count: int) -> list[object]:
    """Trains on `_write_random_facts`, and returns the arguments of `tome eval`."""
    train_file, _ = _write_random_facts(directory, size, object_count, test_count)
    settings = _SHORT_TRAINING_SETTINGS | {"FACTS": train_file, "MODEL_DIR": directory / "run"}
    run_tome("train", *build_gin_file_flags("reasoning/rowless"), *build_gin_flags(settings))
    return ["eval", directory / "run", "--task", "fact_ranking", "--data", directory / "tested.tsv"]


def generate_ranking_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields row-less `eval` with `size` times the queries, and with `size` times the entities at a constant degree.

    Attention relates each evidence item of a query to each candidate, so the job is a product of these three factors.
    """
    yield create_command_operation(*_train_rowless(output_directory / "queries", 1, 50, 200 * size), label="by queries")
    yield create_command_operation(
        *_train_rowless(output_directory / "entities", size, 50 * size, 500), label="by entities"
    )


def generate_dense_ranking_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields row-less `eval` with `size` times the queries, the candidates, and the evidence of each object at once."""
    yield create_command_operation(*_train_rowless(output_directory, size, 50, 500 * size))


def generate_graph_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 20,000 facts, with `size` times 500 evaluated. Each relation has 50 objects."""
    train_file, test_file = _write_random_facts(output_directory, size, 50, 500 * size)
    for name, gin in {"rowless": ["rowless"], "pairs": ["rowless", "rowless_pairs"], "path_rnn": ["path_rnn"]}.items():
        settings = _SHORT_TRAINING_SETTINGS | {"FACTS": train_file, "MODEL_DIR": output_directory / name}
        yield create_command_operation(
            "train",
            *build_gin_file_flags(*(f"reasoning/{file}" for file in gin)),
            *build_gin_flags(settings),
            label=name,
        )
        if name != "rowless":  # see `generate_ranking_operations`
            yield create_command_operation(
                "eval", output_directory / name, "--task", "fact_ranking", "--data", test_file, label=name
            )
        yield create_command_operation(
            "predict",
            output_directory / name,
            "--data",
            test_file,
            "--out",
            output_directory / f"{name}.jsonl",
            label=name,
        )


def generate_kglm_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 1,600 articles, of which a tenth is evaluated and completed."""
    articles, model = write_articles(output_directory, size), output_directory / "run"
    records = [json.loads(line) for line in articles.read_text().splitlines()]
    facts = (Fact(item["title"], "names", mention["entity"]) for item in records for mention in item["mentions"][1:3])
    settings = _SHORT_TRAINING_SETTINGS | {
        "QUESTIONS": articles,
        "FACTS": write_facts(output_directory / "facts.tsv", facts),
        "MODEL_DIR": model,
    }
    subset_file = write_records(output_directory / "subset.jsonl", records[::10])
    yield create_command_operation(
        "train", *build_gin_file_flags("reasoning/kglm_cpu", "reasoning/kglm_sentences"), *build_gin_flags(settings)
    )
    yield create_command_operation("eval", model, "--task", "language_modelling", "--data", subset_file)
    yield create_command_operation(
        "predict", model, "--data", subset_file, "--out", output_directory / "predicted.jsonl"
    )
    yield create_command_operation("ask", model, f"{records[0]['title']} was")


def list_cases() -> dict[str, BenchmarkCase]:
    component_cases: dict[str, BenchmarkCase] = {
        "paths-small": partial(measure_path_search, "nell995_v4", 512),
        "paths-large": partial(measure_path_search, "fb15k237", 64),
        "language-model": measure_kglm_step,
        "one-question": measure_table_question,
        # The number of evidence-candidate pairs grows over 100 times.
        "ranking-dense": partial(measure_growth, generate_dense_ranking_operations, max_ratio=100),
    }
    workloads = {
        "programmer": generate_programmer_operations,
        "graphs": generate_graph_operations,
        "ranking": generate_ranking_operations,
        "kglm": generate_kglm_operations,
    }
    return component_cases | create_growth_cases(workloads)
