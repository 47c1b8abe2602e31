"""The training loop that every stage runs."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from tome import distributed
from tome.checkpoints import retention, storage
from tome.config import NonNegativeInt, PositiveInt
from tome.errors import TomeError
from tome.models.optimizer import Optimizer
from tome.progress import create_progress_bar
from tome.storage import Directory
from tome.tasks.pipeline import IterableDataset, MapDataset
from tome.training.data_loader import BatchShape, DataLoader, load_batches
from tome.training.mesh import assign_shardings, get_replicated_sharding
from tome.training.metrics import compute_means, open_metrics_log, sum_metrics
from tome.training.profiling import Profiler
from tome.training.signals import SignalHandler
from tome.training.step import Objective, TrainState, run_train_step
from tome.training.tracking import BackgroundTracker, MetricsRow, start_trackers
from tome.types import AnyBatch, Metrics, Weights

_MAX_CONSECUTIVE_SKIPPED_STEPS, _MAX_FINAL_SKIPPED_STEPS = 10, 2


@dataclass(frozen=True)
class TrainerConfig:
    gin_name: ClassVar[str] = "Loop"

    steps: NonNegativeInt = 0  # total training steps; a recipe omits a stage with 0 steps
    batch_size: PositiveInt = 32  # passages per step, summed over all devices
    microbatches: PositiveInt = 1  # gradient accumulation steps per batch, to save device memory
    seed: NonNegativeInt = 0  # of the initial weights, the data order, masking and dropout
    log_every: PositiveInt = 100  # steps between lines of training metrics
    eval_every: PositiveInt = 1000  # steps between validations
    eval_batches: NonNegativeInt = 16  # maximum; validation also ends after one pass over the split
    checkpoint_every: PositiveInt = 1000  # steps between checkpoints
    keep_checkpoints: PositiveInt = 3  # count of newest checkpoints; the one with the lowest validation loss also stays
    shard_weights: bool = False  # shards weights and optimizer state over all devices
    profile: tuple[PositiveInt, PositiveInt] | None = None  # first and last step to trace
    trackers: str | tuple[str, ...] = ()  # also log to 'wandb', 'mlflow' or a registered tracker; one name or several
    experiment: str | None = None  # the W&B project or MLflow experiment; default: the client's variable, or 'tome'

    def get_tracker_names(self) -> tuple[str, ...]:
        return (self.trackers,) if isinstance(self.trackers, str) else tuple(dict.fromkeys(self.trackers))

    def get_batch_shape(self, device_count: int, pool_size: int) -> BatchShape:
        """Returns the microbatch count and size. The size must be divisible by `device_count` and `pool_size`."""
        size, remainder = divmod(self.batch_size, self.microbatches)
        if remainder or size % device_count or size % pool_size:
            pool_constraint = f" and of the model's pool_size ({pool_size})" if pool_size > 1 else ""
            raise TomeError(
                f"BATCH_SIZE ({self.batch_size}) divided by Loop.microbatches ({self.microbatches}) must be a multiple "
                f"of the number of devices ({device_count}){pool_constraint}."
            )
        return self.microbatches, size


@dataclass(frozen=True)
class Trainer:
    objective: Objective
    optimizer: Optimizer
    config: TrainerConfig
    batch_shape: BatchShape
    train_dataset: MapDataset | IterableDataset
    validation_dataset: MapDataset
    mesh: Mesh

    def run_training(
        self, stage: Directory, initialize_weights: Callable[[], Weights], table: PyTree, metadata: dict[str, Any]
    ) -> None:
        """Trains up to `config.steps`, resuming from the newest checkpoint in `stage` if there is one."""
        config, state = self.config, self._restore_or_initialize_state(stage, initialize_weights)
        steps = range(start := int(state.step), config.steps)
        loader = DataLoader(self.train_dataset, stage, steps, self.batch_shape, config.seed, self.mesh)
        with (
            ThreadPoolExecutor(1) as compiler,
            SignalHandler(self.mesh) as signals,  # entered before the writer, to defer signals until it has finished
            contextlib.closing(loader.batches),
            storage.CheckpointWriter(stage, metadata, config.keep_checkpoints) as writer,
            open_metrics_log(stage, steps, functools.partial(self._start_trackers, stage, metadata)) as log,
            create_progress_bar(stage.path.name, config.steps, "step", initial=start) as progress_bar,
            Profiler(stage, config.profile) as profiler,
        ):
            batches = itertools.chain([first_batch := next(loader.batches)], loader.batches)
            evaluation_compiled = self._compile_steps(compiler, state, first_batch, table)
            window, skipped_steps, is_save_due = _LogWindow(), int(state.consecutive_skipped_steps), False
            for step in range(start + 1, config.steps + 1):
                profiler.begin_step(step, state)
                state = window.run_step(self._train_step, state, batches, table)
                progress_bar.update()
                is_last, is_eval_due = signals.should_stop() or step == config.steps, step % config.eval_every == 0
                is_save_due |= step % config.checkpoint_every == 0
                if not (step % config.log_every == 0 or is_eval_due or is_save_due or is_last):
                    continue
                values = window.summarize_metrics()
                values["learning_rate"] = float(self.optimizer.compute_learning_rate(step - 1, config.steps))
                log.write_metrics(step, "train", values)
                progress_bar.set_postfix(loss=values.get("loss"), refresh=False)
                skipped_steps = self._count_skipped_steps(skipped_steps, window.get_skip_flags(), step, stage)
                # Validation precedes the checkpoint, which records its loss and after which a resumed run skips it.
                scores = {}
                if is_eval_due or step == config.steps:
                    evaluation_compiled.result()
                    if scores := self.run_validation(state.weights, table):
                        log.write_metrics(step, "validation", scores)
                writer.raise_if_failed()
                if (is_save_due and not skipped_steps) or is_last:  # diverged weights must not evict good checkpoints
                    is_save_due = False
                    loader.save_state(step)
                    log.publish_files()
                    writer.save_checkpoint(step, state.weights, state.to_stored(), scores.get("loss"))
                if is_last:
                    break
                window = _LogWindow()

    def _start_trackers(
        self, stage: Directory, metadata: dict[str, Any], history: Sequence[MetricsRow]
    ) -> list[BackgroundTracker]:
        settings = {name: metadata.get(name) for name in ("model", "budget")} | {"loop": asdict(self.config)}
        settings |= metadata.get("fixed", {}) | metadata.get("adjustable", {})
        return start_trackers(stage, self.config.get_tracker_names(), self.config.experiment, settings, history)

    def _compile_steps(self, executor: Executor, state: TrainState, batch: AnyBatch, table: PyTree) -> Future:
        """Compiles the train step, and the evaluation step concurrently on `executor`, into the cache of `jax.jit`."""

        def compile_evaluation_step() -> None:
            # Processes share autotuning results during compilation, so multiple processes must compile in one order.
            if distributed.get_process_count() == 1:
                for validation_batch in itertools.islice(self._load_validation_batches(), 1):
                    self._evaluation_step.lower(self.state_shapes.weights, validation_batch, table).compile()

        lowered_step = self._train_step.lower(state, batch, table)  # before the thread starts, as tracing holds the GIL
        evaluation_compiled = executor.submit(compile_evaluation_step)
        lowered_step.compile()
        return evaluation_compiled

    def _count_skipped_steps(self, count: int, skip_flags: list[bool], last_step: int, stage: Directory) -> int:
        """Advances the consecutive skipped step `count` over `skip_flags`. Raises `TomeError` above the limit."""
        for step, is_skipped in enumerate(skip_flags, start=last_step - len(skip_flags) + 1):
            count = (count + 1) * is_skipped
            limit = _MAX_FINAL_SKIPPED_STEPS if step == self.config.steps else _MAX_CONSECUTIVE_SKIPPED_STEPS
            if count > limit or count == self.config.steps:
                raise TomeError(
                    f"{stage}: the gradient was not finite in the {count} steps up to step {step}; "
                    f"lower Optimizer.learning_rate ({self.optimizer.learning_rate})."
                )
        return count

    def run_validation(self, weights: Weights, table: PyTree) -> dict[str, float]:
        """Returns the mean metrics and the total `loss` on the validation batches, or `{}` if there are none."""
        if not (results := [self._evaluation_step(weights, batch, table) for batch in self._load_validation_batches()]):
            return {}
        metrics = sum_metrics(results)
        return compute_means(metrics) | {"loss": float(self.objective.compute_total_loss(metrics, metrics))}

    def _load_validation_batches(self) -> Iterator[AnyBatch]:
        size = len(self.validation_dataset)
        steps = range(min(self.config.eval_batches, -(-size // self.config.batch_size)))
        return load_batches(self.validation_dataset, steps, self.batch_shape, 0, self.mesh, end=size)

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The train state with `jax.ShapeDtypeStruct` leaves, which include their shardings."""
        shapes = jax.eval_shape(lambda x: TrainState.from_weights(x, self.optimizer), self.objective.weight_shapes)
        return assign_shardings(shapes, self.mesh, shard_weights=self.config.shard_weights)

    def run_step(self, state: TrainState, batch: AnyBatch, table: PyTree) -> tuple[TrainState, Metrics]:
        schedule = {"total_steps": self.config.steps, "seed": self.config.seed}
        return run_train_step(state, batch, table, objective=self.objective, optimizer=self.optimizer, **schedule)

    @property
    def _shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)

    def _restore_or_initialize_state(self, stage: Directory, initialize_weights: Callable[[], Weights]) -> TrainState:
        if steps := retention.list_saved_steps(stage):
            return TrainState.from_stored(storage.read_state(stage, steps[-1], self.state_shapes.to_stored()))
        create_state = functools.partial(TrainState.from_weights, optimizer=self.optimizer)
        return jax.jit(create_state, out_shardings=self._shardings)(initialize_weights())

    @functools.cached_property
    def _train_step(self) -> jax.stages.Wrapped:
        def train_step(*inputs: Any) -> tuple[TrainState, Metrics]:  # a bound method would make JAX hash `self`
            return self.run_step(*inputs)

        shardings = self._shardings, get_replicated_sharding(self.mesh)
        return jax.jit(train_step, donate_argnums=0, out_shardings=shardings)

    @functools.cached_property
    def _evaluation_step(self) -> jax.stages.Wrapped:
        def evaluate_step(*inputs: Any) -> Metrics:
            return self.objective.evaluate_batch(*inputs)

        return jax.jit(evaluate_step, out_shardings=get_replicated_sharding(self.mesh))


