"""Training examples for BERT+Entity: an entity label for each token."""

import numpy as np

from tome.projects.bert_entity.model import BertEntityBatch, BertEntityConfig
from tome.ragged import concatenate_ranges
from tome.tasks.batching import PerExampleDataset, pad_to_length
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.pretraining.hyperlinks import HyperlinkSource

_MIN_SOFT_LABEL_PROBABILITY = 0.05  # the mention probability at which an unlinked phrase gets a soft label


class BertEntityDataset(HyperlinkSource, PerExampleDataset):
    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        super().__init__(inputs, split)
        self._config = inputs.require_config(BertEntityConfig)
        entities = self.corpus.catalogue.list_most_linked(self._config.entities)
        self._row_by_entity = np.full(len(self.corpus.catalogue) + 1, -1, np.int32)
        self._row_by_entity[entities] = np.arange(len(entities))

    def get_example(self, index: int, rng: np.random.Generator) -> BertEntityBatch:
        length, (tokens, start, stop, entities, _) = self._config.tokens, self.get_linked_text(index)
        # An encyclopedia leaves most repeated mentions unlinked, so a known phrase gets its link rate as a soft label.
        matches, is_linked = self.get_priors(index).match_phrases(tokens.text), np.zeros(len(tokens.text) + 1, int)
        is_linked[1 + concatenate_ranges(start, stop - start)] = 1
        is_unlinked = is_linked.cumsum()[matches.stop] == is_linked.cumsum()[matches.start]
        soft = matches.select_longest_matches(
            is_unlinked & (matches.mention_probability >= _MIN_SOFT_LABEL_PROBABILITY)
        )
        span_certainty = np.r_[np.ones(len(start)), soft.mention_probability * soft.statistics.prior]

        token_start = tokens.word_start[np.r_[start, soft.start]]
        token_counts = tokens.word_stop[np.r_[stop, soft.stop] - 1] - token_start
        positions = 1 + concatenate_ranges(token_start, token_counts)
        rows, certainty = np.full(len(tokens.ids) + 1, -1, np.int32), np.zeros(len(tokens.ids) + 1, np.float32)
        rows[positions] = self._row_by_entity[np.r_[entities, soft.statistics.entity]].repeat(token_counts)
        certainty[positions] = span_certainty.repeat(token_counts)
        ids, rows = tokens.add_special_tokens(0, length - 2), pad_to_length(rows[: length - 1], length, -1)
        certainty = pad_to_length(certainty, length) * (rows >= 0)
        return BertEntityBatch(pad_to_length(ids, length), np.array(len(ids)), rows, certainty, np.array(True))
