"""The passages of a corpus as plain text with hyperlinks: training data for the linkers and ReadTwice."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Int

from tome.corpus import Corpus
from tome.corpus.passages import strip_title
from tome.errors import TomeError
from tome.linking.priors import Priors
from tome.linking.tokens import TokenSequence
from tome.linking.words import SpanIndices, WordSequence
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.pretraining.mlm import find_duplicates

_ARTICLE_SEARCH_RADIUS = 512  # passages on each side that are searched for the rest of an article
_MAX_VALIDATION_PASSAGES = 16_384


class LinkedText(NamedTuple):
    tokens: TokenSequence
    start: SpanIndices  # word indices
    stop: SpanIndices
    entity: Int[np.ndarray, "spans"]  # 0 for an unlinked mention
    subject: int  # the entity that the article describes, or 0


class HyperlinkSource:
    """The passages of `split`, retokenized with the model's tokenizer. The last articles form the validation split."""

    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        if inputs.corpus is None:
            raise TomeError("This model trains on the hyperlinks of a prepared corpus, but CORPUS is not set.")
        self.corpus, self.tokenizer, passage_count = inputs.corpus, inputs.require_tokenizer(), len(inputs.corpus)
        validation_count = min(int(passage_count * inputs.holdout.validation), _MAX_VALIDATION_PASSAGES)
        train_count = self._find_article(passage_count - validation_count).stop if validation_count else passage_count
        self._passages: Sequence[int] = range(train_count)
        if split == "validation":
            passages = np.arange(train_count, passage_count)
            self._passages = passages[~find_duplicates(self.corpus, passages)].tolist()

    def __len__(self) -> int:
        return len(self._passages)

    def get_linked_text(self, index: int, max_passages: int = 1) -> LinkedText:
        """Returns up to `max_passages` consecutive passages of one article, including passage `index`, as one text."""
        passage = self._passages[index]
        article = self._find_article(passage) if max_passages > 1 else range(passage, passage + 1)
        passage = max(article.start, min(passage, article.stop - max_passages))
        body, mentions = "", []
        for row in self.corpus.table(passage, min(article.stop, passage + max_passages)).to_pylist():
            passage_body, spans = _extract_body(row)
            mentions += [(start + len(body), end + len(body), entity) for start, end, entity in spans]
            body += f"{passage_body}\n"
        text = WordSequence([body[:-1]])
        char_start, char_end, entity = np.array(mentions, np.int64).reshape(-1, 3).T
        start, stop = text.to_word_spans(char_start, char_end)
        # A word span cannot represent a mention that contains no word, or shares a word with the previous mention.
        mask = (start < stop) & (start >= np.append(0, np.maximum.accumulate(stop)[:-1])[: len(start)])
        subject = self.corpus.catalogue.entity(row["title"])
        return LinkedText(TokenSequence(text, self.tokenizer), start[mask], stop[mask], entity[mask], subject)

    def get_priors(self, index: int) -> Priors:
        """Returns the catalog's priors without the counts from the article of passage `index`."""
        return _compute_held_out_priors(self.corpus, self._find_article(self._passages[index]))

    def _find_article(self, passage: int) -> range:
        """Returns the range of passages that have the same document as `passage`."""
        start = max(0, passage - _ARTICLE_SEARCH_RADIUS)
        documents = self.corpus.table(start, passage + _ARTICLE_SEARCH_RADIUS)["document"]
        (offsets,) = np.nonzero(pc.equal(documents, documents[passage - start]).to_numpy())
        return range(start + offsets[0], start + offsets[-1] + 1)


@functools.lru_cache(maxsize=4096)
def _compute_held_out_priors(corpus: Corpus, article: range) -> Priors:
    rows = corpus.table(article.start, article.stop).drop_columns(["tokens", "start", "end"]).to_pylist()
    bodies = map(_extract_body, rows)
    links = [(body[start:end], entity) for body, spans in bodies for start, end, entity in spans if entity]
    anchor_texts, entities = [text for text, _ in links], [entity for _, entity in links]
    return Priors(corpus.catalogue).exclude_article(anchor_texts, entities, corpus.catalogue.entity(rows[0]["title"]))


def _extract_body(row: dict[str, Any]) -> tuple[str, list[tuple[int, int, int]]]:
    """Returns a passage's text without its title, and its `(start, end, entity)` mentions relative to that text."""
    text = strip_title(row["text"], row["title"])
    offset, spans = len(row["text"]) - len(text), zip(row["char_start"], row["char_end"], row["entity"], strict=True)
    return text, [(start - offset, end - offset, entity) for start, end, entity in spans if start >= offset]
