"""Reranking of the trees from a beam search, by well-formedness and by whether the samples have similar nodes."""

from collections.abc import Iterator, Sequence

from tome.projects.sample_memory.targets import CLOSE, Analysis, analyze_tree, get_tree_shape, split_pieces
from tome.tasks.examples import Example

# Penalties in nats: for a malformed tree, for an unseen set of children, and for an unseen parent-child pair.
_MALFORMED_PENALTY, _UNSEEN_SIGNATURE_PENALTY, _UNSEEN_CHILD_PENALTY = 9.0, 2.0, 3.0


class BeamReranker:
    def __init__(self, samples: Sequence[Example], checks_signatures: bool) -> None:
        self._checks_signatures, self._known_patterns, complete_count = checks_signatures, set[tuple[str, ...]](), 0
        for sample in samples:
            analysis = analyze_tree(words := split_pieces(sample.text), sample.answers[0])
            complete_count += _copies_all_words(analysis, words)
            self._known_patterns.update(pattern for pattern, _ in _list_patterns(analysis))
        self._requires_all_words = complete_count > 0.9 * len(samples)  # true for TOP, false for MTOP

    def __call__(self, text: str, trees: Sequence[tuple[str, float]]) -> str:
        """Returns the best of the `(tree, log-probability)` pairs in `trees`, after subtracting penalties."""
        return max(trees, key=lambda tree: tree[1] - self.compute_penalty(text, tree[0]))[0]

    def compute_penalty(self, text: str, tree: str) -> float:
        analysis, shape = analyze_tree(words := split_pieces(text), tree), get_tree_shape(tree)
        is_malformed = 2 * shape.count(CLOSE) != len(shape)
        is_malformed |= self._requires_all_words and not _copies_all_words(analysis, words)
        penalties = (penalty for pattern, penalty in _list_patterns(analysis) if pattern not in self._known_patterns)
        return _MALFORMED_PENALTY * is_malformed + self._checks_signatures * sum(penalties)


def _copies_all_words(analysis: Analysis, words: list[str]) -> bool:
    return [item for item in analysis.output if isinstance(item, int)] == list(range(len(words)))


def _list_patterns(analysis: Analysis) -> Iterator[tuple[tuple[str, ...], float]]:
    """Yields each node's signature and parent-child pairs, with the penalty that applies if no sample has them."""
    for _, _, label, children in analysis.nodes:
        yield (*label, *sorted(children)), _UNSEEN_SIGNATURE_PENALTY
        yield from (((CLOSE, *label, child), _UNSEEN_CHILD_PENALTY) for child in children)
