"""Duplicates never cross a holdout split, including the splits of checkpoints with a version 1 record."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest

from tests.commands import FROZEN, get_finetuning_arguments, read_jsonl, run_tome, write_jsonl
from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus import Preparation, prepare
from tome.errors import TomeError
from tome.jobs.training.holdout_resolution import resolve_holdout
from tome.projects.docent.dataset import create_docent_dataset
from tome.projects.docent.metrics import select_held_out_pairs
from tome.projects.kglm.dataset import select_text_split
from tome.projects.reasoning.facts import Fact, select_fact_split
from tome.projects.reasoning.linked_text import LinkedText
from tome.projects.rowless.dataset import find_held_out_rows
from tome.storage import Directory
from tome.tasks.examples import Example
from tome.tasks.holdout import Holdout, HoldoutV1, normalize_key, parse_holdout
from tome.tasks.pipeline import TaskInputs
from tome.tasks.pretraining.hyperlinks import HyperlinkSource
from tome.tasks.pretraining.mlm import MlmDataset
from tome.tasks.readers.tags import TagJudgment

NAMES = [f"Zoé Straße {number}" for number in range(400)]
TRAINED_ENTITY = min(Holdout(0.3).select_names(NAMES, "train"))
VARIANTS = {
    "case": str.upper,
    "whitespace": lambda text: text.replace(" ", " \u00a0\t"),
    "unicode_form": lambda text: unicodedata.normalize("NFD", text),
    "width": lambda text: text.replace("Z", "Ｚ\u200b"),
    "punctuation": lambda text: f"{text} ?",
}
SELECTORS = {
    "text": lambda names, holdout, split: [
        example.text for example in holdout.select_examples(list(map(Example, names)), split)
    ],
    "source": lambda names, holdout, split: [
        example.source for example in holdout.select_examples([Example("Who?", (n,), source=n) for n in names], split)
    ],
    "text_across_sources": lambda names, holdout, split: [
        example.text
        for example in holdout.select_examples([Example(n, ("A",), source=str(i)) for i, n in enumerate(names)], split)
    ],
    "fact": lambda names, *split: [
        fact.head for fact in select_fact_split([Fact(n, "in", "B") for n in names], *split)
    ],
    "kglm_title": lambda names, *split: [
        text.title for text in select_text_split([LinkedText(n, []) for n in names], *split)
    ],
    "kglm_words": lambda names, *split: [
        text.words[0]
        for text in select_text_split([LinkedText(str(i), [name]) for i, name in enumerate(names)], *split)
    ],
    "docent_tag": lambda names, *split: [
        judgment.tag
        for judgments in select_held_out_pairs(
            [TagJudgment(TRAINED_ENTITY, name, True) for name in names], *split
        ).values()
        for judgment in judgments
    ],
}


def extract_numbers(names):
    return {int("".join(filter(str.isdigit, name))) for name in names}


@pytest.mark.parametrize("holdout", [Holdout(0.3), HoldoutV1(0.3)], ids=["v2", "v1"])
@pytest.mark.parametrize("selector", SELECTORS)
def test_held_out_items_have_no_duplicate_in_training(selector, holdout):
    for variant in VARIANTS.values():
        names = [*NAMES, *map(variant, NAMES[::2])]
        train, validation = (SELECTORS[selector](names, holdout, split) for split in ("train", "validation"))
        assert validation and extract_numbers(train).isdisjoint(extract_numbers(validation))
        if type(holdout) is Holdout:
            assert len(train) + len(validation) == len(names)
            assert len(validation) / len(names) == pytest.approx(0.3, abs=0.07)


def test_split_without_duplicates_is_the_same_in_both_versions():
    assert Holdout(0.2, 0.3).assign_splits(NAMES) == HoldoutV1(0.2, 0.3).assign_splits(NAMES)


def test_split_is_independent_of_order():
    names = [*NAMES, *map(str.upper, NAMES)]
    assert Holdout(0.2, 0.3).assign_splits(names) == Holdout(0.2, 0.3).assign_splits(names[::-1])[::-1]


def test_common_question_does_not_merge_documents():
    examples = [Example("Who is the narrator?", (name,), source=name) for name in NAMES]
    assert 0 < len(Holdout(0.3).select_examples(examples, "validation")) < len(examples)


def test_rowless_holds_out_duplicate_pairs_in_both_orders():
    rows = [*((name, "a") for name in NAMES), *(("A", name.lower()) for name in NAMES)]
    first, second = find_held_out_rows(rows, Holdout(0, 0.3)).reshape(2, -1)
    assert first.any() and (first == second).all()


def test_normalize_key_distinguishes_different_texts():
    assert len(set(map(normalize_key, ["Person 1", "Person 2", "東京", "京都", "?", "!"]))) == 6


def test_parse_holdout_inverts_to_record_and_rejects_unknown_versions():
    for holdout in (Holdout(0.1, 0.2), HoldoutV1(0.1, 0.2)):
        assert parse_holdout(holdout.to_record()) == holdout
    with pytest.raises(TomeError, match="version 3"):
        parse_holdout({"validation": 0.1, "test": 0, "version": 3})


def test_held_out_passages_with_a_duplicate_in_training_are_not_scored(tmp_path):
    texts = [f"Person {number} taught class {number * 7} in room {number * 13}." for number in range(110)]
    documents = [
        {"title": f"Page {index}", "text": text} for index, text in enumerate([*texts, *map(str.lower, texts[::-1])])
    ]
    corpus = prepare([write_jsonl(tmp_path / "a.jsonl", documents)], tmp_path / "corpus", Preparation(cluster_size=1))
    inputs = TaskInputs(corpus.tokenizer, corpus.catalogue, corpus, holdout=Holdout(0.005))
    batch = MlmDataset(inputs, "validation").get_batch(np.arange(40), 0)
    assert not batch.mlm_targets.is_valid.any()
    assert MlmDataset(inputs, "train").get_batch(np.arange(40), 0).mlm_targets.is_valid.any()
    inputs = TaskInputs(corpus.tokenizer, corpus.catalogue, corpus, holdout=Holdout(0.05))
    assert len(HyperlinkSource(inputs, "validation")) == len(create_docent_dataset(inputs, "validation")) == 0


def test_resolve_holdout_keeps_version_1_for_fine_tuned_weights(tmp_path):
    run, empty = Path(__file__).parents[1] / "samples/v1/run", Directory(tmp_path)
    assert type(resolve_holdout(Holdout(), Directory(run / "qa"), None)) is HoldoutV1
    assert type(resolve_holdout(Holdout(), empty, Checkpoint.open(run / "qa"))) is HoldoutV1
    assert type(resolve_holdout(Holdout(), empty, Checkpoint.open(run / "phase1"))) is Holdout


@pytest.mark.slow
def test_v1_checkpoint_keeps_its_split_in_evaluation_and_further_training(world, smoke_run, tmp_path, monkeypatch):
    originals = read_jsonl(world / "questions.jsonl")[:60]
    questions = [*originals, *(record | {"question": record["question"].upper()} for record in originals[::2])]
    data, holdout = write_jsonl(tmp_path / "questions.jsonl", questions), HoldoutV1(0.0, 0.5)
    trained = {record["question"].upper() for record in questions if holdout.get_split(record["question"]) == "train"}

    def train_stage(name, initial, steps):
        flags = (f"--gin.MEMORY={smoke_run}/memory", "--gin.Holdout.test=0.5", f"--gin.TRAIN_STEPS={steps}", FROZEN)
        run_tome(*get_finetuning_arguments("entityquestions", initial, data, tmp_path / name), *flags)
        return parse_holdout(Checkpoint.open(tmp_path / name).metadata.fixed["holdout"])

    with monkeypatch.context() as patch:
        patch.setattr("tome.jobs.training.job.resolve_holdout", lambda holdout, *_: HoldoutV1(**vars(holdout)))
        train_stage("old", smoke_run / "phase2", 1)
    assert type(train_stage("old", smoke_run / "phase2", 2)) is HoldoutV1
    assert type(train_stage("next", tmp_path / "old", 1)) is HoldoutV1
    assert type(parse_holdout(Checkpoint.open(smoke_run).metadata.fixed["holdout"])) is Holdout

    flags = ("--task", "entity_qa", "--data", data, "--split", "test", "--predictions", tmp_path / "scored.jsonl")
    run_tome("eval", tmp_path / "old", *flags)
    scored = {record["text"].upper() for record in read_jsonl(tmp_path / "scored.jsonl")}
    assert scored == {record["question"].upper() for record in questions} - trained
