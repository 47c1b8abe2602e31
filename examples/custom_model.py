"""A custom model with a custom loss: a bigram language model. See docs/guides/extending.md for the commands."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import tome
from tome.inference.predictor import Predictor
from tome.inference.reply import Answer, Reply
from tome.jobs.training.job import TrainingJob
from tome.models.config import StandaloneConfig
from tome.tasks.metrics.scoring import Scores
from tome.types import Batch, LossOutput, Table, WeightedMean


@dataclasses.dataclass(frozen=True)
class BigramConfig(StandaloneConfig):
    width: int = 64
    vocab_size: int = 0  # set from the tokenizer

    model_type = "bigram"
    LOSSES = ("next_token",)

    def build_model(self, rngs: nnx.Rngs) -> "Bigram":
        return Bigram(self, rngs)


class Bigram(nnx.Module):
    def __init__(self, config: BigramConfig, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        self.output = nnx.Linear(config.width, config.vocab_size, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.output(self.embed(tokens))

    def compute_losses(self, batch: Batch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        losses = optax.softmax_cross_entropy_with_integer_labels(self(batch.tokens[:, :-1]), batch.tokens[:, 1:])
        is_valid = jnp.arange(1, batch.tokens.shape[1]) < batch.length[:, None]
        return LossOutput({"next_token": WeightedMean.from_values(losses, is_valid)}, {})


class BigramTrainingJob(TrainingJob[BigramConfig]):
    def resolve_config(self, config: BigramConfig) -> BigramConfig:
        return dataclasses.replace(config, vocab_size=self.tokenizer.vocab_size)


class BigramPredictor(Predictor[BigramConfig]):
    TASKS = ("next_word",)

    def ask(self, question: str, *, answers: int = 5, evidence: int = 3) -> Reply:
        last_token = self.tokenizer.encode(question)[0][-1]
        probabilities = np.asarray(jax.nn.softmax(self.model(jnp.array(last_token))))
        top_ids = np.argsort(-probabilities)[:answers].tolist()
        return Reply(question, None, [Answer(self.tokenizer.decode([i]), float(probabilities[i]), []) for i in top_ids])

    def predict_file(self, data: str) -> list[Reply]:
        return [self.ask(line, answers=1) for line in Path(data).read_text().splitlines()]

    def evaluate_task(self, task: str, data: str) -> Scores:
        """Scores the prediction of the last word of each line of `data`."""
        pairs = [line.rsplit(" ", 1) for line in Path(data).read_text().splitlines()]
        is_correct = [self.ask(prefix).answers[0].entity == word for prefix, word in pairs]
        return Scores(len(pairs), {"accuracy": float(np.mean(is_correct))}, {})


def compute_embedding_norm(model: Bigram, batch: Batch, table: Table | None, rngs: nnx.Rngs | None) -> WeightedMean:
    return WeightedMean(jnp.square(model.embed.embedding[...]).mean(), jnp.ones(()))


tome.register_model(tome.ModelSpec(BigramConfig, training_job=BigramTrainingJob, predictor=BigramPredictor))
tome.register_loss("embedding_norm", compute_embedding_norm)
