"""The TPU backend, written in Pallas. Importing this package imports Pallas."""

from functools import partial

from tome.search.selection import gather_columns_one_hot
from tome.search.tpu.block_maxima import compute_block_maxima
from tome.search.tpu.kth_highest import find_kth_highest
from tome.search.two_pass import TwoPassSearch


def create_backend(device_kind: str) -> TwoPassSearch:
    multiplies_int8 = device_kind.startswith(("TPU v5", "TPU v6"))
    return TwoPassSearch(
        compute_block_maxima=partial(compute_block_maxima, multiplies_int8=multiplies_int8),
        find_kth_highest=find_kth_highest,
        block_sizes=(32, 128),  # int8 is stored in tiles of 32 rows, and a block should consist of complete tiles
        max_one_pass_rows=256,
        max_score_count=2**28,
        query_tile=256,  # the widest matrix unit
        # The cost of a gather on a TPU is proportional to its index count, which both of these options reduce.
        gather_columns=gather_columns_one_hot,
        gathers_blocks=True,
    )
