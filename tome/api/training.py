"""Training and planning a stage of any model type."""

from collections.abc import Callable

from jax.sharding import Mesh

from tome.config import validate_config
from tome.jobs.training.dry_run import Plan, Topology, plan_job
from tome.jobs.training.execution import TrainingSummary, run_job
from tome.jobs.training.job import TrainingJob
from tome.jobs.training.stage import Stage
from tome.registry import get_model_spec
from tome.tasks.pipeline import TaskInputs


def create_training_job(stage: Stage, mesh: Mesh | None = None) -> TrainingJob:
    stage = validate_config(stage)
    return get_model_spec(stage.model.model_type).create_job(stage, mesh)


def create_task_inputs(stage: Stage) -> TaskInputs:
    """Opens the data that `stage` names and returns the argument of `seqio_tasks.register` for its model."""
    return create_training_job(stage).inputs


def train_stage(stage: Stage, *, gin_config: Callable[[Stage], str] | None = None) -> TrainingSummary:
    """Trains or resumes `stage`; see `run_job`."""
    return run_job(create_training_job(stage), gin_config)


def plan_stage(stage: Stage, topology: str | None = None, row_count: int | None = None) -> Plan:
    """Validates `stage` and estimates its cost, like `--dry_run` with `--topology` and `--rows`. Writes nothing."""
    target = Topology.from_name(topology)
    return plan_job(create_training_job(stage, target.mesh), target, row_count)
