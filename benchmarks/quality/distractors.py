"""Measures accuracy and answer recall as synthetic distractor rows grow a run's memory 10 and 100 times.

python -m benchmarks.quality distractors            # the Wikipedia recipe, on supported-dev.jsonl
python -m benchmarks.quality.distractors RUN QUESTIONS [--split validation] [--growth 1 10 100] [--calibrate]

A question's search sees three kinds of rows, and selects its exact top k among them:
- the real rows;
- the passages that a larger corpus would have about the question's entities (see `grown_memory`);
- `growth - 1` copies of the real rows in which every name is replaced by a new one. They compete only through false
  positives of the name filter. Renaming a copy's names is equivalent to rehashing the query's, so no copy is stored.
"""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from benchmarks.quality.grown_memory import GrownMemory, GrownNeighborFinder, Indices, RealRows
from benchmarks.quality.runner import ExperimentRunner, Json
from benchmarks.workloads import load_question_answerer
from tome.cli.allocator import reuse_freed_memory
from tome.errors import TomeError
from tome.inference.evaluation import read_scored_examples
from tome.inference.reader_runner import ReaderRunner
from tome.layers.memory_attention import FrozenMemory, Queries, Values
from tome.layers.name_filter import BITS_PER_NAME, compute_bit_value
from tome.memory.shard import RowIds
from tome.models.tome import Tome, TomeConfig, select_top_entity
from tome.models.weights import bind_weights
from tome.tasks.finetuning.task import TASKS, get_answer_entity_ids
from tome.tasks.holdout import HoldoutSplit
from tome.types import Batch, Retrieval, Table

GROWTH_FACTORS = (1, 10, 100)
MAX_ACCURACY_LOSS = 0.05
RESTATEMENT_RATE = (
    0.3  # at which new mentions repeat the answer as they do in real articles; see docs/guides/scaling.md
)
_QUERIES_PER_CHUNK = 32


class SearchResult(NamedTuple):
    row: Int[np.ndarray, "*queries k"]  # ID in the grown memory; a renamed copy's rows follow it. -1 is an empty slot
    content: Int[np.ndarray, "*queries k"]  # index of the real row that has its entity, learned key and value
    score: Float[np.ndarray, "*queries k"]


