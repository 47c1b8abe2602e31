"""Export of DOCENT's entity vectors as a memory."""

import numpy as np
import pyarrow as pa

from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus import Corpus
from tome.corpus.passages import MENTION_COLUMNS
from tome.errors import TomeError
from tome.io.paths import Location
from tome.memory.build import MemoryBuildConfig
from tome.memory.codec import Codec
from tome.memory.manifest import Manifest
from tome.memory.shard import RowBatch
from tome.memory.store import Memory
from tome.memory.writer import create_memory
from tome.projects.docent.dataset import get_subjects
from tome.projects.docent.model import DocentConfig
from tome.projects.docent.predictor import DocentPredictor
from tome.storage import Directory, compute_fingerprint


def build_entity_memory(
    checkpoint: Checkpoint, corpus: Corpus, output_directory: Location, config: MemoryBuildConfig
) -> Memory:
    """Writes one row per entity, with its vector as both key and value, and its first passage in `corpus`."""
    predictor, subjects = DocentPredictor(checkpoint, checkpoint.parse_config(DocentConfig)), get_subjects(corpus)
    if subjects.names != predictor.entities:
        raise TomeError(
            f"The {len(predictor.entities):,} entities of {checkpoint.stage_directory} differ from the titles of "
            f"{corpus.directory} ({len(subjects.names):,} names). Pass the corpus that the model was trained on."
        )
    indices = subjects.passages[np.unique(subjects.row, return_index=True)[1]]
    entities, zeros = corpus.catalogue.get_entities(subjects.names), np.zeros(len(indices), np.int32)
    passages, offsets = corpus.table(0, len(corpus)).take(indices), np.arange(len(indices) + 1, dtype=np.int32)
    for name in MENTION_COLUMNS:  # a row describes the entire passage, so its span is empty
        column = pa.ListArray.from_arrays(offsets, entities if name == "entity" else zeros)
        passages = passages.set_column(passages.column_names.index(name), name, column)
    codec = Codec(config.precision, predictor.vectors.shape[1])
    fingerprint = compute_fingerprint(checkpoint.fingerprint)
    vectors, segments = codec.encode_vectors(predictor.vectors), corpus.catalogue.segments
    rows = RowBatch(vectors, vectors, entities, corpus.groups[indices], np.arange(len(indices)), zeros, passages)
    manifest = Manifest(codec, codec, fingerprint, None, corpus.manifest.tokenizer, corpus.preparation, segments, None)
    return create_memory(output_directory, manifest, Directory(corpus.directory.url), [rows], len(indices))
