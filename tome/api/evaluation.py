"""`tome.evaluate` and `tome.evaluate_checkpoints`, which also implement `tome eval`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tome.errors import TomeError, suggest_closest_name
from tome.io.hub import is_hub_location
from tome.io.paths import Location
from tome.options import format_flag, select_set_options
from tome.registry import get_model_spec
from tome.storage import Directory
from tome.tasks.metrics.scoring import Scores

LINKING_TASK = "entity_linking"
LINKING_OPTIONS = ("catalogue", "threshold", "gold_spans", "top_prior")


@dataclass(frozen=True)
class Evaluation:
    step: int | None  # of the checkpoint; None for an untrained linker
    examples: int
    metrics: dict[str, float]  # such as `accuracy`, as fractions
    intervals: dict[str, tuple[float, float]]  # the 95% confidence interval of each metric
    relations: dict[str, dict[str, float]]  # the metrics by relation, if the examples have one
    details: dict[str, int | str] = field(default_factory=dict)  # a linker's `words_per_second` and `split`

    @classmethod
    def from_scores(cls, scores: Scores, step: int | None, **details: int | str) -> "Evaluation":
        return cls(step, scores.example_count, scores.metrics, scores.intervals, scores.relations, details)


def evaluate(run: Location, task: str, data: Location, *, step: int | None = None, **options: Any) -> Evaluation:
    """Scores the checkpoint of `step` (default: the latest) of `run` on the examples of `task` in the file `data`.

    `options` are the flags of `tome eval`, such as `split="test"`, `no_memory=True` or `predictions="out.jsonl"`.
    """
    options = select_set_options(options)
    if task == LINKING_TASK:
        return _evaluate_linker(run, data, step, options)
    _reject_options(options.keys() & LINKING_OPTIONS)

    from tome.checkpoints.checkpoint import Checkpoint

    checkpoint = Checkpoint.open(run, step)
    spec = get_model_spec(checkpoint.model_type)
    if task not in (task_names := [*spec.predictor.list_tasks(), LINKING_TASK]):
        raise TomeError(f"Unknown task '{task}'. {suggest_closest_name(task, task_names)}")
    return Evaluation.from_scores(spec.load_predictor(checkpoint, **options).evaluate_task(task, data), checkpoint.step)


def evaluate_checkpoints(
    run: Location, task: str, data: Location, *, watch: bool = False, timeout: float | None = None, **options: Any
) -> Iterator[Evaluation]:
    """Yields the result of `evaluate` for each checkpoint, oldest first. One that is pruned meanwhile is skipped.

    With `watch`, `run` is the directory of one stage, which need not exist yet. The iterator then waits for each new
    checkpoint and ends after the last step of training. It raises `TomeError` after `timeout` seconds without one.
    """
    from tome.checkpoints.checkpoint import Checkpoint
    from tome.checkpoints.iteration import map_checkpoints

    if options.get("predictions"):
        raise TomeError("--predictions stores the output of one checkpoint. Select it with --step.")
    if timeout is not None and not watch:
        raise TomeError("--timeout requires --watch.")
    if watch and is_hub_location(run) and "://" in str(run):
        raise TomeError(f"--watch follows the directory that a training job writes, not the Hub repository {run}.")
    stage = Directory(run) if watch else Checkpoint.open(run).stage_directory
    return map_checkpoints(
        lambda step: evaluate(stage.url, task, data, step=step, **options), stage, watch=watch, timeout=timeout
    )


def _evaluate_linker(run: Location, data: Location, step: int | None, options: Mapping[str, Any]) -> Evaluation:
    """Scores a trained linker or, if `run` is a catalog, an untrained one."""
    from tome.api.linking import is_trained_linker, load_linker
    from tome.jobs.linking.evaluation import evaluate_linker
    from tome.tasks.readers.links import read_links

    top_prior = options.get("top_prior", False)
    is_trained = is_trained_linker(run) and not top_prior
    _reject_options(options.keys() - {*LINKING_OPTIONS, "split", "predictions"})
    if not is_trained:
        _reject_options(set(select_set_options({"step": step, "catalogue": options.get("catalogue")})))
    documents = read_links(data, options.get("split"))
    linker_run, catalog = (run, options.get("catalogue")) if is_trained else (None, run)
    linker: Any = load_linker(
        linker_run, catalogue=catalog, threshold=options.get("threshold"), step=step, top_prior=top_prior
    )
    scores, rate = evaluate_linker(
        linker, documents, gold_spans=options.get("gold_spans", False), predictions=options.get("predictions")
    )
    split = next((document.split for document in documents if document.split), None)
    details: dict[str, int | str] = {"words_per_second": round(rate), **({"split": split} if split else {})}
    return Evaluation.from_scores(scores, linker.checkpoint.step if is_trained else None, **details)


def _reject_options(names: set[str]) -> None:
    if names:
        raise TomeError(f"{format_flag(min(names))} would have no effect with this model and task.")
