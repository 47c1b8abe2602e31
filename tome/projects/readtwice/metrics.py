"""Matching free-text answers to spans of a document, and scoring predicted answers."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tome.linking.words import WordSequence
from tome.tasks.examples import Example
from tome.tasks.metrics import text_answers
from tome.tasks.metrics.scoring import Scores, score_ratios
from tome.tasks.tfidf import extract_terms

_ANSWER_SCORERS = {"hotpotqa": text_answers.score_hotpotqa_answer, "triviaqa": text_answers.score_triviaqa_answer}
_BETA = 1.2  # ROUGE-L's weight on recall, as NarrativeQA is scored
_MIN_RELATIVE_ROUGE = 0.9  # a gold span must reach this fraction of the best span's ROUGE-L
_MIN_ROUGE = 0.4  # below this, the best span shares only a word such as "the" with the answer


def _compute_lcs_lengths(words: Sequence[str], reference: Sequence[str]) -> Iterator[int]:
    """Yields the length of the longest common subsequence of `reference` and each prefix of `words`."""
    row = [0] * (len(reference) + 1)
    for word in words:
        previous, row = row, [0]
        for index, other in enumerate(reference):
            row.append(previous[index] + 1 if word == other else max(previous[index + 1], row[index]))
        yield row[-1]


def _compute_f_score(precision: float, recall: float) -> float:
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision) if recall else 0.0


def compute_rouge_l(words: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Computes ROUGE-L from the maximum precision and the maximum recall of `words` over `references`."""
    matches = [(max(_compute_lcs_lengths(words, text)), len(text)) for text in references if text and words]
    precision = max((common / len(words) for common, _ in matches), default=0.0)
    return _compute_f_score(precision, max((common / length for common, length in matches), default=0.0))


def find_answer_spans(
    text: WordSequence, answers: Sequence[str], max_length: int, is_exact: bool
) -> list[tuple[int, int]]:
    """Returns the word spans of `text` that equal one of `answers` if `is_exact`, or else have a near-best ROUGE-L."""
    scored = []
    for reference in {tuple(extract_terms(answer)) for answer in answers} - {()}:
        is_shared = np.isin(text.word_hashes, WordSequence([" ".join(reference)]).word_hashes)
        sums = np.append(0, is_shared.cumsum())
        length, (starts,) = len(reference) if is_exact else max_length, np.nonzero(is_shared)
        shared_counts = sums[np.minimum(starts + length, len(text))] - sums[starts]
        for start in starts[shared_counts >= len(reference) * (1 if is_exact else _MIN_ROUGE / 2)].tolist():
            stop = start + length if is_exact else min(start + length, text.sentence_stop[start])
            words = [word.casefold() for word in text.words[start:stop]]
            for count, common in enumerate(_compute_lcs_lengths(words, reference), start=1):
                scored.append((_compute_f_score(common / count, common / len(reference)), start, start + count))
    min_score = 1 - 1e-9 if is_exact else max(_MIN_ROUGE, _MIN_RELATIVE_ROUGE * max(scored, default=(0,))[0])
    return sorted({(start, stop) for score, start, stop in scored if score >= min_score})


def score_answers(task: str, examples: Sequence[Example], answers: Sequence[str]) -> Scores:
    """Scores the predicted `answers`. Confidence intervals resample documents, not individual questions."""
    score_answer = _ANSWER_SCORERS.get(task, text_answers.score_squad_answer)
    hypotheses = list(map(_normalize_narrativeqa, answers))
    references = [list(map(_normalize_narrativeqa, example.answers)) for example in examples]
    pairs = zip(hypotheses, references, strict=True)
    rouge_scores = (compute_rouge_l(output.split(" "), [text.split(" ") for text in texts]) for output, texts in pairs)
    rows = [
        (rouge, *score_answer(answer, example.get_references()))
        for rouge, answer, example in zip(rouge_scores, answers, examples, strict=True)
    ]
    documents = np.unique([example.source for example in examples], return_inverse=True)[1]
    columns = zip(("rouge_l", *text_answers.AnswerScore._fields), np.array(rows, float).T, strict=True)
    ratios = {name: (np.bincount(documents, column), np.bincount(documents)) for name, column in columns}
    scores = score_ratios(ratios, len(rows))
    scores.metrics.update(_compute_bleu(hypotheses, references))
    return scores


def _normalize_narrativeqa(text: str) -> str:
    """Lowercases `text` and strips a final period, as the ReadTwice paper does. Other punctuation stays attached."""
    return text.lower().rstrip(" .").strip()


def _compute_bleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Computes corpus BLEU with the COCO caption scorer's epsilons, which matter if few answers have four words."""
    import sacrebleu

    streams = list(itertools.zip_longest(*references))
    bleu = sacrebleu.BLEU(tokenize="none", force=True).corpus_score(hypotheses, streams)
    precisions = (np.array(bleu.counts) + 1e-15) / (np.array(bleu.totals) + 1e-9)
    return {f"bleu_{order}": float(bleu.bp * precisions[:order].prod() ** (1 / order)) for order in (1, 4)}
