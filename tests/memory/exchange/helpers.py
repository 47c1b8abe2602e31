"""Reads and writes memory contents in forms that tests can compare."""

import dataclasses

import numpy as np

from tome.corpus.passages import PASSAGE_SCHEMA

KEY_WIDTH, VALUE_WIDTH = 6, 10


def read_all_rows(memory):
    """Returns all stored columns of each live row, except its ID and origin, which exports omit."""
    return [
        (rows.keys[i].tobytes(), rows.values[i].tobytes(), rows.entity[i], rows.group[i], rows.mention[i], passage)
        for rows in memory.iterate_batches(memory.live_rows())
        for i, passage in enumerate(rows.passages.select(PASSAGE_SCHEMA.names).take(rows.passage).to_pylist())
    ]


def read_provenance(memory, rows=None):
    return [dataclasses.replace(memory.row(row), row=0) for row in (memory.live_rows() if rows is None else rows)]


def read_shards(directory):
    """Returns each column of the original format in `directory`, with its shards concatenated."""
    names = {file.name.partition("-")[0] for file in directory.iterdir()}
    return {name: np.concatenate([np.load(file) for file in sorted(directory.glob(f"{name}-*"))]) for name in names}


def write_shards(directory, columns, shard_count=2):
    directory.mkdir(exist_ok=True)
    for name, column in columns.items():
        for index, shard in enumerate(np.split(column, shard_count)):
            with (directory / f"{name}-{index:05}-of-{shard_count:05}").open("wb") as file:
                np.save(file, shard)
    return directory


def sort_by_key(columns):
    order = np.lexsort(columns["key_encodings"].T)
    return {name: column[order] for name, column in columns.items()}
