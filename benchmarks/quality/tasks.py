"""Fine-tunes TOME and the no-memory baseline on every downstream task, and compares them with the majority baseline."""

import collections
import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.commands import run_tome
from benchmarks.quality.runner import ExperimentRunner, Json, build_gin_file_flags, build_gin_flags, select_metric
from tome import Memory
from tome.tasks.examples import Example, Prediction
from tome.tasks.finetuning.task import TASKS, get_answer_entity_ids
from tome.tasks.holdout import Holdout
from tome.tasks.metrics.scoring import score_predictions

HOLDOUT = Holdout(validation=0.0, test=0.3)  # for datasets with only one file


@dataclass(frozen=True)
class TaskCase:
    task: str
    train: str
    test: str | None  # None evaluates the held-out split of `train`
    metric: str
    steps: int
    evidence_files: str | None = None  # builds the memory from these files instead of Wikipedia
    labels: str | None = None
    starts_from_qa: bool = False  # instead of from the last pretraining stage

    @property
    def split_description(self) -> str:
        if self.test:
            return f"trained on {self.train}, scored on {self.test}"
        return f"{self.train} split by a hash of each example's source; not comparable with published figures"


# Only the layers above the memory are tuned, which halves the cost of a step.
_LEARNING_RATE_FACTORS = {
    hardware: {"backbone": 0.0} | {f"backbone/layers/{layer}": 0.1 for layer in layers}
    for hardware, layers in {"cpu": [2], "gpu": [4, 5]}.items()
}
_WEBQUESTIONS_DIRECTORY = "webquestions/webquestions.tar.xz/main"
CASES = (
    TaskCase("triviaqa", "triviaqa/triviaqa_sm_sub.jsonl.xz", None, "exact_match", 120, starts_from_qa=True),
    TaskCase(
        "complexwebquestions", "complexwebquestions/cwq.json.xz", None, "precision_at_1", 120, starts_from_qa=True
    ),
    TaskCase(
        "webquestions",
        f"{_WEBQUESTIONS_DIRECTORY}/trainmodel.json",
        f"{_WEBQUESTIONS_DIRECTORY}/val.json",
        "f1",
        120,
        starts_from_qa=True,
    ),
    TaskCase("trex", "lama_trex/TREx.tar.xz", None, "accuracy", 120, evidence_files="lama_trex/TREx.tar.xz"),
    TaskCase("fm2", "fm2/test.jsonl.xz", "fm2/dev.jsonl.xz", "accuracy", 300, evidence_files="fm2/*"),
    TaskCase("fever", "fever/paper_dev.jsonl.xz", None, "accuracy", 800),
    TaskCase("hover", "hover/hover_dev_release_v1.1.json.xz", None, "accuracy", 300),
    TaskCase(
        "ultrafine",
        "ultrafine/crowd/train.json.xz",
        "ultrafine/crowd/dev.json.xz",
        "f1",
        400,
        labels="ultrafine/types.txt.xz",
    ),
    TaskCase("fewrel", "fewrel/val_wiki.json.xz", None, "accuracy", 400),
)


def measure_tasks(runner: ExperimentRunner) -> Json:
    run, baseline_run = runner.run_wikipedia_recipe(), runner.run_wikipedia_recipe("no_memory")
    table = {}
    for case in CASES:
        memory = _build_evidence_memory(runner, case) if case.evidence_files else run / "memory"
        stage, baseline_stage = ("qa", "qa") if case.starts_from_qa else ("phase2", "phase1")
        tome_scores = _finetune_and_evaluate(runner, case, run / stage, MEMORY=memory)
        baseline_scores = _finetune_and_evaluate(runner, case, baseline_run / baseline_stage, "models/no_memory")
        table[case.task] = _build_result_row(case.metric, tome_scores, baseline_scores) | {
            "majority": _score_majority_baseline(runner, case),
            "note": case.split_description,
        }

    facts = next(case for case in CASES if case.task == "trex")
    table["trex"]["look_up"] = _score_lookup_baseline(runner, facts)

    # These need no further fine-tuning.
    data_flags = ["--task", "entityquestions", "--data", runner.dev_questions]
    questions = TaskCase("entityquestions", str(runner.train_questions), str(runner.dev_questions), "accuracy", 0)
    table["entityquestions"] = _build_result_row(
        "accuracy", run_tome("eval", run, *data_flags), run_tome("eval", baseline_run, *data_flags)
    )
    table["entityquestions"] |= {"majority": _score_majority_baseline(runner, questions)}
    probes = {
        "lama": (
            "precision_at_1",
            runner.data_directory / facts.train,
            ["--memory", _build_evidence_memory(runner, facts)],
        ),
        "mlm": ("mention_token_accuracy", runner.corpus, []),
        "coreference": ("accuracy", runner.corpus, []),
    }
    for task, (name, data, memory_flags) in probes.items():
        tome_scores = run_tome("eval", run / "phase2", "--task", task, "--data", data, *memory_flags)
        baseline_scores = run_tome("eval", baseline_run / "phase1", "--task", task, "--data", data)
        table[task] = _build_result_row(name, tome_scores, baseline_scores)
    table["lama"]["majority"] = _score_majority_baseline(
        runner, TaskCase("lama", facts.train, facts.train, "precision_at_1", 0)
    )
    return {"run": str(run), "tasks": table}


