"""The driver side of running the preparation passes as Apache Beam jobs."""

import contextlib
import io
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_provision_api_pb2
from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner
from apache_beam.runners.portability.fn_api_runner.fn_runner import ExtendedProvisionInfo, FnApiRunner
from apache_beam.runners.runner import PipelineState, create_runner

from tome.corpus.config import Preparation
from tome.corpus.preparation import beam_tasks
from tome.corpus.preparation.beam_tasks import Step, format_task_key, list_task_keys, run_task
from tome.corpus.preparation.executor import Batch, DocumentBatches, Statistics
from tome.corpus.preparation.extraction import DocumentBatch, copy_selected_documents
from tome.corpus.preparation.scratch import BEAM_DIRECTORY, deserialize_value, serialize_value, spill_bytes
from tome.corpus.sources.inputs import Source
from tome.errors import TomeError
from tome.io.paths import resolve_location
from tome.storage import Directory
from tome.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BATCHES_PER_PARTITION = 128  # the usage table is summed in partitions by name hash
_MAX_PARTITION_COUNT = 256


class BeamCluster:
    """Beam pipeline options, validated on construction so that invalid `flags` fail before any output is written."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._flags = list(flags)
        try:
            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                options = PipelineOptions(self._flags).get_all_options(retain_unknown_options=True)
            runner = create_runner(options["runner"] or "DirectRunner")
        except SystemExit:  # Beam's argument parser prints its usage text before the error
            raise TomeError(f"Invalid Beam options: {stderr.getvalue().rpartition('error: ')[2].strip()}") from None
        except (ImportError, ValueError) as error:
            raise TomeError(f"Invalid Beam options: {error}") from None
        self.is_local = isinstance(runner, SwitchingDirectRunner)
        # Other runners accept options that only their job servers define.
        if self.is_local and (unknown := options.keys() - PipelineOptions([]).get_all_options().keys()):
            raise TomeError(f"Unknown option --{min(unknown)}: neither tome nor Beam's local runner defines it.")

    def create_pipeline(self) -> beam.Pipeline:
        try:
            return beam.Pipeline(_create_python_runner() if self.is_local else None, PipelineOptions(self._flags))
        except ValueError as error:
            raise TomeError(f"Invalid Beam options: {' '.join(str(error).split())}") from None

    @contextlib.contextmanager
    def open_executor(self, directory: Directory, scratch_directory: Path) -> Iterator["BeamExecutor"]:
        # Each run has its own subdirectory, because the workers of a killed driver may still be writing.
        shared_directory = directory / BEAM_DIRECTORY / uuid.uuid4().hex
        if shared_directory.is_local:
            shared_directory.path.mkdir(parents=True)
        try:
            yield BeamExecutor(self, shared_directory, scratch_directory)
        finally:
            directory.delete_entry(BEAM_DIRECTORY)


def _create_python_runner() -> FnApiRunner:
    """Returns DirectRunner's fallback runner, which avoids DirectRunner's attempt to download the Prism binary."""
    # Worker processes log to the driver's terminal, which would duplicate the exceptions that the driver reports.
    options = PipelineOptions([], default_sdk_harness_log_level="CRITICAL")
    provision = beam_provision_api_pb2.ProvisionInfo(pipeline_options=options.to_runner_api())
    return FnApiRunner(provision_info=ExtendedProvisionInfo(provision))


class BeamExecutor:
    """An `Executor` that runs each pass as a separate job, because each pass needs all results of the previous one."""

    def __init__(self, cluster: BeamCluster, shared_directory: Directory, scratch_directory: Path) -> None:
        self._cluster, self._directory, self._scratch_directory = cluster, shared_directory, scratch_directory
        self._filesystem, self._root = resolve_location(shared_directory.url)
        self._step_count = 0

    def map_tasks[Result](self, name: str, function: Callable[..., Result], tasks: Sequence[tuple]) -> Iterator[Result]:
        step = self._create_step()
        with self._run_job(name) as pipeline:
            self._distribute_tasks(pipeline, name, step, tasks) | name >> beam.Map(run_task, step, function)
        return self._load_results(step, list_task_keys(len(tasks)), beam_tasks.get_signature_types(function)[1])

    def extract_documents(
        self, sources: Sequence[Source], total_bytes: int, preparation: Preparation, tokenizer: Tokenizer | None
    ) -> DocumentBatches:
        split_step, extract_step = self._create_step(), self._create_step()
        tokenizer_url = None
        if tokenizer:
            spill_bytes(tokenizer_url := f"{self._directory}/tokenizer.json", tokenizer.to_bytes())
        with self._run_job("Reading") as pipeline:
            (
                self._distribute_tasks(pipeline, "Sources", split_step, sources)
                | "Split" >> beam.FlatMap(beam_tasks.split_source, split_step, tokenizer_url, preparation)
                | "Distribute batches" >> beam.Reshuffle()  # prevents fusion, which would give one worker a whole file
                | "Extract" >> beam.Map(beam_tasks.extract_items, extract_step, preparation)
            )
        counts = self._load_results(split_step, list_task_keys(len(sources)), int)
        keys = [f"{format_task_key(i)}-{key}" for i, count in enumerate(counts) for key in list_task_keys(count)]
        return list(self._load_results(extract_step, keys, DocumentBatch))

    def collect_statistics(self, batches: DocumentBatches, sample: DocumentBatches) -> Statistics:
        count_step, sum_step, sample_step = self._create_step(), self._create_step(), self._create_step()
        partition_count = min(1 + len(batches) // _BATCHES_PER_PARTITION, _MAX_PARTITION_COUNT)
        with self._run_job("Counting anchors") as pipeline:
            (
                self._distribute_tasks(pipeline, "Batches", count_step, batches)
                | "Count" >> beam.FlatMap(beam_tasks.partition_usage, count_step, partition_count)
                | "Group by name" >> beam.GroupByKey()
                | "Sum" >> beam.Map(beam_tasks.sum_partition, sum_step)
            )
            sample_keys = self._distribute_tasks(pipeline, "Sampled", sample_step, [*zip(sample)])
            sample_keys | "Sample" >> beam.Map(run_task, sample_step, copy_selected_documents)
        copies = list(self._load_results(sample_step, list_task_keys(len(sample)), DocumentBatch))
        usage_tables = self._load_results(sum_step, list_task_keys(partition_count), pa.Table)
        return usage_tables, self.fetch_files(copies, "documents")

    def fetch_files[T: Batch](self, batches: Sequence[T], *suffixes: str) -> Sequence[T]:
        names = [batch.stem.rpartition("/")[2] for batch in batches]
        directory = self._download_files([f"{name}.{suffix}" for name in names for suffix in suffixes])
        return [replace(batch, stem=f"{directory}/{name}") for batch, name in zip(batches, names, strict=True)]

    def _create_step(self) -> Step:
        self._step_count += 1
        return Step(f"{self._directory}/{self._step_count:02}", is_retried=not self._cluster.is_local)

    def _distribute_tasks(self, pipeline: beam.Pipeline, name: str, step: Step, tasks: Sequence) -> beam.PCollection:
        """Writes `tasks` to files and returns their keys. Inlined arguments would exceed runners' job graph limits."""
        keys = list_task_keys(len(tasks))
        paths = [f"{self._root}/{step.name}-{key}.task" for key in keys]
        self._filesystem.pipe(dict(zip(paths, map(serialize_value, tasks), strict=True)))
        return pipeline | f"List: {name}" >> beam.Create(keys, reshuffle=False) | f"Shuffle: {name}" >> beam.Reshuffle()

    def _load_results(self, step: Step, keys: Sequence[str], value_type: Any) -> Iterator[Any]:
        names = [f"{step.name}-{key}.result" for key in keys]
        directory = self._download_files(names)
        return (deserialize_value((directory / name).read_bytes(), value_type) for name in names)

    def _download_files(self, names: Sequence[str]) -> Path:
        """Returns a local directory that contains the shared files `names`, downloading them if they are remote."""
        if self._directory.is_local:
            return self._directory.path
        if names:
            self._filesystem.invalidate_cache()
            local_paths = [f"{self._scratch_directory}/{name}" for name in names]
            self._filesystem.get([f"{self._root}/{name}" for name in names], local_paths)
        return self._scratch_directory

    @contextlib.contextmanager
    def _run_job(self, name: str) -> Iterator[beam.Pipeline]:
        """Yields an empty pipeline, and runs it to completion when the block exits."""
        yield (pipeline := self._cluster.create_pipeline())
        log.info("Running Beam job: %s", name)
        try:
            state = _run_pipeline(pipeline)
        except Exception as error:  # exception types differ between runners
            self._raise_task_error()
            cause = str(error).strip().rpartition("\n")[2] or repr(error)
            raise TomeError(f"Beam job '{name}' failed: {cause}") from error
        if state != PipelineState.DONE or self._cluster.is_local:
            self._raise_task_error()
        if state != PipelineState.DONE:
            raise TomeError(f"Beam job '{name}' ended in state {state}, expected {PipelineState.DONE}.")

    def _raise_task_error(self) -> None:
        """Raises the error of the first task that failed and did not succeed on a retry, if there is one."""
        names = set(self._directory.list_names())
        errors = [name for name in names if name.endswith(".error") and name.replace(".error", ".result") not in names]
        if errors:
            raise TomeError(self._directory.read_bytes(min(errors)).decode()) from None


def _run_pipeline(pipeline: beam.Pipeline) -> str:
    result = pipeline.run()
    try:
        return result.wait_until_finish()
    except KeyboardInterrupt:
        result.cancel()  # otherwise the remote job keeps running
        raise