class _LogWindow:
    """Runs and times the steps between two log entries. Their metrics stay on the devices until they are summarized."""

    def __init__(self) -> None:
        self._start_time, self._input_wait_seconds = time.perf_counter(), 0.0
        self._metrics: list[Metrics] = []

    def run_step(self, step: Callable, state: TrainState, batches: Iterator[AnyBatch], table: PyTree) -> TrainState:
        request_time, batch = time.perf_counter(), next(batches)
        self._input_wait_seconds += time.perf_counter() - request_time
        with jax.profiler.TraceAnnotation("step"):
            state, metrics = step(state, batch, table)
        # Dispatching one step ahead keeps the devices busy; a deeper queue would only hide the input wait time.
        jax.block_until_ready(self._metrics[-1:])
        self._metrics.append(metrics)
        return state

    def get_skip_flags(self) -> list[bool]:
        return [bool(skipped) for skipped in jax.device_get([step["skipped_steps"].total for step in self._metrics])]

    def summarize_metrics(self) -> dict[str, float]:
        metrics, seconds = sum_metrics(self._metrics), time.perf_counter() - self._start_time
        tokens, skipped = metrics.pop("tokens"), metrics.pop("skipped_steps")
        return compute_means(metrics) | {
            "skipped_steps": int(skipped.total),
            "steps_per_second": len(self._metrics) / seconds,
            "tokens_per_second": float(tokens.total) / seconds,
            "input_wait": self._input_wait_seconds / seconds,
        }
