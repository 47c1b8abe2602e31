"""The interface that an import format implements, and the validation shared by the formats."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol, get_args

import numpy as np
from jaxtyping import Bool, Real

from tome.catalog.catalog import Catalog
from tome.errors import TomeError
from tome.memory.codec import Codec, Vectors
from tome.memory.manifest import Manifest, Placement
from tome.memory.shard import RowBatch
from tome.text.tokenizer import Tokenizer

ImportFormat = Literal["parquet", "original"]
IMPORT_FORMATS = get_args(ImportFormat)
BASE_SUFFIX = ".base"  # of the memory without rows that is written as a sibling of an export


@dataclass(frozen=True)
class ExportMetadata:
    """The metadata of an export's source memory. `encoder`, `tokenizer` and `corpus` are fingerprints."""

    encoder: str
    keys: Codec
    values: Codec
    tokenizer: str | None = None
    corpus: str | None = None
    placement: Placement = "auto"

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "ExportMetadata":
        tokenizer = manifest.tokenizer.checksum if manifest.tokenizer else None
        return cls(manifest.fingerprint, manifest.keys, manifest.values, tokenizer, manifest.corpus, manifest.placement)


class ImportSource(Protocol):
    row_count: int  # including rows that will be dropped
    metadata: ExportMetadata | None  # None if the files have none
    dropped: Counter[str]  # row count by cause; complete after `iterate_batches`

    def list_entity_names(self, id_catalog: Catalog | None) -> list[str]:
        """Returns the names that the catalog must contain. `id_catalog` resolves IDs that the files do not name."""

    def has_corpus_ids(self, catalog: Catalog) -> bool:
        """Returns whether the group IDs, and the entity IDs in `catalog`, are still those of the source corpus."""

    def iterate_batches(self, catalog: Catalog, tokenizer: Tokenizer | None) -> Iterator[RowBatch]:
        """Yields the rows with float32 vectors of constant widths, and with the entity IDs of `catalog`."""


@dataclass(frozen=True)
class BatchLocation:
    """The file and start row of a batch, for error messages."""

    file: str
    start_row: int

    def check_rows(self, is_valid: Bool[np.ndarray, "rows ..."], message: str) -> None:
        """Raises `TomeError` with `message` for the first row where `is_valid` has a False element."""
        if not is_valid.all():
            raise TomeError(f"{self.file}, row {self.start_row + np.nonzero(~is_valid)[0][0]:,}: {message}.")

    def convert_vectors(self, array: Real[np.ndarray, "rows width"], name: str) -> Vectors:
        with np.errstate(over="ignore"):
            vectors = array.astype(np.float32, copy=False)
        self.check_rows(np.isfinite(vectors), f"the {name} has an element that is null, NaN or infinite")
        return vectors
