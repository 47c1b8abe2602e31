"""Tag prediction and entity search with a trained DOCENT model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import scipy
from jaxtyping import Float, Int

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError, suggest_closest_name
from tome.inference.predictor import Predictor
from tome.inference.reply import Answer, Reply
from tome.inference.runner import ModelRunner
from tome.io.delimited import ColumnSpec, parse_table_or_json
from tome.io.file_sets import read_items
from tome.io.paths import Location
from tome.io.records import to_optional_string
from tome.projects.docent.dataset import add_special_tokens, create_text_example, read_known_tags
from tome.projects.docent.metrics import score_tags, select_held_out_pairs
from tome.projects.docent.model import DocentConfig
from tome.search import top_k
from tome.storage import compute_fingerprint
from tome.tasks.batching import stack_examples
from tome.tasks.holdout import HoldoutSplit, parse_holdout
from tome.tasks.markers import get_padded_length
from tome.tasks.metrics.scoring import Scores
from tome.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

NAMES_FILE = "names.json"
_RESULT_COUNT = 10
_COLUMNS = ColumnSpec("question", ("entity",))


def apply_to_texts(
    runner: ModelRunner[DocentConfig], function: Callable, tokenizer: Tokenizer, texts: Sequence[str]
) -> list[Any]:
    """Applies the compiled `function` of a `TagBatch` to each of `texts`, truncated to `config.tokens`."""
    config = runner.config
    sequences = [add_special_tokens(ids, config, tokenizer, config.tokens) for ids in tokenizer.encode_batch(texts)]

    def create_inputs(indices: Int[np.ndarray, "batch"]) -> tuple:
        length = get_padded_length(len(sequences[indices[0]]), config.tokens)
        return (stack_examples([create_text_example(sequences[index], length) for index in indices]),)

    return runner.map_examples(function, list(map(len, sequences)), create_inputs, 64, "Encoding")


class DocentPredictor(Predictor[DocentConfig]):
    TASKS = ("tag_prediction",)

    def __init__(self, checkpoint: Checkpoint, config: DocentConfig, *, split: HoldoutSplit | None = None) -> None:
        super().__init__(checkpoint, config)
        names, self._split = msgspec.json.decode(checkpoint.read_file(NAMES_FILE)), split
        self.entities: list[str] = names["entities"]
        self.tags: list[str] = names["tags"]  # those seen in fine-tuning
        self.vectors: Float[np.ndarray, "entities width"] = self.compile_function(lambda model: model.vectors)()
        self._encoder = self.compile_function(lambda model, batch: model.compute_tag_query(model.embed_texts(batch)))

    def compute_tag_logits(self, texts: Sequence[str]) -> Float[np.ndarray, "texts entities"]:
        """Returns the logit that each of `texts`, used as a tag, applies to each entity."""
        queries, bias = self._encode_tags(texts)
        return queries @ self.vectors.T + bias[:, None]

    def search_entities(self, texts: Sequence[str], count: int = _RESULT_COUNT) -> list[list[tuple[str, float]]]:
        """Returns the top `count` entities for each of `texts`, with the probability that it applies as a tag."""
        queries, bias = self._encode_tags(texts)
        scores, rows = map(np.asarray, top_k(queries, self.vectors, min(count, len(self.entities))))
        rankings = zip(rows.tolist(), scipy.special.expit(scores + bias[:, None]).tolist(), strict=True)
        return [[(self.entities[row], score) for row, score in zip(*ranking, strict=True)] for ranking in rankings]

    def ask(self, question: str, *, answers: int = 5, evidence: int = 3) -> Reply:
        return Reply(question, None, [Answer(*result, []) for result in self.search_entities([question], answers)[0]])

    def evaluate_task(self, task: str, data: Location) -> Scores:
        """Scores the judgments in `data`. If it is the fine-tuning file, only its held-out pairs are scored."""
        judgments, directory = read_known_tags(str(data), self.entities), self.checkpoint.stage_directory
        settings, split = self.checkpoint.metadata.fixed, self._split or "test"
        if settings.get("questions") != compute_fingerprint(judgments):
            if self._split:
                raise TomeError(
                    f"--split applies only to the fine-tuning file of {directory} (fingerprint "
                    f"{settings.get('questions')}), but {data} has the fingerprint {compute_fingerprint(judgments)}."
                )
            if self.tags:
                log.warning("%s is not the model's fine-tuning file, so all its pairs are scored.", data)
            return score_tags(self.compute_tag_logits, self.entities, {"": judgments})
        subsets = select_held_out_pairs(judgments, parse_holdout(settings["holdout"]), split)
        if not any(subsets.values()):
            raise TomeError(f"The '{split}' split of {data} is empty for {directory}. Set Holdout.{split} in training.")
        return score_tags(self.compute_tag_logits, self.entities, subsets)

    def predict_file(self, data: Location) -> Iterator[Any]:
        """Yields the top entities for each record with a `question`, and the top tags for one with an `entity`."""
        rows, requests = {name: row for row, name in enumerate(self.entities)}, []
        for location, record in read_items(data, partial(parse_table_or_json, columns=_COLUMNS), "records"):
            question, entity = (to_optional_string(record.get(key)) or "" for key in ("question", "entity"))
            if entity and entity not in rows and not question:
                suggestion = suggest_closest_name(entity, rows, "Use its title in the corpus.")
                raise TomeError(f"{location}: unknown entity '{entity}'. {suggestion}")
            if not question and not (entity and self.tags):
                raise TomeError(f'{location}: expected a "question", or an "entity" for a model fine-tuned on tags.')
            requests.append((question, entity))
        rankings = iter(self.search_entities([question for question, _ in requests if question]))
        queries, bias = self._encode_tags([] if all(question for question, _ in requests) else self.tags)
        for question, entity in requests:
            if question:
                entities = [{"entity": name, "probability": probability} for name, probability in next(rankings)]
                yield {"question": question, "entities": entities}
            else:
                scores = scipy.special.expit(queries @ self.vectors[rows[entity]] + bias)
                top_indices = np.argsort(-scores, kind="stable")[:_RESULT_COUNT]
                tags = [{"tag": self.tags[index], "probability": float(scores[index])} for index in top_indices]
                yield {"entity": entity, "tags": tags}

    def _encode_tags(self, texts: Sequence[str]) -> tuple[Float[np.ndarray, "texts width"], Float[np.ndarray, "texts"]]:
        outputs = apply_to_texts(self, self._encoder, self.tokenizer, texts)
        queries = np.array([query for query, _ in outputs]).reshape(-1, self.vectors.shape[1])
        return queries, np.array([bias for _, bias in outputs])
