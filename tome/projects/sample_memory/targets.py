"""Alignment of a target, which is a parse tree or a translation, with the words of its source."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tome.errors import TomeError
from tome.tasks.examples import Example
from tome.text.phrases import WORD_PATTERN

CLOSE = "]"
CONTINUATION_PREFIX = "##"  # marks a piece that follows the previous piece without whitespace

_PIECE = re.compile(rf"\d+|{WORD_PATTERN.pattern}|\S")
_TREE_PIECE = re.compile(rf"\[[^\s\[\]]+:[^\s\[\]]+|\d+|{WORD_PATTERN.pattern}|\S")
_MIN_DICE_COEFFICIENT = 0.2


class Span(NamedTuple):
    first: int  # source word indices, inclusive; `len(words)` denotes the end of the source
    last: int
    symbols: list[str]  # the symbols that precede a word, or a node's label, or a word's translation
    context: list[str]  # the labels of a word's ancestors, innermost first; or of a node's children


class Analysis(NamedTuple):
    output: list[int | str]  # the index of a source word to copy, or a symbol
    words: list[Span]
    nodes: list[Span]  # the first is the root, which represents the entire sample
    innermost: dict[int, int]  # maps a word index to the index of its parent node


def split_pieces(text: str, is_tree: bool = False) -> list[str]:
    return (_TREE_PIECE if is_tree else _PIECE).findall(text)


def split_target(sample: Example, is_tree: bool) -> list[str]:
    """Splits the target of `sample`. A continuation that is a source word follows a bare prefix, to allow copying."""
    target = sample.answers[0]
    if is_tree:
        return split_pieces(target, is_tree)
    words, pieces = set(split_pieces(sample.text)), []
    for start, end in find_piece_spans(target):
        piece, is_joined = target[start:end], bool(target[:start][-1:].strip())
        prefix = CONTINUATION_PREFIX if is_joined else ""
        pieces += [prefix, piece] if is_joined and piece.isalnum() and piece in words else [prefix + piece]
    return pieces


def find_piece_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _PIECE.finditer(text)]


def is_label(piece: str) -> bool:
    return len(piece) > 1 and piece[0] == "["


def has_tree_targets(samples: Sequence[Example]) -> bool:
    return 2 * sum(is_label(split_pieces(sample.answers[0], True)[0]) for sample in samples[:100]) > len(samples[:100])


def get_tree_shape(tree: str) -> tuple[str, ...]:
    """Returns the labels and closing brackets of `tree`, without its words."""
    return tuple(piece for piece in split_pieces(tree, True) if is_label(piece) or piece == CLOSE)


def validate_tree(sample: Example) -> None:
    shape = get_tree_shape(sample.answers[0])
    if not shape or shape[0] == CLOSE or shape[-1] != CLOSE or 2 * shape.count(CLOSE) != len(shape):
        raise TomeError(f"{sample.location}: expected a tree with balanced brackets: `[IN:PLAY [SL:SONG Help ] ]`.")


def _replace_copied_words(words: list[str], target: list[str], is_tree: bool) -> list[int | str]:
    """Replaces each piece of `target` that is in `words` with its index, preferring the first after the last copy."""
    output: list[int | str] = []
    next_index = 0
    for piece in target:
        if piece in words and not (is_tree and piece == CLOSE):
            next_index = 1 + words.index(piece, next_index if piece in words[next_index:] else 0)
            output.append(next_index - 1)
        else:
            output.append(piece)
    return output


def analyze_tree(words: list[str], tree: str) -> Analysis:
    output = _replace_copied_words(words, split_pieces(tree, True), is_tree=True)
    nodes, open_nodes, spans, innermost, pending = list[Span](), list[int](), [], {}, list[str]()
    for item in output:
        if isinstance(item, int):
            spans.append(Span(item, item, pending, [nodes[node].symbols[0] for node in reversed(open_nodes)]))
            for node in open_nodes:
                nodes[node] = nodes[node]._replace(first=min(nodes[node].first, item), last=max(nodes[node].last, item))
            innermost[item], pending = open_nodes[-1] if open_nodes else 0, []
            continue
        pending.append(item)
        if is_label(item):
            if open_nodes:
                nodes[open_nodes[-1]].context.append(item)
            open_nodes.append(len(nodes))
            nodes.append(Span(len(words), -1, [item], []))
        elif item == CLOSE and open_nodes:
            open_nodes.pop()
    return Analysis(output, [*spans, Span(len(words), len(words), pending, [])], nodes, innermost)


class WordAligner:
    """Aligns each source word with the target word that has the highest Dice coefficient with it over `samples`."""

    def __init__(self, samples: Sequence[Example]) -> None:
        self._samples_by_piece: tuple[dict[str, set[int]], dict[str, set[int]]] = ({}, {})
        for index, sample in enumerate(samples):
            for side, pieces in enumerate((split_pieces(sample.text), split_target(sample, is_tree=False))):
                for piece in pieces:
                    self._samples_by_piece[side].setdefault(piece, set()).add(index)
        self._get_dice = functools.lru_cache(1 << 20)(self._compute_dice)

    def _compute_dice(self, source: str, target: str) -> float:
        left, right = self._samples_by_piece[0].get(source, set()), self._samples_by_piece[1].get(target, set())
        return 2 * len(left & right) / max(len(left) + len(right), 1)

    def __call__(self, words: list[str], target: list[str]) -> Analysis:
        spans = []
        for index, word in enumerate(words):
            # Ties go to the piece with the closest relative position.
            offsets = ((position + 0.5) / len(target) - (index + 0.5) / len(words) for position in range(len(target)))
            dice, _, best = max((self._get_dice(word, piece), -abs(next(offsets)), piece) for piece in target)
            if dice >= _MIN_DICE_COEFFICIENT:
                spans.append(Span(index, index, [] if best in words else [best], []))
        root = Span(len(words), -1, target[:1], target[1:])
        return Analysis(_replace_copied_words(words, target, is_tree=False), spans, [root], {})


def collect_symbols(samples: Sequence[Example], is_tree: bool) -> list[str]:
    """Returns the target pieces of `samples` that cannot be copied from the source, by descending frequency."""
    counts: Counter[str] = Counter()
    for sample in samples:
        counts.update({*split_target(sample, is_tree)} - ({*split_pieces(sample.text)} - {CLOSE}))
    return sorted(counts, key=lambda symbol: (-counts[symbol], symbol))
