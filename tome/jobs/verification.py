"""Verifying the checksums of all stored files under a directory."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tome.checkpoints import retention
from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus.corpus import CorpusManifest
from tome.errors import CorruptFileError, TomeError
from tome.io.hub import resolve_hub_location
from tome.io.paths import Location
from tome.memory.manifest import Manifest
from tome.models.config import ModelConfig, build_abstract_model
from tome.models.weights import get_flat_weights
from tome.progress import track_progress
from tome.storage import Blob, Directory
from tome.storage.blob_store import verify_blobs

type ConfigParser = Callable[[Checkpoint], ModelConfig]
type Check = Callable[[ConfigParser], Sequence[Blob]]


@dataclass(frozen=True)
class VerificationReport:
    corpora: int
    memories: int
    checkpoints: int
    bytes: int


def verify_directory(location: Location, parse_config: ConfigParser) -> VerificationReport:
    """Verifies a corpus, memory, stage, run or bundle. Raises `CorruptFileError` that lists every corrupt file."""
    directory, byte_count, errors = Directory(resolve_hub_location(location, ["memory"])), 0, []
    checks = list(_find_checks(directory, set()))
    if not checks:
        raise TomeError(f"{directory} contains no corpus, memory or checkpoint.")
    for _, check in track_progress(checks, "Verifying", "part"):
        try:
            byte_count += sum(blob.bytes for blob in set(check(parse_config)))
        except (TomeError, OSError) as error:
            errors.append(str(error))
    if errors:
        raise CorruptFileError("\n".join(dict.fromkeys(errors)))
    counts = Counter(content_type for content_type, _ in checks)
    return VerificationReport(counts["corpus"], counts["memory"], counts["checkpoint"], byte_count)


def _find_checks(directory: Directory, visited: set[str]) -> Iterator[tuple[str, Check]]:
    """Yields the checks under `directory`, recursively. `visited` holds real paths, since symlinks can form cycles."""
    if (real_path := os.path.realpath(directory.url) if directory.is_local else directory.url) in visited:
        return
    visited.add(real_path)
    yield from (checks := list(_list_checks(directory)))
    for name in () if checks else directory.list_names():
        if not name.startswith(".") and name != retention.CHECKPOINTS_DIRECTORY:
            yield from _find_checks(directory / name, visited)


def _list_checks(directory: Directory) -> Iterator[tuple[str, Check]]:
    content_type = directory.read_content_type() if directory.list_names() else None
    if content_type in (CorpusManifest.FORMAT, Manifest.FORMAT):
        yield content_type, lambda _: _verify_shards(directory, content_type)
    elif content_type == retention.CheckpointManifest.FORMAT:
        yield content_type, lambda parse_config: _verify_checkpoint(Checkpoint.open(directory.url), parse_config)
    else:
        for step in retention.list_expected_steps(directory):
            yield "checkpoint", functools.partial(_verify_unless_pruned, directory, step)


def _verify_shards(directory: Directory, content_type: str) -> Sequence[Blob]:
    schema: type[CorpusManifest | Manifest] = Manifest if content_type == Manifest.FORMAT else CorpusManifest
    blobs = directory.read_manifest(schema).blobs
    verify_blobs(directory, blobs)
    return blobs


def _verify_unless_pruned(stage: Directory, step: int, parse_config: ConfigParser) -> Sequence[Blob]:
    """Verifies the checkpoint of `step`, unless a running job deletes it in the meantime."""
    try:
        retention.read_checkpoint_manifest(stage, step)
        return _verify_checkpoint(Checkpoint.open(stage.url, step), parse_config)
    except TomeError, OSError:
        if step in retention.list_expected_steps(stage):
            raise
        return ()


def _verify_checkpoint(checkpoint: Checkpoint, parse_config: ConfigParser) -> Sequence[Blob]:
    stage, metadata, config = checkpoint.stage_directory, checkpoint.metadata, parse_config(checkpoint)
    _check_weight_shapes(checkpoint, config, retention.verify_checkpoint(stage, checkpoint.step))
    if metadata.tokenizer:
        checkpoint.read_tokenizer()
    if metadata.memory and "/" not in metadata.memory:  # a sibling memory belongs to the same run
        checkpoint.open_memory()
    verify_blobs(stage, [*(blob for segment in metadata.catalogue for blob in segment.blobs), *metadata.files])
    return retention.read_checkpoint_manifest(stage, checkpoint.step).files


def _check_weight_shapes(checkpoint: Checkpoint, config: ModelConfig, stored_shapes: dict[str, tuple]) -> None:
    expected_shapes = {name: leaf.shape for name, leaf in get_flat_weights(build_abstract_model(config)).items()}
    for name in sorted({*expected_shapes, *stored_shapes}):
        if (stored := stored_shapes.get(name)) != (expected := expected_shapes.get(name)):
            raise CorruptFileError(
                f"{checkpoint.directory}/weights does not match the model's config: "
                f"the shape of '{name}' is {stored}, not {expected}."
            )
