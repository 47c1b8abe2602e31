"""The config of one training stage."""

from dataclasses import dataclass, field
from typing import ClassVar

from tome.catalog.catalog import Catalog
from tome.config import NonNegativeFloat, PositiveInt, get_gin_name
from tome.corpus import Corpus
from tome.errors import TomeError, suggest_closest_name
from tome.layers.transformer import BackboneConfig
from tome.memory.table import ShuffledColumn
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import CUSTOM_LOSSES, ModelConfig
from tome.models.initialization import InitializationScheme
from tome.models.optimizer import Optimizer
from tome.tasks.holdout import Holdout
from tome.tasks.markers import Budget
from tome.tasks.pipeline import MaskingConfig, TaskInputs
from tome.text.tokenizer import Tokenizer
from tome.training.loop import TrainerConfig
from tome.training.trackers import check_trackers


@dataclass(frozen=True)
class Stage:
    model: ModelConfig = BatchTomeConfig()  # the model to train, such as `@Tome()`
    task: str | None = None  # a built-in task, or a seqio Task or Mixture
    losses: dict[str, NonNegativeFloat] = field(default_factory=dict)  # the weight of each loss
    budget: Budget = Budget()  # per-passage limits
    masking: MaskingConfig = MaskingConfig()  # masking rates of pretraining
    holdout: Holdout = Holdout()  # the splits of the fine-tuning file
    optimizer: Optimizer = Optimizer()  # AdamW and its schedule
    loop: TrainerConfig = TrainerConfig()  # steps, batch size, logging and checkpoints

    model_dir: str | None = None  # the output directory
    corpus: str | None = None  # a prepared corpus
    questions: str | None = None  # a file of fine-tuning examples of any task
    facts: str | None = None  # a file of triples
    labels: str | None = None  # a file that lists the task's classes
    memory: str | None = None  # the memory to retrieve from
    memory_rows: PositiveInt | None = None  # train against a uniform sample of this many rows
    shuffled: ShuffledColumn | None = None  # for a control run: the memory column to permute across rows

    # The source of the initial weights. `initial_checkpoint` and `warm_start` also determine the model's sizes.
    initial_checkpoint: str | None = None
    warm_start: str | None = None  # a Hugging Face model name or directory
    warm_start_layers: PositiveInt | None = None  # keep only this many of its lowest layers
    initialisation: InitializationScheme = "bert"  # for the weights that neither source supplies

    PATHS: ClassVar = ("model_dir", "corpus", "questions", "facts", "labels", "memory", "initial_checkpoint")

    def create_task_inputs(
        self, tokenizer: Tokenizer | None, catalog: Catalog, corpus: Corpus | None, backbone: BackboneConfig | None
    ) -> TaskInputs:
        settings = (self.budget, self.masking, (backbone or BackboneConfig()).max_length, self.holdout, self.labels)
        return TaskInputs(tokenizer, catalog, corpus, self.questions, *settings)

    def check_settings(self, device_count: int) -> None:
        """Raises `TomeError` for settings that are inconsistent with each other or with `device_count`."""
        if not self.task or not any(self.losses.values()):
            raise TomeError(
                f"A stage needs a task and a loss; got Stage.task={self.task!r} and Stage.losses={self.losses}. "
                "Include runs/phase1.gin, phase2.gin or qa.gin."
            )
        if self.loop.profile and not self.loop.profile[0] <= min(self.loop.profile[1], self.loop.steps):
            raise TomeError(f"Loop.profile {self.loop.profile} contains none of the steps 1 to {self.loop.steps}.")
        model_name, loss_names = get_gin_name(type(self.model)), (*self.model.LOSSES, *CUSTOM_LOSSES)
        for name in self.losses:
            if name not in loss_names:
                raise TomeError(f"{model_name} has no loss named '{name}'. {suggest_closest_name(name, loss_names)}")
            if loss_names.count(name) > 1:
                raise TomeError(f"The custom loss '{name}' has the name of a loss of {model_name}. Rename it.")
        if (rate := self.masking.random_rate + self.masking.keep_rate) > 1:
            raise TomeError(f"Masking.random_rate and Masking.keep_rate sum to {rate:g}, which exceeds 1.")
        if (fraction := self.holdout.validation + self.holdout.test) >= 1:
            raise TomeError(f"Holdout.validation and Holdout.test sum to {fraction:g}, leaving no training split.")
        check_trackers(self.loop.get_tracker_names())
        self.loop.get_batch_shape(device_count, self.model.pool_size)
