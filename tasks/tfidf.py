"""TF-IDF cosine similarity between a query and a fixed list of texts."""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy
from jaxtyping import Float

from tome.ragged import compute_offsets
from tome.text.phrases import WORD_PATTERN


def extract_terms(text: str) -> list[str]:
    return WORD_PATTERN.findall(text.casefold())


class TfIdf:
    """An index of tokenized `texts`. A term's weight is (1 + ln(tf)) * (1 + ln((1 + N) / (1 + df)))."""

    def __init__(self, texts: Iterable[Sequence[str]]) -> None:
        self._term_ids: dict[str, int] = {}
        rows = [[self._term_ids.setdefault(term, len(self._term_ids)) for term in text] for text in texts]
        counts = self._count_terms(rows)
        self._idf = 1 + np.log((1 + counts.shape[0]) / (1 + np.bincount(counts.indices, minlength=len(self._term_ids))))
        self._inverted_index = self._compute_unit_vectors(counts).T.tocsr()

    def compute_similarities(self, terms: Sequence[str]) -> Float[np.ndarray, "texts"]:
        counts = self._count_terms([[self._term_ids[term] for term in terms if term in self._term_ids]])
        return (self._compute_unit_vectors(counts) @ self._inverted_index).toarray()[0]

    def _count_terms(self, rows: list[list[int]]) -> scipy.sparse.csr_array:
        ids = np.array([id_ for row in rows for id_ in row], np.int64)
        offsets = compute_offsets(list(map(len, rows)))
        counts = scipy.sparse.csr_array((np.ones(len(ids)), ids, offsets), (len(rows), len(self._term_ids)))
        counts.sum_duplicates()
        return counts

    def _compute_unit_vectors(self, counts: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        counts.data = (1 + np.log(counts.data)) * self._idf[counts.indices]
        row_indices = np.arange(counts.shape[0]).repeat(np.diff(counts.indptr))
        counts.data /= np.sqrt(np.bincount(row_indices, counts.data**2))[row_indices]
        return counts
