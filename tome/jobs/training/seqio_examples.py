"""Opening a user's seqio Task or Mixture, and checking it against the model that trains on it."""

from typing import TYPE_CHECKING

from tome.checkpoints.checkpoint import check_memory_corpus
from tome.config import list_differences
from tome.errors import TomeError
from tome.memory import Memory
from tome.models.classifier import ClassLabels
from tome.tasks.pipeline import TaskInputs

if TYPE_CHECKING:
    from tome.tasks.seqio_streams import CustomSeqioSource


def open_seqio_examples(name: str) -> "CustomSeqioSource":
    from tome.tasks.seqio_streams import CustomSeqioSource  # deferred, since it imports TensorFlow

    return CustomSeqioSource(name)


def check_seqio_examples(
    source: "CustomSeqioSource", expected: TaskInputs, memory: Memory | None = None, classes: ClassLabels | None = None
) -> None:
    """Raises `TomeError` unless the token, entity and class IDs of `source` mean the same as in the model."""
    for name, provenance in source.provenances.items():
        inputs = provenance.inputs
        if type(inputs.model) is not type(expected.model):
            raise TomeError(
                f"The seqio Task '{name}' was built for a {type(inputs.model).__name__}, but Stage.model is a "
                f"{type(expected.model).__name__}."
            )
        changes = list_differences(inputs.model, expected.model)
        if conflicts := [line for line in changes if not line.startswith(("backbone.", "numerics."))]:
            raise TomeError(f"Stage.model differs from the config of the seqio Task '{name}': {'; '.join(conflicts)}.")
        if expected.tokenizer and inputs.require_tokenizer().fingerprint != expected.tokenizer.fingerprint:
            raise TomeError(
                f"Tokenizer mismatch: the seqio Task '{name}' has the tokenizer fingerprint "
                f"{inputs.require_tokenizer().fingerprint}, but the model expects {expected.tokenizer.fingerprint}."
            )
        if not expected.catalogue.has_ids_of(inputs.catalogue):
            raise TomeError(
                f"Catalog mismatch: the catalog of the seqio Task '{name}' ({len(inputs.catalogue):,} entities) is "
                f"not a prefix of the model's ({len(expected.catalogue):,}). Build the Task from the model's corpus "
                "or memory."
            )
        if provenance.classes != classes:
            raise TomeError(
                f"The seqio Task '{name}' has the classes {provenance.classes!r:.200}, but the model expects "
                f"{classes!r:.200}. Set the same LABELS for both."
            )
        if memory is not None and inputs.corpus and provenance.task is None:
            check_memory_corpus(memory, inputs.corpus)
