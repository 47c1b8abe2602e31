"""Entity descriptions: the first characters of each entity's article."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tome.corpus import Corpus
from tome.corpus.passages import strip_title
from tome.text.phrases import hash_names, normalize_name

DESCRIPTIONS_FILE = "openings.arrow"
_MAX_CHARACTERS = 300
_PASSAGES_PER_CHUNK = 1 << 16


class EntityDescriptions:
    """An Arrow table of descriptions. It is keyed by title hash, so it works with any catalog."""

    def __init__(self, serialized: bytes) -> None:
        self.serialized, self._table = serialized, pa.ipc.open_file(serialized).read_all()
        self._hashes = self._table["hash"].to_numpy()

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def from_corpus(corpus: Corpus) -> "EntityDescriptions":
        chunks = []
        for start in range(0, len(corpus), _PASSAGES_PER_CHUNK):
            rows = corpus.table(max(0, start - 1), start + _PASSAGES_PER_CHUNK)
            is_first = np.append(start == 0, pc.not_equal(rows["document"][1:], rows["document"][:-1]).to_numpy())
            titles, texts = (rows[name].filter(is_first).to_pylist() for name in ("title", "text"))
            descriptions = [strip_title(*pair)[:_MAX_CHARACTERS] for pair in zip(texts, titles, strict=True)]
            hashes = hash_names(map(normalize_name, titles))
            chunks.append(pa.table({"hash": hashes, "text": pa.array(descriptions, pa.large_string())}))
        table, sink = pa.concat_tables(chunks).sort_by("hash"), pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        return EntityDescriptions(sink.getvalue().to_pybytes())

    def __getitem__(self, title: str) -> str:
        """Returns the description of `title`, or "" if the corpus has no such article."""
        (title_hash,) = hash_names([title])
        row = int(self._hashes.searchsorted(title_hash)) % len(self._hashes)
        return self._table["text"][row].as_py() if self._hashes[row] == title_hash else ""
