"""Exact inner-product search over a frozen table, and gathers of the retrieved rows, on one or many devices."""

from tome.search.api import ROW_ALIGNMENT, top_k
from tome.search.backends import Backend
from tome.search.rows import dots, lookup, weighted_sum
from tome.search.scoring import Neighbors

__all__ = ["ROW_ALIGNMENT", "Backend", "Neighbors", "dots", "lookup", "top_k", "weighted_sum"]
