"""Semantic parsing and translation with a trained sample memory."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import msgspec
import numpy as np
from jaxtyping import Int

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.inference.evaluation import select_split
from tome.inference.predictor import Predictor
from tome.inference.runner import ModelRunner
from tome.io.paths import Location
from tome.layers.automaton import Automaton
from tome.layers.beam_search import Beams
from tome.projects.sample_memory.arrays import END, SampleBatch, SampleTable
from tome.projects.sample_memory.attention import RetrievalMode
from tome.projects.sample_memory.index import LENGTH_LIMITS, SampleIndex
from tome.projects.sample_memory.metrics import score_parses, score_translations
from tome.projects.sample_memory.model import SampleMemory, SampleMemoryConfig
from tome.projects.sample_memory.reranking import BeamReranker
from tome.tasks.batching import stack_examples
from tome.tasks.examples import Example
from tome.tasks.holdout import HoldoutSplit
from tome.tasks.metrics.scoring import Scores
from tome.tasks.readers.pairs import read_pairs
from tome.types import NO_GROUP

log = logging.getLogger(__name__)

SAMPLES_FILE = "samples.json"
_INPUTS_PER_DEVICE, _BEAM_COUNT = 64, 5
_MAX_SCORES_PER_DEVICE = 1 << 26


def encode_sample_table(runner: ModelRunner[SampleMemoryConfig], index: SampleIndex) -> SampleTable:
    """Returns the symbol table of `index` with all its rows and their keys, if the model has memory layers."""
    if not runner.config.memory_after:
        return index.symbol_table
    compute_keys, chunks, seen_ids = runner.compile_function(SampleMemory.compute_keys), [], set[int]()
    lengths = [len(sample.text) for sample in index.samples]
    for ids in runner.iterate_batches(lengths, _INPUTS_PER_DEVICE, "Encoding samples"):
        batch = stack_examples([index.encode_sample(index.samples[id_]) for id_ in ids])
        is_new = np.arange(len(ids)) < len({*ids} - seen_ids)  # the last batch is padded with repeats
        mask, keys = (batch.rows.signature > 0) & is_new[:, None], compute_keys(runner.shard_batch(batch))
        chunks.append(jax.tree.map(lambda column, mask=mask: column[mask], (batch.rows, keys)))
        seen_ids.update(ids)
    rows, keys = jax.tree.map(lambda *columns: np.concatenate(columns), *chunks)
    return index.symbol_table._replace(rows=rows, keys=keys)


class SampleMemoryPredictor(Predictor[SampleMemoryConfig]):
    """`samples` is a file of additional samples. Each replaces any training sample with the same source."""

    TASKS = ("semantic_parsing", "translation")

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: SampleMemoryConfig,
        *,
        samples: Location | None = None,
        only_samples: bool = False,
        retrieval: RetrievalMode | Literal["unchecked", "first_pass"] = "learned",
        split: HoldoutSplit | None = None,
    ) -> None:
        super().__init__(checkpoint, config)
        self._retrieval, self._split = retrieval, split
        if samples and not (config.memory_after or config.exemplars):
            raise TomeError(f"--samples has no effect: {checkpoint.stage_directory} has no memory layers or exemplars.")
        if only_samples and not samples:
            raise TomeError("--only-samples requires --samples.")
        if retrieval != "learned" and not (config.exemplars if retrieval == "first_pass" else config.memory_after):
            raise TomeError(f"The model in {checkpoint.stage_directory} does not support --retrieval {retrieval}.")
        added = read_pairs(samples) if samples else []
        stored = [] if only_samples else msgspec.json.decode(checkpoint.read_file(SAMPLES_FILE))
        added_sources = {sample.text for sample in added}
        retained = [Example(source, (target,)) for source, target in stored if source not in added_sources]
        self.index = SampleIndex(retained + added, config, self.tokenizer)

    def generate_targets(self, inputs: Sequence[Example], *, exclude_duplicates: bool = False) -> list[str]:
        """Generates a target for each of `inputs`. `exclude_duplicates` excludes samples with the same input."""
        outputs = self._run_generation_pass(inputs, [None] * len(inputs), exclude_duplicates)
        has_second_pass = self.config.exemplars and self._retrieval != "first_pass"
        return self._run_generation_pass(inputs, outputs, exclude_duplicates) if has_second_pass else outputs

    def evaluate_task(self, task: str, data: Location) -> Scores:
        """Scores the examples in `data`. One that exceeds the length limits is truncated, and still scored."""
        examples = select_split(self.checkpoint, read_pairs(data), self._split, data)
        if truncated_count := sum(not self.index.is_within_limits(example) for example in examples):
            log.warning("%d of %d examples exceed %s.", truncated_count, len(examples), LENGTH_LIMITS)
        predictions = self.generate_targets(examples, exclude_duplicates=True)
        if task == "translation":
            return score_translations(examples, predictions)
        return score_parses(examples, predictions, self.index.samples)

    def predict_file(self, data: Location) -> Iterator[Any]:
        inputs = [example._replace(answers=()) for example in read_pairs(data, need_answers=False)]
        for example in inputs:
            if (length := len(self.tokenizer.encode(example.text)[0]) + 2) > (limit := self.config.tokens):
                raise TomeError(f"{example.location} has {length} tokens, but SampleMemory.tokens is {limit}.")
        for example, target in zip(inputs, self.generate_targets(inputs), strict=True):
            yield {"source": example.text, "target": target} | ({"id": example.id} if example.id else {})

    def _run_generation_pass(
        self, inputs: Sequence[Example], drafts: Sequence[str | None], exclude_duplicates: bool
    ) -> list[str]:
        find_neighbors = functools.partial(self.index.find_neighbors, exclude_duplicates=exclude_duplicates)

        def encode_input(sample: Example, draft: str | None) -> SampleBatch:
            count = self.config.exemplars
            exemplars = find_neighbors(sample.text, count, draft).tolist() if count else ()
            sample = sample if self._retrieval == "oracle" else sample._replace(answers=())
            example = self.index.encode_sample(sample, exemplars)
            return example if exclude_duplicates else example._replace(group=np.array(NO_GROUP))

        def create_inputs(indices: Int[np.ndarray, "batch"]) -> tuple[SampleBatch]:
            return (stack_examples([encode_input(inputs[index], drafts[index]) for index in indices]),)

        batch_size, lengths = _INPUTS_PER_DEVICE, [len(example.text) for example in inputs]
        if self._retrieval in ("oracle", "random"):  # these score every row for every token
            score_count = self.config.tokens**2 * len(self.index.samples)
            batch_size = min(batch_size, max(1, _MAX_SCORES_PER_DEVICE // score_count))
        results = self.map_examples(self._beam_search, lengths, create_inputs, batch_size, "Generating")
        return [self._select_target(example.text, beams) for example, beams in zip(inputs, results, strict=True)]

    def _select_target(self, text: str, beams: Beams) -> str:
        outputs = [self.index.decode_output(text, edges[edges >= 0][:-1].tolist()) for edges in beams.edges]
        candidates = list(zip(outputs, beams.score.tolist(), strict=True))
        return self._reranker(text, candidates) if self.index.is_tree else outputs[0]

    @functools.cached_property
    def _reranker(self) -> BeamReranker:
        checks_signatures = bool(self.config.memory_after) and self._retrieval in ("learned", "oracle")
        return BeamReranker(self.index.samples, checks_signatures)

    @functools.cached_property
    def _beam_search(self) -> Callable[[SampleBatch], Beams]:
        retrieval = self._retrieval if self._retrieval in ("oracle", "random") else "learned"
        offset = self.config.tokens
        automaton = Automaton.create_unconstrained(offset + len(self.index.symbols), offset + END)
        shared_inputs = self.replicate_arrays((encode_sample_table(self, self.index), automaton))
        search = self.compile_function(lambda model, *inputs: model.run_beam_search(*inputs, retrieval, _BEAM_COUNT))
        return lambda batch: search(batch, *shared_inputs)
