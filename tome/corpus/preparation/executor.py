"""The interface through which `prepare` runs its passes over the text, and the multiprocess implementation."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from tome.corpus.config import Preparation
from tome.corpus.preparation.extraction import DocumentBatch, batch_items, extract_batch
from tome.corpus.preparation.tokenization import PassageBatch
from tome.corpus.preparation.workers import WorkerPool
from tome.corpus.sources.entries import Spool
from tome.corpus.sources.inputs import Source, read_items
from tome.progress import create_progress_bar, track_progress
from tome.text.tokenizer import Tokenizer

Batch = DocumentBatch | PassageBatch
DocumentBatches = Sequence[DocumentBatch]
Statistics = tuple[Iterable[pa.Table], DocumentBatches]


class Executor(Protocol):
    def map_tasks[Result](self, name: str, function: Callable[..., Result], tasks: Sequence[tuple]) -> Iterable[Result]:
        """Returns `function(*task)` for each of `tasks`, in order. A task may run repeatedly and on another machine."""

    def extract_documents(
        self, sources: Sequence[Source], total_bytes: int, preparation: Preparation, tokenizer: Tokenizer | None
    ) -> DocumentBatches:
        """Runs `extract_batch` on every batch of `sources` and returns the results in input order."""

    def collect_statistics(self, batches: DocumentBatches, sample: DocumentBatches) -> Statistics:
        """Returns tables that sum to the usage counts of `batches`, and `sample` with its documents stored locally."""

    def fetch_files[T: Batch](self, batches: Sequence[T], *suffixes: str) -> Sequence[T]:
        """Returns `batches` with their files that end in one of `suffixes` available on this machine."""


@dataclass(frozen=True)
class LocalExecutor:
    pool: WorkerPool
    scratch_directory: Path

    def map_tasks[Result](self, name: str, function: Callable[..., Result], tasks: Sequence[tuple]) -> Iterator[Result]:
        yield from create_progress_bar(name, len(tasks), "task", iterable=self.pool.map_tasks(function, tasks))

    def extract_documents(
        self, sources: Sequence[Source], total_bytes: int, preparation: Preparation, tokenizer: Tokenizer | None
    ) -> DocumentBatches:
        """Decompresses `sources` in threads, since decompression releases the GIL, and extracts in worker processes."""
        stop_event = threading.Event()

        def read_source(index: int) -> list[DocumentBatch]:
            source, stem = sources[index], f"{self.scratch_directory}/{index}"
            all_items = read_items(source, tokenizer, bar.update, namespaces=preparation.namespaces)
            items = takewhile(lambda _: not stop_event.is_set(), all_items)
            file = None if isinstance(source, Spool) else source  # spooled entries carry their own provenance
            tasks = ((batch, file, f"{stem}-{i}", preparation) for i, batch in enumerate(batch_items(items)))
            return list(self.pool.map_tasks(extract_batch, tasks))

        with create_progress_bar("Reading", total_bytes, "B", unit_scale=True) as bar:
            if self.pool.worker_count == 1:
                return [batch for index in range(len(sources)) for batch in read_source(index)]
            with ThreadPoolExecutor(max(1, self.pool.worker_count // 2)) as threads:
                try:
                    return [batch for batches in threads.map(read_source, range(len(sources))) for batch in batches]
                finally:
                    stop_event.set()

    def collect_statistics(self, batches: DocumentBatches, sample: DocumentBatches) -> Statistics:
        return (batch.load_usage() for batch in track_progress(batches, "Counting anchors", "batch")), sample

    def fetch_files[T: Batch](self, batches: Sequence[T], *suffixes: str) -> Sequence[T]:
        return batches
