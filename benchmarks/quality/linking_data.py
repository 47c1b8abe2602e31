"""Splits Wikipedia articles into a training corpus and held-out article leads for entity linking."""

import zlib
from collections.abc import Container, Iterator
from pathlib import Path

import msgspec

from tome.corpus.mediawiki import Page
from tome.corpus.preparation.mention_inference import infer_mentions
from tome.corpus.sources.discovery import discover_files
from tome.corpus.sources.inputs import read_items
from tome.io.formats import CORPUS_FORMATS
from tome.io.records import read_records
from tome.text.documents import Document

_SPLIT_PERCENTILES = {"test": range(3), "development": range(3, 5)}  # of the title hash
_LEAD_CHARACTERS = 1500  # extended to the paragraph's end; short leads allow more test articles


def split_articles(dumps: list[Path], benchmarks: list[Path], output_directory: Path) -> None:
    """Writes `train.jsonl`, `development.jsonl` and `test.jsonl`, excluding articles that occur in `benchmarks`."""
    if (output_directory / "train.jsonl").exists():
        return
    benchmark_titles = {str(record["title"]).casefold() for file in benchmarks for _, record in read_records(file)}
    split_lines: dict[str, list[bytes]] = {"development": [], "test": [], "train": []}
    for article in read_articles(dumps):
        if article.title.casefold() not in benchmark_titles:
            percentile = zlib.crc32(article.title.encode()) % 100
            split = next(
                (split for split, percentiles in _SPLIT_PERCENTILES.items() if percentile in percentiles), "train"
            )
            split_lines[split].append(_encode_jsonl_line(article if split == "train" else _extract_lead(article)))
    output_directory.mkdir(parents=True, exist_ok=True)
    for split, lines in split_lines.items():
        (temporary_path := output_directory / "draft").write_bytes(b"".join(lines))
        temporary_path.replace(output_directory / f"{split}.jsonl")


def read_articles(dumps: list[Path], titles: Container[str] | None = None) -> Iterator[Document]:
    pages = (
        item
        for dump in discover_files(list(dumps), CORPUS_FORMATS).files
        for item in read_items(dump, None)
        if isinstance(item, Page)
    )
    return (page.render() for page in pages if titles is None or page.title in titles)


def _extract_lead(article: Document) -> Document:
    """Returns the lead of `article` with its inferred mentions. The title would reveal them and is omitted."""
    end = len(article.text) if (end := article.text.find("\n", _LEAD_CHARACTERS)) < 0 else end
    mentions = sorted([*article.mentions, *infer_mentions(article, repeats=True, subject=True)])
    return Document(article.id, "", article.text[:end], tuple(mention for mention in mentions if mention.end <= end))


def _encode_jsonl_line(article: Document) -> bytes:
    return msgspec.json.encode(article._asdict() | {"mentions": [m._asdict() for m in article.mentions]}) + b"\n"
