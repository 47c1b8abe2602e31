"""The training job of DOCENT."""

import dataclasses
import functools

import jax.numpy as jnp
import msgspec
import numpy as np

from tome.errors import TomeError
from tome.inference.runner import ModelRunner
from tome.jobs.training.job import TrainingJob
from tome.layers.spans import normalize_vectors
from tome.projects.docent.dataset import get_subjects, read_known_tags, sample_sentence
from tome.projects.docent.model import Docent, DocentConfig
from tome.projects.docent.predictor import NAMES_FILE, apply_to_texts
from tome.storage import compute_fingerprint
from tome.tasks.readers.tags import TagJudgment
from tome.types import Weights

_SENTENCES_PER_CHUNK = 1 << 16


class DocentTrainingJob(TrainingJob[DocentConfig]):
    INPUTS = ("corpus", "warm_start", "questions")

    def get_required_macros(self) -> dict[str, object]:
        macros = super().get_required_macros()
        return macros | {"INITIAL_CHECKPOINT_PATH": self.stage.initial_checkpoint} if self.stage.questions else macros

    @property
    def _entity_names(self) -> list[str]:
        assert self.corpus
        return get_subjects(self.corpus).names

    @functools.cached_property
    def _judgments(self) -> list[TagJudgment]:
        return read_known_tags(self.stage.questions, self._entity_names) if self.stage.questions else []

    def resolve_config(self, config: DocentConfig) -> DocentConfig:
        if initial := self.initial_checkpoint:
            if (entities := msgspec.json.decode(initial.read_file(NAMES_FILE))["entities"]) != self._entity_names:
                raise TomeError(
                    f"The {len(entities):,} entities of {initial.stage_directory} differ from the titles of "
                    f"CORPUS={self.stage.corpus} ({len(self._entity_names):,} names)."
                )
            config = dataclasses.replace(config, variant=initial.parse_config(DocentConfig).variant)
        return dataclasses.replace(config, entities=len(self._entity_names))

    @property
    def data_fingerprint(self) -> str | None:
        return compute_fingerprint(self._judgments) if self._judgments else None

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        tags = sorted(self.stage.holdout.select_names((judgment.tag for judgment in self._judgments), "train"))
        return {NAMES_FILE: msgspec.json.encode({"entities": self._entity_names, "tags": tags})}

    def initialize_weights(self) -> Weights:
        """Initializes each entity's vector to the mean embedding of up to `config.first_sentences` of its sentences."""
        weights, sentence_count = super().initialize_weights(), self.config.first_sentences
        if self.initial_checkpoint or not sentence_count:
            return weights
        assert self.corpus
        (_, passages, rows), rng = get_subjects(self.corpus), np.random.default_rng(0)
        order = rng.permutation(len(rows))
        order = order[np.argsort(rows[order], kind="stable")]
        selected = order[np.arange(len(order)) - rows[order].searchsorted(rows[order]) < sentence_count]
        runner, sums = ModelRunner(self.config, weights), np.zeros_like(weights["table"])
        embed = runner.compile_function(Docent.embed_texts)
        for chunk in np.array_split(selected, 1 + len(selected) // _SENTENCES_PER_CHUNK):
            texts = [sample_sentence(self.corpus, passage, rng) for passage in passages[chunk].tolist()]
            np.add.at(sums, rows[chunk], apply_to_texts(runner, embed, self.tokenizer, texts))
        means = jnp.asarray(sums / np.bincount(rows[selected])[:, None])
        return weights | {"centre": means.mean(0), "table": normalize_vectors(means - means.mean(0))}
