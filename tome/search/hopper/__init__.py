"""The backend for NVIDIA Hopper GPUs, written in Mosaic GPU. Importing this package imports Pallas."""

from tome.search.hopper.block_maxima import QUERY_TILE, compute_block_maxima
from tome.search.hopper.block_products import compute_block_products
from tome.search.hopper.kth_highest import find_kth_highest
from tome.search.two_pass import TwoPassSearch

BACKEND = TwoPassSearch(
    compute_block_maxima=compute_block_maxima,
    compute_block_products=compute_block_products,
    find_kth_highest=find_kth_highest,
    block_sizes=(8, 128),
    max_one_pass_rows=128,
    max_score_count=5 * 2**27,
    query_tile=QUERY_TILE,
)