class GrownSearch:
    """A `MemorySource` that searches the real rows of `table` and the distractors of each question of `batch`."""

    def __init__(
        self, model: Tome, table: Table, real: RealRows, batch: Batch, growth: float, restatement_rate: float
    ) -> None:
        rng, entities = np.random.default_rng(0), np.asarray(batch.mentions.entity)
        self.table, self.real, self.k, self.entities = table, real, model.config.k, entities
        self.memory = GrownMemory(real, np.setdiff1d(entities, 0), growth, restatement_rate, rng)
        self.copy_count, self.learned_width = round(growth) - 1, real.learned_keys.shape[1]
        name_filter = model.config.reader.row_shape.name_filter
        assert name_filter
        hashes, is_named = name_filter.hash_names(jnp.asarray(batch.tokens), batch.mentions)
        self.name_bits = np.asarray(name_filter.encode_hashes(hashes) & is_named[..., None], np.float32)
        spans = zip(np.asarray(batch.tokens), *map(np.asarray, batch.mentions[:2]), strict=True)
        self.names = [[tokens[a + 1 : b] for a, b in zip(start, end, strict=True)] for tokens, start, end in spans]
        self.bit_values = np.asarray(compute_bit_value(np.arange(real.positions.mention.max() + 1), np.array(False)))

        # The filter's score of an unrelated name, by mention slot, real row and copy. Slot 0 is the unnamed answer.
        shape = entities.shape[1] - 1, max(self.copy_count, 1)
        random_hashes = jnp.asarray(rng.integers(0, 2**32, shape, np.uint32))
        bits = np.asarray(name_filter.encode_hashes(random_hashes), np.float32).mT
        filters = (real.memory.keys(chunk)[:, self.learned_width :] for chunk in real.chunks)
        self.copy_scores = np.concatenate([(chunk @ bits).astype(np.float16) for chunk in filters], axis=1)
        self.best_copy_scores = np.concatenate(
            [chunk.astype(np.float32).max(-1) for chunk in np.array_split(self.copy_scores, 64, axis=1)], axis=1
        )

    def retrieve_rows(self, queries: Queries, batch: Batch) -> Retrieval:
        _, content, score = self.search_rows(queries, batch, self.k)
        return FrozenMemory(self.table, self.k).attend_to_rows(jnp.asarray(content), jnp.asarray(score), batch)

    def read_values(self, retrieval: Retrieval) -> Values:
        return FrozenMemory(self.table, self.k).read_values(retrieval)

    def search_rows(self, queries: Queries, batch: Batch, k: int) -> SearchResult:
        row, score = _search_real_rows(self.table, queries, batch, k)
        result = SearchResult(np.array(row, np.int64), np.array(row), np.where(row < 0, -np.inf, score))
        host_queries = np.asarray(queries, np.float32)
        slots = np.argwhere(np.asarray(batch.mentions.is_valid)[:, : queries.shape[1]])
        for start in range(0, len(slots) if self.copy_count else 0, _QUERIES_PER_CHUNK):
            chunk = slots[start : start + _QUERIES_PER_CHUNK]
            learned_scores = host_queries[*chunk.T, : self.learned_width] @ self.real.learned_keys.T
            for (question, slot), scores in zip(chunk, learned_scores, strict=True):
                # The filter's part of a query is a weighted sum of the bits of the question's names.
                name_query = host_queries[question, slot, self.learned_width :]
                weights = np.linalg.lstsq(self.name_bits[question, 1:].T, name_query)[0].clip(0)
                best = SearchResult(*(column[question, slot] for column in result))
                for candidates in self._score_passages(question, scores, weights):
                    best = _merge_results(best, candidates)
                for column, values in zip(result, self._merge_copies(best, scores, weights), strict=True):
                    column[question, slot] = values
        return result

    def _score_passages(self, question: int, learned_scores: np.ndarray, weights: np.ndarray) -> Iterator[SearchResult]:
        """Yields the scored rows of the synthetic passages about each entity of `question`."""
        memory, mention = self.memory, self.real.positions.mention
        for entity in np.setdiff1d(self.entities[question], 0):
            rows = np.arange(memory.row_ranges[entity].start, memory.row_ranges[entity].stop)
            layout, content, subject = memory.layout[rows], memory.content[rows], memory.subject[rows]
            filter_scores = self.copy_scores[:, layout, 0].astype(np.float32)
            name_scores = BITS_PER_NAME * self.bit_values[np.abs(mention[layout] - mention[memory.layout[subject]])]
            mentions, inverse = np.unique(memory.content[subject], return_inverse=True)
            for slot in np.flatnonzero(self.entities[question] == entity):
                has_name = self._match_name(mentions, self.names[question][slot])[inverse] & (rows != subject)
                np.maximum(filter_scores[slot - 1], name_scores, out=filter_scores[slot - 1], where=has_name)
            yield SearchResult(rows, content, learned_scores[content] + weights @ filter_scores)

    def _match_name(self, mentions: Indices, name: Int[np.ndarray, "tokens"]) -> Bool[np.ndarray, "mentions"]:
        start, end = self.real.positions.start[mentions], self.real.positions.end[mentions]
        tokens = self.real.memory.read_tokens(self.real.row_ids[mentions], start[:, None] + np.arange(len(name)))
        return (end + 1 - start == len(name)) & (tokens == name).all(1)

    def _merge_copies(self, best: SearchResult, learned_scores: np.ndarray, weights: np.ndarray) -> SearchResult:
        """Merges the renamed copies into `best`. An upper bound on each real row's copies prunes most of them."""
        bounds = learned_scores + weights @ self.best_copy_scores
        remaining, size = np.flatnonzero(bounds > best.score.min()), len(best.score)
        while remaining.size:
            order = np.argpartition(-bounds[remaining], min(size, len(remaining)) - 1)
            content, remaining, size = remaining[order[:size]], remaining[order[size:]], 2 * size
            scores = learned_scores[content, None] + np.tensordot(weights, self.copy_scores[:, content], 1)
            index, copy = np.nonzero(scores > best.score.min())
            rows = len(self.memory.layout) + copy * len(bounds) + content[index]
            best = _merge_results(best, SearchResult(rows, content[index], scores[index, copy]))
            remaining = remaining[bounds[remaining] > best.score.min()]
        return best


