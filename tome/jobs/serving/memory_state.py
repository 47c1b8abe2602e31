"""Keeps a model on the latest committed state of its memory."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from tome.errors import TomeError
from tome.jobs.memory.document_selection import list_document_files
from tome.jobs.serving.errors import UnavailableError
from tome.memory import Memory
from tome.memory.manifest import Manifest

_MAX_RETRY_COUNT = 4


@runtime_checkable
class MemoryModel(Protocol):
    """A predictor that can switch to another state of its memory."""

    memory: Memory

    def use(self, memory: Memory) -> None: ...


class MemoryReloader:
    """Reloads the memory of `model` after an edit. It is not thread-safe."""

    def __init__(self, model: MemoryModel) -> None:
        self._model, self._directory = model, model.memory.directory
        self._manifest: Manifest | None = model.memory.manifest

    def call_with_latest[T](self, function: Callable[[], T]) -> T:
        """Calls `function` on the latest state, and again if it failed during an edit, which can delete its files."""
        for _ in range(_MAX_RETRY_COUNT):
            manifest = self._read_manifest()
            try:
                self._load_memory(manifest)
                return function()
            except TomeError, OSError, UnavailableError:
                if self._read_manifest() == manifest:
                    raise
        self._load_memory(self._read_manifest())
        return function()

    def _read_manifest(self) -> Manifest:
        try:
            return self._directory.read_manifest(Manifest)
        except (TomeError, OSError) as error:
            raise UnavailableError(f"Cannot read the memory: {error}") from error

    def _load_memory(self, manifest: Manifest) -> None:
        if manifest != self._manifest:
            self._manifest = None  # if loading fails, the next call retries
            try:
                self._model.use(Memory.open(self._directory.url))
            except (TomeError, OSError) as error:
                raise UnavailableError(f"Cannot load the memory: {error}") from error
            self._manifest = self._model.memory.manifest


def resolve_stored_documents(memory: Memory, names: Sequence[str]) -> list[str]:
    """Returns the document IDs for `names`, each an ID or the stored name of a source file.

    `names` come from a client, so unlike `resolve_document_ids`, this never treats one as a path or URL.
    """
    ids = list(memory.get_document_ids(memory.rows_of_documents(names)))
    if file_names := set(names).difference(ids):
        documents = list_document_files(memory).to_pydict()
        for name in sorted(file_names.difference(documents["file"])):
            raise TomeError(f"'within': the memory has no document with the ID or file name '{name}'.")
        ids += [i for i, file in zip(documents["id"], documents["file"], strict=True) if file in file_names]
    return ids
