"""The open QA baseline: BM25 over paragraphs, then a public reader in PyTorch, at the same precision as tome."""

import itertools
from collections.abc import Sequence
from typing import Any

import bm25s
import numpy as np
import torch
import transformers

from tome.search.devices import get_cpu_features

READER = "deepset/roberta-base-squad2"
_PASSAGE_COUNT = 5
_BATCH_SIZE = 8
_MAX_ANSWER_TOKENS = 30


class RetrieveAndRead:
    """Answers with the span that has the largest margin over no answer, and abstains unless that is positive."""

    def __init__(self, documents: Sequence[dict[str, str]]) -> None:
        paragraphs = [(document["title"], text) for document in documents for text in document["text"].split("\n\n")]
        self._passages = [f"{title}: {text}" for title, text in paragraphs]
        self._index = bm25s.BM25()
        self._index.index(bm25s.tokenize(self._passages, show_progress=False), show_progress=False)
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(READER)
        dtype = "bfloat16" if get_cpu_features().has_bfloat16 else "float32"
        self._model = transformers.AutoModelForQuestionAnswering.from_pretrained(READER, dtype=dtype)

    @torch.inference_mode()
    def answer_questions(self, questions: Sequence[str]) -> list[str | None]:
        queries = bm25s.tokenize(list(questions), show_progress=False)
        passage_ids, _ = self._index.retrieve(queries, k=_PASSAGE_COUNT, show_progress=False)
        pairs = [(index, self._passages[passage_id]) for index, ids in enumerate(passage_ids) for passage_id in ids]
        pairs.sort(key=lambda pair: len(pair[1]))  # minimizes padding, across questions too
        best: list[tuple[float, str | None]] = [(0.0, None)] * len(questions)
        for batch in itertools.batched(pairs, _BATCH_SIZE if len(questions) > 1 else 1, strict=False):
            texts = [questions[index] for index, _ in batch], [passage for _, passage in batch]
            options = {"truncation": "only_second", "max_length": 384, "padding": True, "return_tensors": "pt"}
            inputs = self._tokenizer(*texts, return_offsets_mapping=True, **options)
            offsets = inputs.pop("offset_mapping").numpy()
            outputs = self._model(**inputs)
            start_logits, end_logits = outputs.start_logits.float().numpy(), outputs.end_logits.float().numpy()
            for row, (index, passage) in enumerate(batch):
                is_passage = np.array([sequence_id == 1 for sequence_id in inputs.sequence_ids(row)])
                is_allowed = np.tril(np.triu(np.outer(is_passage, is_passage)), _MAX_ANSWER_TOKENS - 1)
                scores = start_logits[row, :, None] + end_logits[row]
                margins = np.where(is_allowed, scores - scores[0, 0], -np.inf)
                start, end = np.unravel_index(margins.argmax(), margins.shape)
                if margins[start, end] > best[index][0]:
                    best[index] = margins[start, end], passage[offsets[row, start, 0] : offsets[row, end, 1]]
        return [text for _, text in best]