def _merge_results(best: SearchResult, candidates: SearchResult) -> SearchResult:
    merged = SearchResult(*map(np.concatenate, zip(best, candidates, strict=True)))
    indices = np.argpartition(-merged.score, len(best.score) - 1)[: len(best.score)]
    return SearchResult(*(column[indices] for column in merged))


_search_real_rows = jax.jit(
    lambda table, queries, batch, k: FrozenMemory(table, k).search_rows(queries, batch), static_argnums=3
)


def run_final_retrievals(model: Tome, search: GrownSearch, batch: Batch) -> dict[str, Retrieval]:
    """Returns the final retrievals of `Tome.predict_entities` in the grown memory, with and without anchoring."""
    table, memory = search.table, search.memory
    output = model.reader.apply_upper_layers(model.reader.apply_lower_layers(batch, None), batch, search, None)
    queries = model.compute_final_queries(output, batch)
    result = search.search_rows(queries, batch, model.config.final_k)
    finder = GrownNeighborFinder(memory, np.arange(len(memory.layout), dtype=np.int32), model.config.anchors)
    neighbors = finder(batch).neighbor_rows
    assert neighbors and model.anchoring

    # Anchoring compares row IDs and reads learned keys, so it gets a table of only the rows that were retrieved.
    rows = np.concatenate([result.row[:, 0], neighbors.row], 1)
    content = np.concatenate([result.content[:, 0], memory.content[neighbors.row]], 1).ravel()
    _, first_indices, inverse = np.unique(rows, return_index=True, return_inverse=True)
    searched, anchored = np.split(np.where(rows < 0, -1, first_indices[inverse]), [result.row.shape[-1]], 1)
    columns = {name: getattr(table, name)[content] for name in ("keys", "entity", "group")}
    table = dataclasses.replace(table, values=None, **columns)
    unanchored = jnp.asarray(searched[:, None]), jnp.asarray(result.score)
    inputs = queries[..., : search.learned_width], output.encodings, model.reader.backbone.tokens[...]
    merged = model.anchoring(unanchored, *inputs, neighbors._replace(row=anchored), table)
    attend_to_rows = FrozenMemory(table, model.config.final_k).attend_to_rows
    return {"anchored": attend_to_rows(*merged, batch), "unanchored": attend_to_rows(*unanchored, batch)}


