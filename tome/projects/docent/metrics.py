"""Ranking metrics for DOCENT: the tags of each entity, and the entities of each tag."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import scipy
from jaxtyping import Float

from tome.projects.docent.dataset import assign_splits
from tome.tasks.holdout import Holdout, HoldoutSplit
from tome.tasks.metrics.ranking import compute_average_precision, compute_roc_auc
from tome.tasks.metrics.scoring import Scores, score_ratios
from tome.tasks.readers.tags import TagJudgment

TagScorer = Callable[[Sequence[str]], Float[np.ndarray, "tags entities"]]
Subsets = dict[str, list[TagJudgment]]  # keyed by the prefix of their metric names

_RECALL_CUTOFF = 10
_ENTITIES_PREFIX = "held_out_entities_"


def select_held_out_pairs(judgments: Sequence[TagJudgment], holdout: Holdout, split: HoldoutSplit) -> Subsets:
    """Selects the entities of `split` with training tags, and its tags with all entities but those of later splits."""
    assigned = assign_splits(judgments, holdout)
    by_entity = [item for entity_split, tag_split, item in assigned if (entity_split, tag_split) == (split, "train")]
    if split == "train":
        return {"": by_entity}
    by_tag = [
        item
        for entity_split, tag_split, item in assigned
        if tag_split == split and (split == "test" or entity_split in ("train", split))
    ]
    return {_ENTITIES_PREFIX: by_entity, "held_out_tags_": by_tag}


def score_tags(scorer: TagScorer, names: Sequence[str], subsets: Subsets) -> Scores:
    """Scores each of `subsets`. If a subset has only positive labels, its unlabeled pairs count as negatives."""
    metrics: dict[str, float] = {}
    intervals: dict[str, tuple[float, float]] = {}
    for prefix, judgments in subsets.items():
        for group in _score_rankings(scorer, names, judgments, prefix == _ENTITIES_PREFIX) if judgments else ():
            ratios = {prefix + name: (np.array(values), np.ones(len(values))) for name, values in group.items()}
            scores = score_ratios(ratios, 0)
            metrics, intervals = metrics | scores.metrics, intervals | scores.intervals
    return Scores(sum(map(len, subsets.values())), metrics, intervals)


def _score_rankings(
    scorer: TagScorer, names: Sequence[str], judgments: Sequence[TagJudgment], labeled_only: bool
) -> list[dict[str, list[float]]]:
    """Returns metrics per entity that has both positive and negative tags, and per tag as a query over entities.

    With `labeled_only`, a tag ranks only the entities in `judgments`, since the others' labels are in another split.
    """
    tag_rows = {tag: row for row, tag in enumerate(sorted({judgment.tag for judgment in judgments}))}
    scores, entity_columns = scorer(list(tag_rows)), {name: column for column, name in enumerate(names)}
    labels, is_positive_only = np.zeros(scores.shape, np.int8), all(judgment.applies for judgment in judgments)
    for entity, tag, applies in judgments:
        labels[tag_rows[tag], entity_columns[entity]] = 1 if applies else -1

    by_entity, by_tag = defaultdict(list), defaultdict(list)
    for column, label in zip(scores.T, labels.T, strict=True):
        column, is_positive = column[(label != 0) | is_positive_only], label[(label != 0) | is_positive_only] > 0
        if is_positive.any() and not is_positive.all():
            by_entity["map"].append(compute_average_precision(column, is_positive))
            by_entity["auc"].append(compute_roc_auc(column, is_positive))
            by_entity["precision_at_1"].append(float(is_positive[column == column.max()].mean()))
    is_ranked = labels.any(0) | (not labeled_only)
    for row, label in zip(scores[:, is_ranked], labels[:, is_ranked], strict=True):
        if len(ranks := scipy.stats.rankdata(-row)[label > 0]):
            by_tag["search_mrr"].append(1 / ranks.min())
            by_tag[f"search_recall_at_{_RECALL_CUTOFF}"].append(float((ranks <= _RECALL_CUTOFF).mean()))
    return [dict(by_entity), dict(by_tag)]
