"""Times the commands of ReadTwice, DOCENT and the sample memory on a small and a large input."""

import importlib.util
import json
import lzma
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.commands import run_tome_subprocess
from benchmarks.growth_timing import (
    MAX_GROWTH_RATIO,
    Operations,
    create_command_operation,
    create_growth_cases,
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
from benchmarks.quality.readtwice import write_two_hop_questions
from benchmarks.quality.runner import build_gin_file_flags, build_gin_flags

_QA_MODEL, _QUESTION = "distilbert/distilbert-base-cased-distilled-squad", "Who is the ward of John Girdlestone?"
_TINY_SETTINGS: dict[str, Any] = {"WARM_START": "None", "TRAIN_STEPS": 10, "Optimizer.factors": {}}


def measure_book_question(inputs: BenchmarkInputs) -> Measurements:
    """Times `tome ask` on a novel and on its first tenth. The baseline runs the same encoder once on that tenth."""
    if (
        inputs.data_directory is None
        or not (novel := inputs.data_directory / "narrativeqa/stories/13152.txt.xz").exists()
    ):
        raise MissingDependencyError("needs --data, a directory with narrativeqa/stories/13152.txt.xz")
    if not importlib.util.find_spec("transformers"):
        raise MissingDependencyError("needs the `oracles` extra")
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as temporary_directory:
        run, tenth, text = (
            Path(temporary_directory, "run"),
            Path(temporary_directory, "tenth.txt"),
            lzma.decompress(novel.read_bytes()).decode(),
        )
        tenth.write_text(text[: len(text) // 10])
        settings = {
            "QUESTIONS": write_two_hop_questions(Path(temporary_directory, "riddles.jsonl"), 4, 0),
            "MODEL_DIR": run,
            "TRAIN_STEPS": 1,
        }
        run_tome_subprocess("train", *build_gin_file_flags("memories/readtwice_cpu"), *build_gin_flags(settings))
        small, large = (run_tome_subprocess("ask", run, _QUESTION, "--document", file) for file in (tenth, novel))
        segmented = run_tome_subprocess("ask", run, _QUESTION, "--document", novel, "--segments", 16)
    return {
        "words": Measurement(len(text.split())),
        "a tenth": Measurement(small.seconds, "s"),
        "all": Measurement(large.seconds, "s"),
        "--segments 16": Measurement(segmented.seconds, "s"),
        "growth of time": Measurement(large.seconds / small.seconds, "x", at_most=MAX_GROWTH_RATIO),
        "peak memory": Measurement(large.peak_bytes / 1e6, "MB"),
        "growth of memory": Measurement(large.peak_bytes / small.peak_bytes, "x", at_most=1.5),
        **compare_with_baseline(
            "transformers, one read", _time_transformers_baseline(text[: len(text) // 10]), small.seconds, unit="s"
        ),
    }


def _time_transformers_baseline(text: str) -> float:
    """Returns the seconds to encode `text` once. Like tome's time, it includes imports and model loading."""
    start = time.perf_counter()
    import torch
    import transformers

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(_QA_MODEL).eval()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_QA_MODEL)
    question, ids = tokenizer.encode(_QUESTION), tokenizer.encode(text, add_special_tokens=False)
    text_length = 159 - len(question)
    segments = [
        [*question, *ids[offset : offset + text_length], question[-1]]
        for offset in range(0, len(ids) - text_length, text_length)
    ]
    with torch.no_grad():
        for batch in torch.tensor(segments).split(8):
            model(batch)
    return time.perf_counter() - start


def generate_readtwice_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 50 questions, and on a document of `size` times 2,000 words."""
    questions_file = write_two_hop_questions(output_directory / "riddles.jsonl", 50 * size, 0)
    (text := output_directory / "book.txt").write_text(
        " ".join(json.loads(line)["text"] for line in questions_file.read_text().splitlines())
    )
    yield create_command_operation(
        "train",
        *build_gin_file_flags("memories/readtwice_tiny"),
        *build_gin_flags(_TINY_SETTINGS | {"QUESTIONS": questions_file, "MODEL_DIR": output_directory / "run"}),
    )
    yield create_command_operation("eval", output_directory / "run", "--task", "document_qa", "--data", questions_file)
    yield create_command_operation(
        "predict", output_directory / "run", "--data", questions_file, "--out", output_directory / "predicted.jsonl"
    )
    yield create_command_operation("ask", output_directory / "run", "Where?", "--document", text)


def generate_docent_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 1,600 entities with two tags each."""
    articles, corpus = write_articles(output_directory, size), output_directory / "corpus"
    records = [record | {"title": record["id"]} for record in map(json.loads, articles.read_text().splitlines())]
    tagged = ({"entity": r["title"], "tag": m["entity"].split()[0]} for r in records for m in r["mentions"][:2])
    tags, texts = (
        write_records(output_directory / "tags.jsonl", tagged),
        write_records(output_directory / "texts.jsonl", records),
    )
    questions_file = write_records(output_directory / "asked.jsonl", ({"question": r["text"][:60]} for r in records))
    yield create_command_operation(
        "prepare", texts, "--tokenizer", run / "phase1/tokenizer.json", "--workers", 1, "--out", corpus
    )
    gin, settings = build_gin_file_flags("memories/docent_cpu", "sizes/tiny"), _TINY_SETTINGS | {"CORPUS": corpus}
    yield create_command_operation(
        "train", *gin, *build_gin_flags(settings | {"MODEL_DIR": output_directory / "first"})
    )
    settings |= {
        "MODEL_DIR": output_directory / "run",
        "INITIAL_CHECKPOINT_PATH": output_directory / "first",
        "QUESTIONS": tags,
    }
    yield create_command_operation(
        "train", *gin, *build_gin_file_flags("memories/docent_tags"), *build_gin_flags(settings), label="tags"
    )
    yield create_command_operation("eval", output_directory / "run", "--task", "tag_prediction", "--data", tags)
    yield create_command_operation(
        "predict", output_directory / "run", "--data", questions_file, "--out", output_directory / "predicted.jsonl"
    )
    yield create_command_operation("ask", output_directory / "run", "a teacher")
    yield create_command_operation(
        "memory", "build", output_directory / "run", "--corpus", corpus, "--out", output_directory / "memory"
    )


def generate_sample_memory_operations(run: Path, output_directory: Path, size: int) -> Operations:
    """Yields operations on `size` times 300 samples or inputs."""
    questions = [json.loads(line)["question"] for line in (run / "data/questions.jsonl").read_text().splitlines()]
    texts = random.Random(0).sample(questions, 300 * size)
    pairs = [{"source": text, "target": f"[IN:{text.split()[0].upper()} {text} ]"} for text in texts]
    large_file, small_file = (
        write_records(output_directory / "many.jsonl", pairs),
        write_records(output_directory / "few.jsonl", pairs[:300]),
    )
    for variant, extra_files in {"memory": (), "appended": ("memories/samples_appended",)}.items():
        gin = build_gin_file_flags("memories/samples_cpu", "sizes/tiny", *extra_files)
        for name, data in {"few": small_file, "many": large_file}.items():
            settings = _TINY_SETTINGS | {
                "QUESTIONS": data,
                "MODEL_DIR": output_directory / variant / name,
                "SampleMemory.symbols": 16,
            }
            yield create_command_operation("train", *gin, *build_gin_flags(settings), label=f"{variant}, {name}")
        yield create_command_operation(
            "eval",
            output_directory / variant / "few",
            "--task",
            "semantic_parsing",
            "--data",
            large_file,
            label=f"{variant}, by inputs",
        )
        yield create_command_operation(
            "predict",
            output_directory / variant / "many",
            "--data",
            small_file,
            "--out",
            output_directory / f"{variant}.jsonl",
            label=f"{variant}, by samples",
        )


def list_cases() -> dict[str, BenchmarkCase]:
    workloads = {
        "readtwice": generate_readtwice_operations,
        "docent": generate_docent_operations,
        "samples": generate_sample_memory_operations,
    }
    return {"book": measure_book_question} | create_growth_cases(workloads)