class DistractorExperiment:
    """Scores `run` on `split` of the EntityQuestions file `questions`."""

    def __init__(
        self, run: Path, questions: Path, split: HoldoutSplit | None = None, restatement_rate: float = RESTATEMENT_RATE
    ) -> None:
        self.restatement_rate = restatement_rate
        self.runner: ReaderRunner = load_question_answerer(run)
        self.model = cast(Tome, bind_weights(self.runner.abstract_model, self.runner.weights))
        config = self.model.config
        if not (isinstance(config, TomeConfig) and config.anchors and config.reader.name_width):
            raise TomeError(f"{run} must be a TOME model with Tome.anchors > 0 and Reader.name_width > 0.")
        examples = read_scored_examples(self.runner.checkpoint, TASKS["entityquestions"], questions, split)
        self.batch = self.runner.build_batch(self.runner.encode_examples(examples, "entity"), "entity")
        self.answers = [get_answer_entity_ids(example, self.runner.catalog) for example in examples]

    def read_real_rows(self, row_ids: RowIds) -> RealRows:
        if not np.array_equal(row_ids, self.runner.rows):
            self.runner.use(self.runner.memory, row_ids)
        return RealRows(self.runner.memory, row_ids, self.model.config.reader.key_width)

    def score_growth(self, real: RealRows, growth: float) -> Json:
        assert self.runner.table
        search = GrownSearch(self.model, self.runner.table, real, self.batch, growth, self.restatement_rate)
        scores: Json = {"growth": growth, "rows": round(growth * len(real.row_ids))}
        for name, retrieval in run_final_retrievals(self.model, search, self.batch).items():
            entities = {"accuracy": select_top_entity(retrieval), "recall": retrieval.entity}
            scores[name] = {metric: self._compute_hit_rate(np.asarray(ids)) for metric, ids in entities.items()}
        return scores

    def _compute_hit_rate(self, entities: Int[np.ndarray, "questions 1 k"]) -> float:
        return float(
            np.mean([np.isin(answers, ids).any() for answers, ids in zip(self.answers, entities, strict=True)])
        )

    def score_growths(self, growths: Sequence[float]) -> list[Json]:
        real = self.read_real_rows(self.runner.memory.live_rows())
        return [self.score_growth(real, growth) for growth in growths]

    def select_supporting_rows(self, real: RealRows, seed: int) -> RowIds:
        """Returns the rows of a random tenth of the documents and, per question, one document that supports it."""
        rng, document = np.random.default_rng(seed), real.positions.document
        documents = [rng.permutation(np.unique(document))[::10]]
        for entities, answers in zip(np.asarray(self.batch.mentions.entity), self.answers, strict=True):
            if (entities := entities[entities > 0]).size:
                mentions = real.entity_rows.get_row(entities[real.entity_rows.lengths[entities].argmin()])
                rows, _ = real.expand_to_passages(mentions)
                documents.append(rng.permutation(np.unique(document[rows[np.isin(real.entity[rows], answers)]]))[:1])
        return real.row_ids[np.isin(document, np.concatenate(documents))]

    def calibrate_generator(self, seed: int = 0) -> Json:
        """Shrinks the memory, then restores its size with the real documents and with synthetic distractors."""
        real = self.read_real_rows(self.runner.memory.live_rows())
        row_count, real_scores = len(real.row_ids), self.score_growth(real, 1)
        real = self.read_real_rows(self.select_supporting_rows(real, seed))
        synthetic_scores = self.score_growth(real, row_count / len(real.row_ids))
        return {"subset": self.score_growth(real, 1), "real": real_scores, "synthetic": synthetic_scores}


def measure_distractors(runner: ExperimentRunner) -> Json:
    run = runner.run_wikipedia_recipe()
    growths = DistractorExperiment(run, runner.dev_questions).score_growths(GROWTH_FACTORS)
    baseline, score = (growths[index]["anchored"]["accuracy"] for index in (0, -1))
    meets_target = {"score": score >= baseline - MAX_ACCURACY_LOSS}
    return {"score": score, "baseline": baseline, "run": str(run), "growths": growths, "meets_target": meets_target}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--split", choices=("validation", "test"))
    parser.add_argument("--growth", type=int, nargs="+", default=GROWTH_FACTORS)
    parser.add_argument("--restatement-rate", type=float, default=RESTATEMENT_RATE, help="see `grown_memory`")
    parser.add_argument("--calibrate", action="store_true", help=DistractorExperiment.calibrate_generator.__doc__)
    args = parser.parse_args()
    reuse_freed_memory()
    experiment = DistractorExperiment(args.run, args.questions, args.split, args.restatement_rate)
    result = experiment.calibrate_generator() if args.calibrate else experiment.score_growths(args.growth)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
