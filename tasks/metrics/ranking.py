"""Ranking metrics. Tied scores are handled independently of the order of the items."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float


class Rank(NamedTuple):
    """The rank of one positive item among negatives. Its metrics are expectations over all orders of the tied items."""

    higher_count: int
    tied_count: int  # includes the positive item
    item_count: int

    @classmethod
    def from_scores(cls, score: float, negatives: Float[np.ndarray, "items"]) -> "Rank":
        return cls(int((negatives > score).sum()), int((negatives == score).sum()) + 1, len(negatives) + 1)

    @property
    def reciprocal(self) -> float:
        harmonic = scipy.special.digamma([self.higher_count + 1, self.higher_count + self.tied_count + 1])
        return float(harmonic[1] - harmonic[0]) / self.tied_count

    @property
    def random_baseline(self) -> "Rank":
        return Rank(0, self.item_count, self.item_count)

    def compute_hits(self, k: int) -> float:
        return min(max(k - self.higher_count, 0) / self.tied_count, 1)


def compute_average_precision(scores: Float[np.ndarray, "items"], is_positive: Bool[np.ndarray, "items"]) -> float:
    """Returns the average precision of ranking by `scores`. Tied items all get the worst rank of their group."""
    ranks = scipy.stats.rankdata(-scores, "max")[is_positive]
    return float(np.mean(scipy.stats.rankdata(-scores[is_positive], "max") / ranks))


def compute_roc_auc(scores: Float[np.ndarray, "items"], is_positive: Bool[np.ndarray, "items"]) -> float:
    positive_count, negative_count = is_positive.sum(), (~is_positive).sum()
    rank_sum = scipy.stats.rankdata(scores)[is_positive].sum()
    return float((rank_sum - positive_count * (positive_count + 1) / 2) / (positive_count * negative_count))
