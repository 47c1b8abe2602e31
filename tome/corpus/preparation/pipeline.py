"""`prepare`: the driver that runs the passes from input files to a stored corpus."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tome.catalog.anchors import ANCHOR_SCHEMA
from tome.catalog.builder import UnmarkedSample, build_segment, hash_unmarked_phrases
from tome.catalog.catalog import Catalog, CatalogSegment
from tome.catalog.updates import exclude_entity_names, merge_catalog
from tome.config import validate_config
from tome.corpus.config import Preparation, PreparationReport
from tome.corpus.corpus import Corpus, CorpusManifest
from tome.corpus.notices import NoticeCollector, format_examples, log_notices
from tome.corpus.preparation.clustering import order_passages_by_cluster
from tome.corpus.preparation.executor import DocumentBatches, Executor, LocalExecutor
from tome.corpus.preparation.extraction import DocumentBatch, deduplicate_batches, sample_batches
from tome.corpus.preparation.scratch import BEAM_DIRECTORY, delete_if_local
from tome.corpus.preparation.sharding import write_shards_and_group
from tome.corpus.preparation.tokenization import VocabularyLocations, check_tokenizer_coverage, tokenize_batch
from tome.corpus.preparation.workers import WorkerPool, start_workers
from tome.corpus.sources.discovery import discover_files
from tome.corpus.sources.inputs import DiscoveredSources, identify_file, identify_source, to_absolute_source
from tome.errors import TomeError
from tome.io.formats import CORPUS_FORMATS, detect_compression
from tome.io.paths import Location
from tome.ragged import concatenate_ragged
from tome.storage import MANIFEST_FILE_NAME, Blob, Directory, blob_store
from tome.storage.blobs import FileDigest
from tome.storage.locking import acquire_write_lock
from tome.text.subwords import train_subword_tokenizer
from tome.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tome.corpus.preparation.beam import BeamCluster

_BYTES_PER_WORKER = 3_000_000  # processing less than this is faster than starting a process
_COMPRESSION_RATIO = 4
_SAMPLE_CHARACTERS = 16_000_000  # for training the tokenizer and counting unmarked phrases
_SHARD_TOKENS = 1 << 23
_DEFAULT_PREPARATION = Preparation()


def prepare(
    inputs: Sequence[Location] | DiscoveredSources,
    out: Location,
    preparation: Preparation = _DEFAULT_PREPARATION,
    *,
    workers: int | None = None,
    beam: Sequence[str] | None = None,
    extending: tuple[Tokenizer, Catalog] | None = None,
) -> Corpus:
    """Builds a corpus from `inputs`: MediaWiki XML, JSON, Parquet or TFRecord files or directories, or TFDS data.

    `workers` limits the number of processes. If `beam` is a list of pipeline options, the passes over the text run on
    Apache Beam. Neither affects the output.

    If `out` already contains a complete corpus, it is returned if its inputs and `preparation` match;
    otherwise `TomeError` is raised. With `extending`, the corpus reuses that tokenizer and appends one segment to that
    catalog. It may then have no passages, since a redirect or an empty document still supersedes an earlier document.
    """
    preparation, directory = validate_config(preparation), Directory(out)
    if workers is not None and workers < 1:
        raise TomeError(f"workers must be at least 1, got {workers}.")
    if not isinstance(inputs, DiscoveredSources):
        discovery = discover_files(inputs, CORPUS_FORMATS, directory)
        inputs = DiscoveredSources(discovery.files, discovery.notices.to_tuple())
    tokenizer, base_catalog = extending or (None, Catalog())
    builder = _CorpusBuilder(directory, preparation, tokenizer, base_catalog, is_extension=extending is not None)
    corpus = builder.open_or_build(inputs, workers, beam)
    if extending is None:  # a memory edit logs these notices together with its own
        log_notices(corpus.report.notices)
    return corpus


@dataclass(frozen=True)
class _Runtime:
    executor: Executor  # runs the passes over the text, possibly on other machines
    pool: WorkerPool  # always local
    scratch_directory: Path


@dataclass
class _CorpusBuilder:
    directory: Directory
    preparation: Preparation
    tokenizer: Tokenizer | None  # None if it is trained on the corpus
    base_catalog: Catalog
    is_extension: bool

    @property
    def inherited_segments(self) -> tuple[tuple[str, CatalogSegment], ...]:
        return tuple((directory.url, segment) for directory, segment in self.base_catalog.sources)

    def open_or_build(self, inputs: DiscoveredSources, max_workers: int | None, beam: Sequence[str] | None) -> Corpus:
        directory, sources = self.directory, inputs.sources
        cluster = None if beam is None else _create_cluster(beam)
        if cluster:  # Beam workers compute the digests, and can write results only after the lock is acquired
            sources = list(map(to_absolute_source, sources))
        else:
            digests = tuple(map(identify_source, sources))
            corpus = self._open_existing_corpus(digests)
            if corpus is not None and blob_store.is_cleaned_up(directory, corpus.manifest.blobs):
                return corpus
        if self.tokenizer is None and self.preparation.tokenizer is not None:
            self.tokenizer = Tokenizer.from_pretrained(self.preparation.tokenizer)
        with acquire_write_lock(directory, CorpusManifest.FORMAT), contextlib.ExitStack() as stack:
            scratch_directory = stack.enter_context(directory.create_temporary_directory())
            directory.delete_entry(BEAM_DIRECTORY)  # stale if a previous run was killed
            if beam_executor := cluster and stack.enter_context(cluster.open_executor(directory, scratch_directory)):
                digests = tuple(beam_executor.map_tasks("Checksumming", identify_file, [*zip(sources)]))
            if (corpus := self._open_existing_corpus(digests)) is not None:  # built by the previous lock holder
                blob_store.delete_unreferenced_blobs(directory, corpus.manifest.blobs)
                return corpus
            pool = stack.enter_context(start_workers(_compute_worker_count(digests, max_workers)))
            runtime = _Runtime(beam_executor or LocalExecutor(pool, scratch_directory), pool, scratch_directory)
            total_bytes = sum(digest.bytes for digest in digests)
            batches = runtime.executor.extract_documents(sources, total_bytes, self.preparation, self.tokenizer)
            if not (batches if self.is_extension else any(batch.character_count for batch in batches)):
                raise _create_empty_input_error(digests)
            manifest = self._write_blobs(runtime, digests, batches, NoticeCollector(inputs.notices))
            directory.write_manifest(manifest)
            blob_store.delete_unreferenced_blobs(directory, manifest.blobs)
        return Corpus(directory, manifest)

    def _open_existing_corpus(self, digests: Sequence[FileDigest]) -> Corpus | None:
        """Returns the directory's complete corpus, if any. Raises `TomeError` if `digests` or the settings differ."""
        if MANIFEST_FILE_NAME not in self.directory or self.directory.read_content_type() != CorpusManifest.FORMAT:
            return None
        corpus = Corpus.open(self.directory.url)
        file_pairs = zip_longest(corpus.manifest.inputs, digests, fillvalue="absent")
        differences = [f"an input was {old} and is now {new}" for old, new in file_pairs if old != new][:1]
        for name, value in asdict(self.preparation).items():
            if (stored_value := getattr(corpus.preparation, name)) != value:
                differences.append(f"{name} was {stored_value!r} and is now {value!r}")
        if self.tokenizer and self.tokenizer.fingerprint != corpus.tokenizer.fingerprint:
            differences.append(f"tokenizer was {corpus.tokenizer.fingerprint} and is now {self.tokenizer.fingerprint}")
        if corpus.manifest.inherited != self.inherited_segments:
            differences.append("it extends a different catalog")
        if differences:
            raise TomeError(
                f"{self.directory} contains a corpus prepared with different inputs or settings: "
                f"{'; '.join(differences)}. Use a new output directory."
            )
        blob_store.check_blobs_exist(self.directory, corpus.manifest.blobs)
        return corpus

    def _write_blobs(
        self, runtime: _Runtime, digests: tuple[FileDigest, ...], batches: DocumentBatches, notices: NoticeCollector
    ) -> CorpusManifest:
        """Runs the passes that follow the extraction of `batches`, and returns the uncommitted manifest."""
        directory, preparation, executor = self.directory, self.preparation, runtime.executor
        provenance = (batch.load_table("provenance") for batch in executor.fetch_files(batches, "provenance"))
        batches, origins = deduplicate_batches(batches, provenance, notices)
        dropped: Counter[str] = Counter()
        tokenizer_blob, segment = self._write_vocabularies(runtime, batches, dropped)

        catalog = Catalog([*self.base_catalog.sources, (directory, segment)])
        segments = (*self.inherited_segments, (directory.url, segment))
        locations = VocabularyLocations(directory.url, tokenizer_blob, segments)
        results = []
        for result in executor.map_tasks("Tokenizing", tokenize_batch, [(b, locations, preparation) for b in batches]):
            delete_if_local(f"{result.stem}.documents")
            results.append(result)
        if not self.is_extension:
            check_tokenizer_coverage(results, preparation.tokenizer)
        passage_counts = np.concatenate([result.passage_counts for result in results])
        if not len(passage_counts) and not self.is_extension:
            raise _create_empty_input_error(digests)
        linked_mention_count = sum(result.linked_mention_count for result in results)
        if not linked_mention_count and preparation.require_mentions and not self.is_extension:
            raise _create_no_mentions_error(digests)
        # An anchor is deleted with the last passage that contains it, so one in no passage could never be deleted.
        if rows := [anchor for result in results for anchor in result.dropped_anchors]:
            anchors = exclude_entity_names(pa.table([*zip(*rows, strict=True)], schema=ANCHOR_SCHEMA), catalog)
            segment = merge_catalog(directory, Catalog.open(directory, [segment]), anchors)

        entities = concatenate_ragged([result.entities for result in results])
        order = runtime.pool.submit_task(order_passages_by_cluster, passage_counts, entities, preparation.cluster_size)
        shard_size = max(1, _SHARD_TOKENS // preparation.passage_length)
        shards, groups = write_shards_and_group(directory, results, shard_size, executor, runtime.scratch_directory)
        for batch in executor.fetch_files(batches, "dropped"):
            notices.add_counts(batch.load_dropped_counts())
        for counts in (dropped, *(result.dropped for result in results)):
            notices.add_counts(counts)
        report = PreparationReport(
            documents=len(passage_counts),
            passages=int(passage_counts.sum()),
            hyperlinks=sum(result.hyperlink_count for result in results),
            linked_mentions=linked_mention_count,
            entities=len(catalog),
            tokens=sum(result.token_count for result in results),
            dropped={notice.cause: notice.count for notice in notices.to_tuple() if notice.cause != "shared_titles"},
            notices=notices.to_tuple(),
        )
        return CorpusManifest(
            inputs=digests,
            preparation=preparation,
            report=report,
            longest=max(result.max_passage_length for result in results),
            tokenizer=tokenizer_blob,
            inherited=self.inherited_segments,
            catalogue=segment,
            shard_size=shard_size,
            shards=shards,
            groups=blob_store.write_array_blob(directory, "groups", groups),
            related=blob_store.write_array_blob(directory, "related", order.result()),
            ids=blob_store.write_table_blob(directory, "ids", _load_ids(batches)) if self.is_extension else None,
            origins=blob_store.write_table_blob(directory, "origins", origins),
        )

    def _write_vocabularies(
        self, runtime: _Runtime, batches: DocumentBatches, dropped: Counter[str]
    ) -> tuple[Blob, CatalogSegment]:
        """Writes the tokenizer and the catalog segment for `batches`. A worker trains the tokenizer concurrently."""
        executor, pool = runtime.executor, runtime.pool
        stride = 1 + sum(batch.character_count for batch in batches) // _SAMPLE_CHARACTERS
        usage_tables, sample = executor.collect_statistics(batches, sample_batches(batches, stride))
        tokenizer = self.tokenizer or pool.submit_task(_train_tokenizer, sample, self.preparation.vocab_size)
        segment = build_segment(
            self.directory,
            self.base_catalog,
            usage_tables,
            (batch.load_table("redirects") for batch in executor.fetch_files(batches, "redirects")),
            dropped,
            UnmarkedSample(pool.map_tasks(_hash_batch_phrases, zip(sample)), stride),
            _load_ids(batches)["id"].combine_chunks() if len(self.base_catalog) else pa.array([], pa.large_string()),
        )
        content = tokenizer.to_bytes() if isinstance(tokenizer, Tokenizer) else tokenizer.result()
        return blob_store.write_bytes_blob(self.directory, "tokenizer.json", content), segment


def _create_cluster(options: Sequence[str]) -> "BeamCluster":
    try:
        from tome.corpus.preparation.beam import BeamCluster
    except ModuleNotFoundError as error:
        raise TomeError(f"Apache Beam is not installed ({error}); install tome's `beam` extra.") from None
    return BeamCluster(options)


def _compute_worker_count(digests: Sequence[FileDigest], max_workers: int | None) -> int:
    text_bytes = sum(file.bytes * (_COMPRESSION_RATIO if detect_compression(file.name) else 1) for file in digests)
    return max(1, min(max_workers or os.process_cpu_count() or 1, text_bytes // _BYTES_PER_WORKER))


def _train_tokenizer(sample: DocumentBatches, vocab_size: int) -> bytes:
    texts = (f"{document.title} {document.text}" for batch in sample for document, _ in batch.load_documents())
    return train_subword_tokenizer(texts, vocab_size).to_bytes()


def _hash_batch_phrases(batch: DocumentBatch) -> np.ndarray:
    return hash_unmarked_phrases(document for document, _ in batch.load_documents())


def _load_ids(batches: DocumentBatches) -> pa.Table:
    return pa.concat_tables(batch.load_table("ids") for batch in batches)


def _create_empty_input_error(digests: Sequence[FileDigest]) -> TomeError:
    return TomeError(f"Found no document with any text in {', '.join(file.name for file in digests) or 'the input'}.")


def _create_no_mentions_error(digests: Sequence[FileDigest]) -> TomeError:
    return TomeError(
        f"Found no linked mention or title in {format_examples((file.name for file in digests), len(digests))}, so a "
        "memory would have no rows. Detect mentions with --link or `tome index`, add the field `mentions`, or name "
        "the column that has them by appending `#mentions=COLUMN` to the path. For a corpus of plain text, pass "
        "--no-require-mentions."
    )
