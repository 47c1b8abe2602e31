"""A custom fine-tuning task: slot filling from a TSV file, scored by mean reciprocal rank.

Each line is `subject<TAB>relation<TAB>object`, and the object is optional for prediction. With this directory on
PYTHONPATH, and a gin file `slots.gin` that contains

    import custom_task
    include 'runs/qa.gin'
    MIXTURE_OR_TASK_NAME = 'slot_filling'

these commands train, evaluate and query the task:

    tome train --gin_file=slots.gin --gin.QUESTIONS=train.tsv --gin.MEMORY=run/memory \\
        --gin.INITIAL_CHECKPOINT_PATH=run/phase2 --gin.MODEL_DIR=run/slots
    tome eval run/slots --import custom_task --task slot_filling --data test.tsv
    tome predict run/slots --import custom_task --task slot_filling --data queries.tsv
    tome ask run/slots "Ada Lovelace: father?"

A package that declares this module as a `tome.plugins` entry point needs neither `import` nor `--import`.
"""

import os
from pathlib import Path

import tome
from tome.tasks.examples import Example, Prediction
from tome.tasks.finetuning.task import Task
from tome.tasks.metrics.scoring import Metric


def read_slots(path: str | os.PathLike[str], *, need_answers: bool = True) -> list[Example]:
    """Reads one example per line of `path`. If `need_answers` is False, the object column may be missing."""
    examples = []
    for line_number, line in enumerate(Path(path).read_text(encoding="utf-8").splitlines(), start=1):
        if not line.strip():
            continue
        location, cells = f"{path}, line {line_number}", line.strip().split("\t")
        if len(cells) < (min_cell_count := 3 if need_answers else 2):
            raise tome.TomeError(f"{location}: expected {min_cell_count} tab-separated cells, got {len(cells)}.")
        subject, relation, *answers = cells
        # Examples with the same `source` are assigned to the same holdout split.
        text = f"{subject}: {relation}?"
        examples.append(Example(text, tuple(answers), location, relation=relation, source=subject))
    return examples


def score_slot(example: Example, prediction: Prediction) -> dict[str, float | None]:
    """Returns the scores of one example. `prediction.ranks` are the ascending ranks of the gold entities."""
    return {"accuracy": float(1 in prediction.ranks), "mrr": 1 / prediction.ranks[0] if prediction.ranks else 0.0}


# The default answer type is an entity of the memory. Pass `answer_type="class"` for a classification task.
tome.register_task("slot_filling", Task(read_slots, Metric(score_slot, macro_averages={"macro_mrr": "mrr"})))