def _build_result_row(name: str, tome_scores: Json, baseline_scores: Json) -> Json:
    scores_by_model = {"tome": tome_scores, "no_memory": baseline_scores}
    metrics = {
        model_name: select_metric(scores, name) | {"answerable": scores.get("answerable")}
        for model_name, scores in scores_by_model.items()
    }
    return {"figure": name, "examples": tome_scores["examples"], **metrics}


def _finetune_and_evaluate(runner: ExperimentRunner, case: TaskCase, start: Path, *model: str, **paths: Path) -> Json:
    directory = runner.output_directory / f"{start.parent.name}_{case.task}"
    settings = {
        "INITIAL_CHECKPOINT_PATH": start,
        "QUESTIONS": runner.data_directory / case.train,
        "LABELS": case.labels and runner.data_directory / case.labels,
        "MODEL_DIR": directory,
        "TRAIN_STEPS": case.steps,
        "BATCH_SIZE": 16,
        "Optimizer.factors": _LEARNING_RATE_FACTORS[runner.hardware],
        "Holdout.validation": HOLDOUT.validation,
        "Holdout.test": 0.0 if case.test else HOLDOUT.test,
    }
    run_tome(
        "train",
        *build_gin_file_flags(f"tasks/{case.task}", "runs/short_tuning", *model),
        *build_gin_flags(settings | paths),
    )
    data_flags = (
        ["--data", runner.data_directory / case.test]
        if case.test
        else ["--data", runner.data_directory / case.train, "--split", "test"]
    )
    return run_tome("eval", directory, "--task", case.task, *data_flags)


@functools.cache
def _build_evidence_memory(runner: ExperimentRunner, case: TaskCase) -> Path:
    """Builds a memory from the dataset's evidence with the recipe's encoder."""
    run, directory = (
        runner.run_wikipedia_recipe(),
        runner.output_directory / f"{runner.run_wikipedia_recipe().name}_{case.task}_evidence",
    )
    if not (documents := directory / "documents.jsonl").exists():
        evidence = runner.data_directory / str(case.evidence_files)
        run_tome("evidence", "--task", case.task, "--data", evidence, "--link-with", runner.corpus, "--out", documents)
    run_tome("prepare", documents, "--tokenizer", run / "phase1/tokenizer.json", "--out", directory / "corpus")
    run_tome("memory", "build", run, "--corpus", directory / "corpus", "--out", directory / "memory")
    return directory / "memory"


def _score_majority_baseline(runner: ExperimentRunner, case: TaskCase) -> float:
    """Scores the most frequent first answer in the training data, per relation for fact datasets."""
    task = TASKS[case.task]
    train = task.read_examples(runner.data_directory / case.train)
    train, test = (
        (train, task.read_examples(runner.data_directory / case.test))
        if case.test
        else (HOLDOUT.select_examples(train, p) for p in ("train", "test"))
    )

    def get_category(example: Example) -> str | None:
        return example.relation if case.task in ("trex", "lama", "entityquestions") else None

    counts = collections.defaultdict[str | None, collections.Counter[str]](collections.Counter)
    for example in train:
        counts[get_category(example)].update(example.answers if task.label_groups else example.answers[:1])
    guesses = [counts[get_category(example)].most_common(1)[0][0] for example in test]
    predictions = [Prediction((guess,), (1,) * (guess in e.answers)) for guess, e in zip(guesses, test, strict=True)]
    return score_predictions(task.metric, test, predictions).metrics[case.metric]


def _score_lookup_baseline(runner: ExperimentRunner, case: TaskCase) -> float:
    """Scores a baseline without a model: the relation's training answer that co-occurs most with the subject."""
    memory, examples = (
        Memory.open(_build_evidence_memory(runner, case)),
        TASKS[case.task].read_examples(runner.data_directory / case.train),
    )
    rows, answers_by_relation = memory.live_rows(), collections.defaultdict[str | None, set[int]](set)
    entity, passage = memory.entities(rows), memory.read_positions(rows).passage
    for fact in HOLDOUT.select_examples(examples, "train"):
        answers_by_relation[fact.relation].update(get_answer_entity_ids(fact, memory.catalogue))
    is_correct = []
    for fact in HOLDOUT.select_examples(examples, "test"):
        mentions = sorted(memory.catalogue.find(fact.text.replace("[MASK]", "___")), key=lambda span: span[0] - span[1])
        subject_ids = [entity_id for _, _, entity_id in mentions[:1]]
        nearby_entities = entity[np.isin(passage, passage[memory.rows_of_entities(subject_ids)])].tolist()
        counts = collections.Counter(
            other
            for other in nearby_entities
            if other in answers_by_relation[fact.relation] and other not in subject_ids
        )
        is_correct.append(bool(counts) and counts.most_common(1)[0][0] in get_answer_entity_ids(fact, memory.catalogue))
    return float(np.mean(is_correct))
