"""The second pass: tokenizes batches of documents and packs them into passages."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from jaxtyping import Int

from tome.catalog.catalog import Catalog, CatalogSegment
from tome.corpus.config import Preparation
from tome.corpus.preparation.duplicates import compute_sketch, extract_bodies
from tome.corpus.preparation.extraction import DocumentBatch
from tome.corpus.preparation.overlaps import DocumentEnds
from tome.corpus.preparation.packing import PassagePacker
from tome.corpus.preparation.scratch import spill_data
from tome.errors import TomeError
from tome.ragged import Ragged
from tome.storage import Blob, Directory
from tome.storage.blob_store import fetch_blob
from tome.text.coverage import count_lost_characters
from tome.text.tokenizer import Tokenizer

_LOST_CHARACTERS = "characters_unknown_to_the_tokenizer"
_MAX_LOST_FRACTION = 0.05
# One foreign name is a large part of a short text, so a further 25% of it may be lost, up to 100 characters.
_ALLOWED_FRACTION, _MAX_ALLOWED_CHARACTERS = 0.25, 100


@dataclass(frozen=True)
class VocabularyLocations:
    """The stored tokenizer and catalog segments, as references that can be sent to a worker."""

    directory_url: str
    tokenizer: Blob
    segments: tuple[tuple[str, CatalogSegment], ...]  # each with its directory URL


@dataclass(frozen=True)
class PassageBatch:
    """The summary of a batch of passages stored in scratch files."""

    stem: str  # path or URL of the files, without the suffix
    passage_counts: Int[np.ndarray, "_documents"]  # documents without passages are omitted
    entities: Ragged  # the distinct entities of each of those documents
    dropped_anchors: list[tuple[int, str]]  # entity and text of each linked mention that is in no passage
    overlaps: Int[np.ndarray, "_pairs 2"]  # indices of passages that share text
    ends: list[DocumentEnds]  # for the first and the last document
    hyperlink_count: int
    linked_mention_count: int
    character_count: int
    token_count: int
    max_passage_length: int
    dropped: dict[str, int]

    def load_array(self, suffix: Literal["sketch", "sentences", "bodies"]) -> np.ndarray:
        """Loads an array of `tokenize_batch` from a local file. The sketch is memory-mapped, to be read by row."""
        return np.load(f"{self.stem}.{suffix}", mmap_mode="r" if suffix == "sketch" else None)


def tokenize_batch(batch: DocumentBatch, locations: VocabularyLocations, preparation: Preparation) -> PassageBatch:
    documents, catalog = batch.load_documents(), _open_catalog(locations.segments)
    names = list({name for d, _ in documents for name in (d.title, *(m.entity for m in d.mentions)) if name})
    ids: dict[str | None, int] = {None: 0} | dict(zip(names, catalog.get_entities(names).tolist(), strict=True))

    tokenizer = _load_tokenizer(locations.directory_url, locations.tokenizer)
    packer = PassagePacker(tokenizer, preparation, ids)
    passage_counts, entities, dropped_anchors, hyperlink_count = [], [], [], 0
    for document, inferred_starts in documents:
        packer.dropped[_LOST_CHARACTERS] += count_lost_characters(tokenizer, document.text)
        if passage_count := packer.add_document(document):
            linked = [m for m in document.mentions if m.entity and m not in packer.dropped_mentions]
            hyperlink_count += len({mention.start for mention in linked}.difference(inferred_starts))
            passage_counts.append(passage_count)
            entities.append(sorted({ids[document.title or None], *(ids[mention.entity] for mention in linked)} - {0}))
        else:
            packer.dropped["empty_documents"] += 1
        dropped_anchors += [(ids[name], document.text[a:b]) for a, b, name in packer.dropped_mentions if name]

    table, stem = packer.to_table(), batch.stem
    tokens, body_starts = Ragged.from_arrow(table["tokens"]), np.array(packer.body_starts, np.int32)
    spill_data(f"{stem}.passages", table)
    spill_data(f"{stem}.bodies", body_starts)
    spill_data(f"{stem}.sketch", compute_sketch(extract_bodies(tokens, body_starts)))
    spill_data(f"{stem}.sentences", np.array(packer.sentence_hashes, np.uint64).reshape(-1, 2))
    flat_entities = np.array([entity for row in entities for entity in row], np.int32)
    return PassageBatch(
        stem=stem,
        passage_counts=np.array(passage_counts, np.int64),
        entities=Ragged.from_lengths(flat_entities, [len(row) for row in entities]),
        dropped_anchors=dropped_anchors,
        overlaps=np.array(packer.overlaps, np.int32).reshape(-1, 2),
        ends=packer.ends,
        hyperlink_count=hyperlink_count,
        linked_mention_count=int(np.count_nonzero(Ragged.from_arrow(table["entity"]).values)),
        character_count=sum(len(document.text) for document, _ in documents),
        token_count=len(tokens.values),
        max_passage_length=int(tokens.lengths.max(initial=0)),
        dropped=packer.dropped,
    )


def check_tokenizer_coverage(batches: Sequence[PassageBatch], tokenizer_name: str | None) -> None:
    """Raises `TomeError` if the tokenizer lost more of the text of `batches` than a few foreign names account for."""
    lost_count = sum(batch.dropped.get(_LOST_CHARACTERS, 0) for batch in batches)
    total_count = sum(batch.character_count for batch in batches)
    if lost_count > _MAX_LOST_FRACTION * total_count + min(_ALLOWED_FRACTION * total_count, _MAX_ALLOWED_CHARACTERS):
        raise TomeError(
            f"The tokenizer {tokenizer_name} cannot spell this text: {lost_count:,} of {total_count:,} characters "
            f"({lost_count / total_count:.0%}) become unknown tokens or lose their marks. Use a multilingual model, "
            "such as FacebookAI/xlm-roberta-base, or run `tome prepare` without --tokenizer to train a tokenizer."
        )


@lru_cache(maxsize=1)  # checksums are verified once per worker
def _open_catalog(segments: tuple[tuple[str, CatalogSegment], ...]) -> Catalog:
    return Catalog((Directory(url), segment) for url, segment in segments)


@lru_cache(maxsize=1)
def _load_tokenizer(directory_url: str, blob: Blob) -> Tokenizer:
    return Tokenizer.from_bytes(fetch_blob(Directory(directory_url), blob).read_bytes())
