"""The functions that Beam workers run. Task arguments, results and errors are passed as files in shared storage."""

import contextlib
import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tome.catalog.builder import sum_usage_tables
from tome.corpus.config import Preparation
from tome.corpus.preparation.extraction import DocumentBatch, batch_items, extract_batch
from tome.corpus.preparation.scratch import BEAM_DIRECTORY, deserialize_value, load_bytes, serialize_value, spill_bytes
from tome.corpus.sources.discovery import InputFile
from tome.corpus.sources.inputs import read_items
from tome.errors import TomeError
from tome.text.backend import disable_tokenizer_parallelism
from tome.text.phrases import hash_names
from tome.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Step:
    """The files of one pipeline step, named `{prefix}-{task key}` with the suffix `.task`, `.result` or `.error`."""

    prefix: str
    is_retried: bool  # whether the runner retries a failed task

    @property
    def name(self) -> str:
        return self.prefix.rpartition("/")[2]

    def load_arguments(self, key: str, value_type: Any) -> Any:
        try:
            return deserialize_value(load_bytes(f"{self.prefix}-{key}.task"), value_type)
        except FileNotFoundError:
            directory = self.prefix.rpartition(f"/{BEAM_DIRECTORY}/")[0]
            raise TomeError(f"A Beam worker cannot access {directory}; --out must be on shared storage.") from None

    def save_result(self, key: str, result: Any) -> None:
        spill_bytes(f"{self.prefix}-{key}.result", serialize_value(result))

    @contextlib.contextmanager
    def report_errors(self, key: str) -> Iterator[None]:
        """Writes the message of a `TomeError` to the error file of `key`, because runners wrap or drop exceptions."""
        try:
            yield
        except TomeError as error:
            spill_bytes(f"{self.prefix}-{key}.error", str(error).encode(errors="replace"))
            if self.is_retried:  # a read error may be transient; the local runner would only print a traceback
                raise


def format_task_key(index: int) -> str:
    """Zero-pads `index` so that keys sort in numeric order."""
    return f"{index:07}"


def list_task_keys(count: int) -> list[str]:
    return list(map(format_task_key, range(count)))


@functools.cache
def get_signature_types(function: Callable) -> tuple[Any, Any]:
    """Returns the argument tuple type and the return type of `function`, for deserializing its task files."""
    *argument_types, result_type = typing.get_type_hints(function).values()
    return tuple[*argument_types], result_type  # type: ignore[valid-type]


# Beam selects coders from the type annotations of the functions below.


def run_task(key: str, step: Step, function: Any) -> None:
    disable_tokenizer_parallelism()  # runners start one process per core
    arguments = step.load_arguments(key, get_signature_types(function)[0])
    with step.report_errors(key):
        step.save_result(key, function(*arguments))


def split_source(
    key: str, step: Step, tokenizer_url: str | None, preparation: Preparation
) -> Iterator[tuple[str, Any]]:
    source, batch_count = step.load_arguments(key, InputFile), 0
    with step.report_errors(key):
        tokenizer = Tokenizer.from_bytes(load_bytes(tokenizer_url)) if tokenizer_url else None
        for items in batch_items(read_items(source, tokenizer, namespaces=preparation.namespaces)):
            yield f"{key}-{format_task_key(batch_count)}", (items, source)
            batch_count += 1
        step.save_result(key, batch_count)


def extract_items(batch: tuple[str, Any], step: Step, preparation: Preparation) -> None:
    key, (items, source) = batch
    with step.report_errors(key):
        step.save_result(key, extract_batch(items, source, f"{step.prefix}-{key}", preparation))


def partition_usage(key: str, step: Step, partition_count: int) -> Iterator[tuple[str, bytes]]:
    usage = sum_usage_tables([step.load_arguments(key, DocumentBatch).load_usage()])
    partitions = hash_names(usage["name"].to_pylist()) % partition_count
    for partition in range(partition_count):
        yield format_task_key(partition), serialize_value(usage.filter(partitions == partition))


def sum_partition(partition: tuple[str, Iterable[bytes]], step: Step) -> None:
    key, tables = partition
    step.save_result(key, sum_usage_tables(deserialize_value(table, pa.Table) for table in tables))
