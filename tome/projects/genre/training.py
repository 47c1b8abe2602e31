"""The training job of GENRE."""

import dataclasses

from tome.interop import huggingface
from tome.jobs.training.job import TrainingJob
from tome.projects.genre.model import GenreConfig
from tome.tasks.examples import compute_examples_fingerprint
from tome.tasks.readers.links import read_kilt_queries


class GenreTrainingJob(TrainingJob[GenreConfig]):
    INPUTS = ("corpus", "warm_start", "questions")
    stores_catalog = True

    def resolve_config(self, config: GenreConfig) -> GenreConfig:
        layer_count, warm_start = config.decoder_layers, self.stage.warm_start
        if self.initial_checkpoint:
            layer_count = self.initial_checkpoint.parse_config(GenreConfig).decoder_layers
        elif warm_start and (available_count := huggingface.read_decoder_layer_count(warm_start)):
            layer_count = min(available_count, self.stage.warm_start_layers or available_count)
        return dataclasses.replace(config, decoder_layers=layer_count, first_token=self.tokenizer.special.sep)

    @property
    def data_fingerprint(self) -> str | None:
        path = self.stage.questions
        return compute_examples_fingerprint([query.example for query in read_kilt_queries(path)]) if path else None
