"""Loading a linker or a catalog from a path. JAX is imported only to open a checkpoint."""

import tempfile
from typing import TYPE_CHECKING, Any

from tome.catalog.builder import build_catalog_from_names
from tome.catalog.catalog import Catalog
from tome.corpus.corpus import Corpus, CorpusManifest
from tome.errors import TomeError
from tome.io.hub import resolve_hub_location
from tome.io.paths import Location
from tome.linking import DictionaryLinker, Linker, ListLinker, TopPriorLinker
from tome.linking.capitalization import MIN_STANDALONE_MENTION_COUNT
from tome.memory.store import Memory
from tome.registry import get_model_spec
from tome.storage import MANIFEST_FILE_NAME, Directory
from tome.tasks.readers.names import read_entity_names

if TYPE_CHECKING:
    from tome.checkpoints.checkpoint import Checkpoint


def load_linker(
    run: Location | None = None,
    *,
    catalogue: Location | Catalog | None = None,
    threshold: float | None = None,
    step: int | None = None,
    top_prior: bool = False,
    default_catalog: Catalog | None = None,
) -> Linker:
    """Loads the trained linker in `run`. If `run` is None, returns the dictionary linker or the `top_prior` baseline.

    `catalogue` supplies the entities: a corpus, a memory, a recipe's directory, a trained linker, or a file of names.
    It defaults to `default_catalog`, unless the trained linker supports only the entities of its own corpus.
    """
    if threshold is not None and not 0 <= threshold <= 1:
        raise TomeError(f"`threshold` must be between 0 and 1, but is {threshold}.")
    catalog = catalogue if catalogue is None or isinstance(catalogue, Catalog) else open_catalog(catalogue)
    effective_catalog = default_catalog if catalog is None else catalog
    if run is None:
        uses_name_list = catalogue is not None and not isinstance(catalogue, Catalog) and is_name_list(catalogue)
        linker_class = TopPriorLinker if top_prior else ListLinker if uses_name_list else DictionaryLinker
        return linker_class(Catalog() if effective_catalog is None else effective_catalog, threshold)
    if not (checkpoint := _open_checkpoint(run, step)) or not _is_linker_checkpoint(checkpoint):
        raise TomeError(f"{run} is not a trained linker. To link to its entities, pass it with --catalogue.")
    spec = get_model_spec(checkpoint.model_type)
    trained_class: Any = spec.predictor
    if catalog is not None and not trained_class.accepts_any_catalog:
        raise TomeError(f"{checkpoint.stage_directory} has a fixed entity table, so it does not accept --catalogue.")
    catalog = effective_catalog if trained_class.accepts_any_catalog else None
    return trained_class(checkpoint, checkpoint.parse_config(spec.config_class), catalog=catalog, threshold=threshold)


def is_trained_linker(location: Location) -> bool:
    return (checkpoint := _open_checkpoint(location)) is not None and _is_linker_checkpoint(checkpoint)


def _is_linker_checkpoint(checkpoint: "Checkpoint") -> bool:
    return issubclass(get_model_spec(checkpoint.model_type).predictor, Linker)


def _open_checkpoint(location: Location, step: int | None = None) -> "Checkpoint | None":
    """Returns None unless `location` is a stage, one of its checkpoints, or a bundle without a memory."""
    directory = Directory(location := resolve_hub_location(location))
    if not any(name in directory for name in ("checkpoints", "description", "model")) or "memory" in directory:
        return None
    from tome.checkpoints.checkpoint import Checkpoint

    return Checkpoint.open(location, step)


def is_name_list(location: Location) -> bool:
    return not Directory(resolve_hub_location(location)).list_names()


def open_catalog(location: Location) -> Catalog:
    """Opens the catalog of a corpus, a memory or a run, or builds one from a file of names."""
    directory = Directory(location := resolve_hub_location(location, ["memory"]))
    if is_name_list(location):
        names = read_entity_names(location)
        with tempfile.TemporaryDirectory() as path:  # the files stay memory-mapped after deletion
            return build_catalog_from_names(Directory(path), names, MIN_STANDALONE_MENTION_COUNT)
    if checkpoint := _open_checkpoint(location):
        return checkpoint.open_memory().catalogue if checkpoint.metadata.memory else checkpoint.read_catalog()
    if directory.read_content_type() == CorpusManifest.FORMAT:
        return Corpus.open(location).catalogue
    if MANIFEST_FILE_NAME in directory or "memory" in directory:
        return Memory.open(location).catalogue
    if "corpus" in directory:
        return Corpus.open((directory / "corpus").url).catalogue
    raise TomeError(f"{directory} has no catalog. Expected a corpus, a memory, a run, or a file of names.")
