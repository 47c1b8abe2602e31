"""The Path RNN training job, which can initialize relation embeddings from a Rowless checkpoint."""

import jax
import numpy as np

from tome.errors import TomeError
from tome.models.initialization import initialize_weights
from tome.projects.path_rnn.dataset import PathRnnDataset
from tome.projects.path_rnn.model import PathRnnConfig
from tome.projects.reasoning.matrix_names import load_matrix_names
from tome.projects.reasoning.training import ReasoningTrainingJob
from tome.projects.reasoning.vocabulary import Vocabulary
from tome.projects.rowless.model import RowlessConfig
from tome.types import Weights


class PathRnnTrainingJob(ReasoningTrainingJob[PathRnnConfig, PathRnnDataset]):
    INPUTS, STARTS_FROM = ("facts", "corpus", "questions"), (RowlessConfig,)
    dataset_class = PathRnnDataset

    def get_required_macros(self) -> dict[str, object]:
        return {"FACTS, or QUESTIONS for precomputed paths,": self.stage.facts or self.stage.questions}

    def resolve_config(self, config: PathRnnConfig) -> PathRnnConfig:
        if config.zero_shot and not self.initial_config:
            raise TomeError("PathRnn.zero_shot=True requires a Rowless checkpoint; set INITIAL_CHECKPOINT_PATH.")
        if isinstance(source := self.initial_config, RowlessConfig):
            actual, expected = (source.rows, source.width, config.scorer), ("pairs", config.width, "rnn")
            if actual != expected:
                names = "(Rowless.rows, Rowless.width, PathRnn.scorer)"
                raise TomeError(f"A Rowless initial checkpoint requires {names} = {expected}, got {actual}.")
        return super().resolve_config(config)

    def initialize_weights(self) -> Weights:
        if not (initial := self.initial_checkpoint) or not isinstance(self.initial_config, RowlessConfig):
            return super().initialize_weights()
        vectors = np.asarray(self.read_initial_weights()["columns/table/embedding"])[1:]  # row 0 is padding
        relation_ids = Vocabulary(self.dataset.names.relations).word_ids
        table = np.zeros((2 * self.config.relation_count, self.config.width), np.float32)
        for (relation, is_inverse, _), vector in zip(load_matrix_names(initial).columns, vectors, strict=True):
            if relation in relation_ids:
                table[2 * relation_ids[relation] + is_inverse] = vector / np.linalg.norm(vector)
        inherited = {"relations/embedding": jax.device_put(table)}
        return initialize_weights(self.config, "bert", self.stage.loop.seed, inherited)
