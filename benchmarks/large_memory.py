"""Times the memory commands on a large table with the paper's widths, each in a separate process.

python -m benchmarks.large_memory DIRECTORY [--rows N] [--json]

The rows are synthetic. DIRECTORY needs 4 kB per row: 1.3 kB for the table, and the rest for one export at a time.
"""

import argparse
import dataclasses
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import tome
from benchmarks.commands import call_in_subprocess, run_tome_subprocess
from tome.jobs.synthetic_corpus import SyntheticCorpus
from tome.memory import writer
from tome.memory.shard import RowBatch

MAX_SECONDS = {"info": 1.0, "remove": 2.0, "add, with the model loaded": 2.0}
MAX_EXPORT_BYTES = 1e9


def run_command(*arguments: object) -> dict[str, Any]:
    return run_tome_subprocess(*arguments)._asdict()


def create_memory(directory: Path, rows: int) -> None:
    """Builds a small real memory and repeats its rows, with new document IDs and random vectors, up to `rows`."""
    articles = directory / "articles.jsonl"
    articles.write_text(
        "".join(json.dumps(article) + "\n" for article in SyntheticCorpus(0).generate_batch(200).articles)
    )
    settings = ("Reader.key_width=128", "Reader.name_width=0", "Reader.value_width=512", "phase2/TRAIN_STEPS=0")
    flags = ("--gin_file=recipes/smoke.gin", *(f"--gin.{setting}" for setting in settings))
    run_command("run", *flags, "--corpus", articles, "--out", directory / "run")
    seed, rng = tome.Memory.open(directory / "run"), np.random.default_rng(0)
    (chunk,) = seed.iterate_batches(seed.live_rows())
    pool = rng.standard_normal((2 * len(seed), 512), np.float32).astype(chunk.values.dtype)

    def generate_chunks() -> Iterator[RowBatch]:
        for start_row in range(0, rows, len(seed)):
            count = min(len(seed), rows - start_row)
            ids = pc.binary_join_element_wise(chunk.passages["document"], pa.scalar(str(start_row)), " ")
            keys, values = (pool[rng.integers(len(pool), size=count), :width] for width in (128, 512))
            columns = (column[:count] for column in (chunk.entity, chunk.group, chunk.passage, chunk.mention))
            yield RowBatch._make([keys, values, *columns, chunk.passages.set_column(0, "document", ids)])

    writer.create_memory(
        directory / "memory", dataclasses.replace(seed.manifest, corpus=None), seed, generate_chunks(), rows
    )


def time_warm_add(memory: Path, article: Path) -> float:
    """Returns the seconds to add `article`, after a first addition has loaded and compiled the encoder."""
    opened_memory = tome.Memory.open(memory)
    opened_memory.add(SyntheticCorpus(2).generate_batch(1).articles[0])
    start = time.perf_counter()
    opened_memory.add(article)
    return time.perf_counter() - start


def measure_commands(directory: Path, rows: int) -> dict[str, dict[str, Any]]:
    memory, article = directory / "memory", directory / "article.jsonl"
    directory.mkdir(parents=True, exist_ok=True)
    if not (memory / "manifest.json").exists():
        call_in_subprocess(create_memory, directory, rows)
    article.write_text(json.dumps(SyntheticCorpus(1).generate_batch(1).articles[0]))
    stored = tome.Memory.open(memory)
    document = stored.row(stored.live_rows()[len(stored) // 2]).document

    results = {"info": run_command("memory", "info", memory)}
    results["remove"] = run_command("memory", "remove", memory, "--document", document)
    results["add, with the model loaded"] = {"seconds": call_in_subprocess(time_warm_add, memory, article)}
    article.write_text(json.dumps(SyntheticCorpus(3).generate_batch(1).articles[0]))
    results["add"] = run_command("memory", "add", memory, article)
    results["compact"] = run_command("memory", "compact", memory)
    for export_format in ("parquet", "safetensors", "faiss", "original"):
        results[f"export {export_format}"] = run_command(
            "memory", "export", memory, "--format", export_format, "--out", directory / "out/x"
        )
        shutil.rmtree(directory / "out")
    results["compress"] = run_command("memory", "compress", memory, "--values", "int4", "--out", directory / "out")
    shutil.rmtree(directory / "out")

    for name, result in results.items():
        if name in MAX_SECONDS:
            result["meets_target"] = result["seconds"] < MAX_SECONDS[name]
        if name.startswith("export"):
            result["meets_target"] = result["peak_bytes"] < MAX_EXPORT_BYTES
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = measure_commands(args.directory, args.rows)
    if args.json:
        print(json.dumps({"rows": len(tome.Memory.open(args.directory / "memory")), "results": results}))
        return
    for name, result in results.items():
        peak = f"{result['peak_bytes'] / 1e6:6.0f} MB" if "peak_bytes" in result else ""
        verdict = {True: "meets its target", False: "MISSES its target", None: ""}[result.get("meets_target")]
        print(f"{name:28}{result['seconds']:8.2f} s  {peak:9}  {verdict}")


if __name__ == "__main__":
    main()
