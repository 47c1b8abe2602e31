"""The public `tome.Memory` class and `build_memory`. JAX is imported only by the operations that need it."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from tome.config import validate_config
from tome.corpus import Corpus
from tome.errors import TomeError
from tome.io.paths import Location
from tome.jobs.linking.collection import CollectionLinking
from tome.jobs.linking.files import CatalogLinking, DocumentLinking
from tome.jobs.memory.document_selection import resolve_document_ids
from tome.jobs.memory.document_update import UpdateResult, add_documents
from tome.jobs.memory.legacy_ids import delete_legacy_temporary_files
from tome.linking.dictionary import DictionaryLinker
from tome.linking.linker import LinkingConfig
from tome.memory import edit, store
from tome.memory.build import EncodeFunction, MemoryBuildConfig
from tome.memory.codec import KeyFormat, VectorFormat
from tome.memory.edit import EditResult
from tome.memory.manifest import Placement
from tome.memory.shard import RowIds
from tome.memory.writer import copy_memory

if TYPE_CHECKING:
    from tome.jobs.memory.directory_sync import SyncResult
    from tome.memory.compression import CompressionReport
    from tome.memory.exchange.exporter import ExportFormat, ExportResult
    from tome.memory.exchange.import_source import ImportFormat


def build_memory(
    run: Location,
    corpus: Location,
    output_directory: Location,
    config: MemoryBuildConfig = MemoryBuildConfig(),
    gin_config: str | None = None,
) -> store.Memory:
    """Builds a memory of the prepared `corpus` with the model of `run`, or with phase 1 if `run` is a recipe.

    `gin_config` is the text to store as the memory's `config.gin`.
    """
    from tome.checkpoints.checkpoint import Checkpoint
    from tome.jobs.memory.build import write_gin_config
    from tome.registry import get_model_spec

    config, checkpoint = validate_config(config), Checkpoint.open(run, stages=("phase1",))
    if (build := get_model_spec(checkpoint.model_type).build_memory) is None:
        raise TomeError(
            f"Checkpoint {checkpoint.stage_directory} (model type '{checkpoint.model_type}') has no mention encoder: "
            "it is a baseline, a later stage, or a model that stores no memory. Pass the directory of phase 1."
        )
    memory = build(checkpoint, Corpus.open(corpus), output_directory, config)
    write_gin_config(memory, gin_config)
    return memory


class Memory(store.Memory):
    """An editable memory. It is a snapshot from when it was opened, or from its own last edit.

    Each edit is atomic: it waits for the write lock and applies to the latest committed state.
    """

    def add(self, *documents: Location | Mapping[str, Any], link: bool | LinkingConfig = False) -> UpdateResult:
        """Encodes and appends `documents`: paths that `tome prepare` reads, or dictionaries with the JSONL fields.

        A stored document with the same ID is replaced. With `link`, mentions are detected and linked first, and
        text, Markdown, HTML and PDF files are accepted. A memory made by `tome index` needs no `link`.
        """
        encode = self._encode
        paths = [document for document in documents if isinstance(document, str | os.PathLike)]
        records = [document for document in documents if not isinstance(document, str | os.PathLike)]
        with self._open_for_editing() as current:
            return add_documents(current, paths, records, encode, _resolve_linking(current, link))

    def sync(self, directory: Location, *, link: bool | LinkingConfig = False) -> "SyncResult":
        """Adds the new and changed documents of `directory`, and removes those that were deleted from it."""
        from tome.jobs.memory.directory_sync import sync_directory

        with self._open_for_editing() as current:
            linking = _resolve_linking(current, link)
            # The lambda defers loading the encoder until a document has changed.
            return sync_directory(current, directory, lambda passages: self._encode(passages), linking)

    def remove(
        self, *, documents: Sequence[Location] = (), entities: Sequence[str] = (), rows: Sequence[int] | RowIds = ()
    ) -> EditResult:
        """Soft-deletes `rows` and the rows of `documents` (IDs or paths) and `entities` (names). See `compact`."""
        with self._open_for_editing() as current:
            if len(rows) and not current.has_compatible_row_ids(self):
                raise TomeError(
                    f"Memory {self.directory} was compacted after it was opened, so its row IDs have changed. "
                    "Open it again."
                )
            names = list(map(str, _as_list(documents)))
            return edit.remove_rows(current, names, _as_list(entities), list(rows), resolve_ids=resolve_document_ids)

    def compact(self) -> EditResult:
        """Erases the vectors and text of removed rows from storage, and renumbers the remaining rows."""
        with self._open_for_editing() as current:
            return edit.compact_memory(current)

    def subset(self, out: Location, rows: int, seed: int = 0) -> Self:
        """Writes a uniform sample of `rows` rows to the directory `out`, and returns it as a new memory."""
        if not 0 <= rows <= len(self):
            raise TomeError(f"rows must be between 0 and {len(self):,}, the size of {self.directory}; got {rows:,}.")
        copy_memory(self, out, self.sample(rows, seed))
        return self.open(out)

    def compress(
        self, out: Location, keys: KeyFormat = "int8", values: VectorFormat = "int8", placement: Placement = "auto"
    ) -> "CompressionReport":
        """Writes a copy to `out` in the formats `keys` and `values`, and reports its recall and value error."""
        from tome.memory.compression import CompressionConfig, compress_memory

        return compress_memory(self, out, validate_config(CompressionConfig(keys, values, placement)))

    def export(
        self,
        out: Location,
        format: "ExportFormat" = "parquet",
        *,
        shards: int | None = None,
        multiple: int = 1024,
        seed: int = 0,
    ) -> "ExportResult":
        """Writes the live rows to the new path `out`. `shards`, `multiple` and `seed` apply to `format="original"`."""
        from tome.memory.exchange.exporter import export_memory
        from tome.memory.exchange.original_writer import ShardingConfig

        return export_memory(self, out, format, ShardingConfig(shards, multiple, seed))

    @classmethod
    def import_from(
        cls,
        path: Location,
        out: Location,
        format: "ImportFormat | None" = None,
        *,
        like: Location | None = None,
        tokenizer: Location | None = None,
        entities: Location | None = None,
    ) -> Self:
        """Creates a memory in `out` from `path`: a Parquet file, or a directory of shards in the original format.

        The encoder, tokenizer and catalog come from the memory `like`, which defaults to the `{path}.base` that
        `export` wrote. With neither, pass `tokenizer`, and in `entities` a TSV file of entity IDs and names.
        """
        from tome.memory.exchange.importer import import_memory

        import_memory(path, out, format, like=like, tokenizer=tokenizer, entities=entities)
        return cls.open(out)

    @functools.cached_property
    def _encode(self) -> EncodeFunction:
        from tome.inference.mention_encoding import load_passage_encoder
        from tome.training.mesh import create_local_mesh

        return load_passage_encoder(self, create_local_mesh())

    @contextlib.contextmanager
    def _open_for_editing(self) -> Iterator[store.Memory]:
        """Yields the latest state under the write lock, and updates `self` to the state after the edit."""
        with edit.open_for_editing(self.directory.url) as current:
            if current.manifest.fingerprint != self.manifest.fingerprint:
                raise TomeError(
                    f"Memory {self.directory} was rebuilt with another encoder after it was opened (fingerprint "
                    f"{current.manifest.fingerprint}, expected {self.manifest.fingerprint}). Open it again."
                )
            delete_legacy_temporary_files()
            yield current
            edited = store.Memory.open(self.directory.url)
        vars(self).update(vars(edited))


def _resolve_linking(memory: store.Memory, link: bool | LinkingConfig) -> DocumentLinking | None:
    """Returns the linking for `link`. A memory made by `tome index` always links, by default as that command does."""
    if isinstance(link, LinkingConfig):
        return CatalogLinking(link)
    if memory.manifest.preparation.auto_link:
        return CollectionLinking.from_memory(memory)
    return CatalogLinking(LinkingConfig(DictionaryLinker(memory.catalogue), new_names=True)) if link else None


def _as_list[Name: Location](names: Sequence[Name]) -> list[Name]:
    return [names] if isinstance(names, str | os.PathLike) else list(names)  # type: ignore[list-item]
