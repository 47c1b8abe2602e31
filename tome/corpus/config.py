"""The configuration of corpus preparation, and the report that it produces."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from tome.config import PositiveInt
from tome.corpus.notices import Notice


@dataclass(frozen=True)
class Preparation:
    tokenizer: str | None = None  # Hub model, directory or tokenizer.json; None trains one on the corpus
    vocab_size: PositiveInt = 30_522  # maximum size of a trained vocabulary
    passage_length: Annotated[int, msgspec.Meta(ge=8)] = 128  # tokens, with CLS, SEP and title, without markers
    sentences_per_passage: PositiveInt | None = None  # maximum; None fills each passage
    titles: bool = True  # each passage starts with its document's title, as a mention of the subject
    mark_repeats: bool = True  # later repeats of an anchor in the same document
    mark_subject: bool = True  # the document's title, the title without its "(suffix)", and a person's surname
    cluster_size: PositiveInt = 256  # passages per cluster of related documents
    auto_link: bool = False  # `memory add` and `sync` title and link plain documents, as `tome index` does
    require_mentions: bool = True  # rejects input that has no linked mention and no title
    namespaces: tuple[str, ...] = ()  # names or numbers of the wiki namespaces to read besides the main one


@dataclass(frozen=True)
class PreparationReport:
    documents: int
    passages: int
    hyperlinks: int  # linked mentions present in the input
    linked_mentions: int  # hyperlinks, inferred mentions and title mentions
    entities: int
    tokens: int
    dropped: dict[str, int]  # count by cause; zero counts are omitted
    notices: tuple[Notice, ...] = ()  # the same causes with examples, and `shared_titles`
