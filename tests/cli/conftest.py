import json

import pytest

from tests.commands import FROZEN, SMOKE, get_finetuning_arguments, read_jsonl, run_tome, write_jsonl


@pytest.fixture(scope="session")
def examples(world, tmp_path_factory):
    """A directory with one file per task, holding the same facts in that task's layout, and Ultra-Fine's types."""
    directory, layouts = tmp_path_factory.mktemp("examples"), {}
    for index, record in enumerate(read_jsonl(world / "questions.jsonl")[:42:2]):
        question, (answer,), class_index = record["question"], record["answers"], index % 3
        claim, words = f"{question} {answer}.", [*answer.split(), "is", "in", "it"]
        layout = {
            "entityquestions": record,
            "triviaqa": {"Question": question, "Answer": {"Value": answer}},
            "webquestions": {"qText": question, "answers": [answer]},
            "complexwebquestions": {"question": question, "answer": answer},
            "trex": {"masked_sentences": [f"{question} [MASK]."], "obj_label": answer},
            "claims": {"claim": claim, "label": ["Supported", "not supported"][index % 2], "id": str(index)},
            "fever": {"claim": claim, "label": ["SUPPORTS", "REFUTES", "NOT ENOUGH INFO"][class_index]},
            "hover": {"claim": claim, "label": ["SUPPORTED", "NOT_SUPPORTED"][index % 2], "uid": str(index)},
            "fm2": {"text": claim, "label": ["SUPPORTS", "REFUTES"][index % 2]},
            "ultrafine": {"left_context_token": [question], "mention_span": answer, "right_context_token": ["."]}
            | {"y_str": ["type_0", f"type_{10 + class_index}", "type_135"]},
            "tacred": {"token": words, "subj_start": 0, "subj_end": 1, "obj_start": 4, "obj_end": 4}
            | {"relation": f"P{class_index}"},
            "fewrel": {"tokens": words, "h": [answer, f"Q{index}", [[0, 1]]], "t": ["it", "Q", [[4]]]},
        }
        for task, example in layout.items():
            layouts.setdefault(task, []).append(example)
    layouts["triviaqa"] = {"Data": layouts["triviaqa"]}
    layouts["fewrel"] = {f"P{class_index}": layouts["fewrel"][class_index::3] for class_index in range(3)}
    for task, content in layouts.items():
        (directory / f"{task}.json").write_text(json.dumps(content))
    claim_without_mentions = {"claim": "It is."}
    write_jsonl(
        directory / "unlabelled.jsonl",
        [{"claim": example["claim"]} for example in [*layouts["claims"], claim_without_mentions]],
    )
    (directory / "types.txt").write_text("".join(f"type_{index}\n" for index in range(140)))
    return directory


@pytest.fixture(scope="session")
def baseline(small_corpus, world, tmp_path_factory):
    """A run of the model without a memory. Its questions have a test split, and its last stage has two checkpoints."""
    run_directory = tmp_path_factory.mktemp("runs") / "baseline"
    settings = (
        "phase1/Stage.losses={'mlm': 1, 'entity_prediction': 1}",
        "phase2/TRAIN_STEPS=0",
        "Loop.eval_batches=0",
        "qa/Loop.checkpoint_every=2",
        "qa/Holdout.test=0.2",
    )
    flags = [f"--gin.{setting}" for setting in settings]
    data = ("--corpus", small_corpus.directory, "--questions", world / "questions.jsonl")
    run_tome("run", *SMOKE, FROZEN, "--gin_file=models/no_memory.gin", *flags, *data, "--out", run_directory)
    return run_directory


@pytest.fixture(scope="session")
def verifier(smoke_run, examples, tmp_path_factory):
    """The smoke run's model, fine-tuned on HoVer with its backbone frozen."""
    run_directory = tmp_path_factory.mktemp("runs") / "hover"
    arguments = get_finetuning_arguments("hover", smoke_run, examples / "hover.json", run_directory)
    run_tome(*arguments, f"--gin.MEMORY={smoke_run}/memory", FROZEN)
    return run_directory
