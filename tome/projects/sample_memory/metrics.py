"""Metrics of the sample memory: exact match for parses, and BLEU for translations."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tome.projects.sample_memory.targets import get_tree_shape, split_pieces
from tome.tasks.examples import Example
from tome.tasks.metrics.scoring import Scores, group_indices_by_relation, score_ratios

_MAX_RARE_COUNT = 2  # a tree shape is rare if at most this many samples have it


def score_translations(examples: Sequence[Example], predictions: Sequence[str]) -> Scores:
    import sacrebleu

    bleu = sacrebleu.corpus_bleu(predictions, [[example.answers[0] for example in examples]])
    return Scores(len(examples), {"bleu": bleu.score / 100}, {})


def score_parses(examples: Sequence[Example], predictions: Sequence[str], samples: Sequence[Example]) -> Scores:
    """Computes exact match overall, per domain, and for the tree shapes that are unseen or rare in `samples`."""
    pairs = zip(predictions, (example.answers[0] for example in examples), strict=True)
    is_correct = np.array([split_pieces(actual, True) == split_pieces(gold, True) for actual, gold in pairs])
    shape_counts = Counter(get_tree_shape(sample.answers[0]) for sample in samples)
    counts = np.array([shape_counts[get_tree_shape(example.answers[0])] for example in examples])
    masks = {"": counts >= 0, "_unseen_shapes": counts == 0, "_rare_shapes": (counts > 0) & (counts <= _MAX_RARE_COUNT)}
    ratios = {f"exact_match{suffix}": (is_correct & mask, mask) for suffix, mask in masks.items() if mask.any()}
    domains = ((name, is_correct[rows]) for name, rows in group_indices_by_relation(examples).items() if name)
    by_domain = {name: {"examples": len(results), "exact_match": float(results.mean())} for name, results in domains}
    return dataclasses.replace(score_ratios(ratios, len(examples)), relations=by_domain)
