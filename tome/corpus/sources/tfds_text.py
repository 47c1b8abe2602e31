"""Conversion of the examples of a TFDS text data set to JSON document records."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from tome.corpus.sources.jsonl import MAX_NAME_LENGTH
from tome.errors import TomeError
from tome.io.paths import Location
from tome.io.records import Record
from tome.io.tfds import Shard, add_default_split, find_split, get_feature_values, read_shard
from tome.io.tfrecord import Features

_WIKI40B_MARKER = re.compile(r"\s*_START_(ARTICLE|SECTION|PARAGRAPH)_\s*")
_MENTION_FIELDS = ("start", "end", "entity")


@dataclass(frozen=True)
class TextShard:
    shard: Shard
    feature: str  # name of the text feature


def list_text_shards(location: Location) -> list[TextShard]:
    split = find_split(add_default_split(location, "train"))
    if not split.text_features:
        raise TomeError(f"{location} has no text feature.")
    feature = split.feature or (split.text_features[0] if len(split.text_features) == 1 else "text")
    if feature not in split.text_features:
        choices = ", ".join(f"#{name}" for name in split.text_features)
        raise TomeError(f"{location} has no text feature '{feature}'. Append one of: {choices}")
    return [TextShard(shard, feature) for shard in split.shards]


def read_documents(file: BinaryIO, source: TextShard) -> Iterator[tuple[str, Record]]:
    for location, features in read_shard(file, source.shard):
        yield location, _convert_example(features, source.feature, location)


def _convert_example(features: Features, feature: str, location: str) -> Record:
    def get_scalar(name: str) -> str | int | None:
        return values[0] if len(values := get_feature_values(features, name, location)) == 1 else None

    text, title = get_scalar(feature), get_scalar("title") if feature != "title" else None
    if isinstance(text, str) and text.lstrip().startswith("_START_ARTICLE_"):
        title, text = _parse_wiki40b(text)
    document_id = get_scalar("id")
    if document_id is None and not title and len(str(url := get_scalar("url"))) <= MAX_NAME_LENGTH:
        document_id = url
    columns = [get_feature_values(features, f"mentions/{name}", location) for name in _MENTION_FIELDS]
    has_mentions = feature == "text" and len(set(map(len, columns))) == 1
    spans = zip(*columns, strict=True) if has_mentions else ()
    mentions = [dict(zip(_MENTION_FIELDS, span, strict=True)) for span in spans]
    return {"id": document_id, "title": title, "text": text, "mentions": mentions}


def _parse_wiki40b(markup: str) -> tuple[str, str]:
    """Returns the title and paragraph text of a Wiki-40B article. Headings are omitted, as for XML dumps."""
    _, _, title, *fields = _WIKI40B_MARKER.split(markup)
    paragraphs = (text for marker, text in zip(fields[::2], fields[1::2], strict=True) if marker == "PARAGRAPH")
    return title, "\n".join(paragraphs).replace("_NEWLINE_", "\n")
