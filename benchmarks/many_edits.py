"""Times one-document edits of a growing memory, with a stub encoder of the paper's widths.

python -m benchmarks.many_edits DIRECTORY [--edits N] [--json]

Of every ten edits, eight add a document, one replaces a document and one removes a document.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tome.corpus import Passages, prepare
from tome.memory import Memory, RowEncoder, edit
from tome.memory.build import write_memory

KEY_WIDTH, VALUE_WIDTH = 128, 512


def encode_mentions(passages: Passages) -> tuple[np.ndarray, np.ndarray]:
    shape = np.count_nonzero(passages.entity), KEY_WIDTH + VALUE_WIDTH
    vectors = np.random.default_rng(passages.entity.sum()).standard_normal(shape, np.float32)
    return vectors[:, :KEY_WIDTH], vectors[:, KEY_WIDTH:]


def write_document(path: Path, document_id: int, version: int) -> Path:
    person, town = f"Person {version}", f"Town {version % 100}"
    text = f"{person} moved in the year {version} to {town}"
    mentions = [
        {"start": text.index(name), "end": text.index(name) + len(name), "entity": name} for name in (person, town)
    ]
    path.write_text(json.dumps({"id": str(document_id), "text": text, "mentions": mentions}))
    return path


def measure_edits(directory: Path, edit_count: int) -> Iterator[dict[str, Any]]:
    """Yields statistics after 100, 1,000, 10,000 and `edit_count` edits, each for the edits since the previous."""
    directory.mkdir(parents=True)
    path, location = directory / "document.jsonl", directory / "memory"
    corpus = prepare([write_document(path, 0, 0)], directory / "corpus")
    write_memory(location, corpus, RowEncoder(encode_mentions, KEY_WIDTH, VALUE_WIDTH, b"stub"))
    seconds, cpu_seconds, file_counts = [], [], []
    for index in range(1, edit_count + 1):
        write_document(path, index // 2 // 10 * 10 + 1 if index % 10 == 9 else index, index)
        start, cpu_start = time.perf_counter(), time.process_time()
        with edit.open_for_editing(location) as memory:
            if index % 10:
                edit.add_rows(memory, [path], encode_mentions)
            else:
                edit.remove_rows(memory, [str(index - 8)])
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
        file_counts.append(len(memory.directory.list_names()))
        if index in (100, 1_000, 10_000, edit_count):
            yield {
                "edits": index,
                "mean_ms": round(1000 * float(np.mean(seconds)), 1),
                "mean_cpu_ms": round(1000 * float(np.mean(cpu_seconds)), 1),
                "max_ms": round(1000 * max(seconds), 1),
                "max_files": max(file_counts),
                "rows": len(Memory.open(location)),
            }
            seconds, cpu_seconds, file_counts = [], [], []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="a new directory")
    parser.add_argument("--edits", type=int, default=10_000)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = measure_edits(args.directory, args.edits)
    if args.json:
        print(json.dumps({"results": list(results)}))
    else:
        for result in results:
            print(", ".join(f"{name} {value:,}" for name, value in result.items()), flush=True)


if __name__ == "__main__":
    main()
