"""Tests the questions that a corpus supplies, and their mixture with a file of questions."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.commands import write_jsonl
from tome.corpus import prepare
from tome.errors import TomeError
from tome.tasks.finetuning.corpus_questions import sample_question
from tome.tasks.pipeline import TaskInputs
from tome.tasks.registry import create_dataset


def prepare_document(directory, title, text, names):
    mentions = [{"start": (start := text.index(name)), "end": start + len(name), "entity": name} for name in names]
    path = write_jsonl(directory / "documents.jsonl", [{"title": title, "text": text, "mentions": mentions}])
    return prepare([path], directory / "corpus")


def create_inputs(corpus, questions=None):
    return TaskInputs(corpus.tokenizer, corpus.catalogue, corpus, questions)


def test_question_names_the_subject_and_has_the_question_word_of_its_answer(tmp_path):
    text = "She was born in Leeds. She later married Tom Hale. She wrote the novel Ember."
    corpus = prepare_document(tmp_path, "Ada Voss", text, ["Leeds", "Tom Hale", "Ember"])
    rng, questions = np.random.default_rng(0), {}
    for _ in range(300):
        example, entity = sample_question(corpus, rng)
        assert example.answers == (corpus.catalogue.get_name(entity),)
        assert "Ada Voss" in example.text
        assert example.answers[0] not in example.text
        questions.setdefault(example.answers[0], set()).add(example.text)
    assert questions.keys() == {"Leeds", "Tom Hale", "Ember"}
    assert "where was Ada Voss born?" in questions["Leeds"]
    assert "who did Ada Voss later married?" in questions["Tom Hale"]
    assert any(question.startswith("which novel") for question in questions["Ember"])
    assert not any("married" in question or "novel" in question for question in questions["Leeds"])


def test_corpus_without_related_mentions_is_rejected_with_the_remedy(tmp_path):
    corpus = prepare_document(tmp_path, "Ada Voss", "Ada Voss wrote.", ["Ada Voss"])
    with pytest.raises(TomeError, match=r"supplies no questions.*entity_qa"):
        create_dataset("corpus_qa", create_inputs(corpus), "train")


def test_training_alternates_file_and_corpus_questions_and_validation_uses_only_the_file(world, small_corpus):
    inputs, positions = create_inputs(small_corpus, str(world / "questions.jsonl")), np.arange(16)

    def get_answers(task, inputs, split, positions):
        return create_dataset(task, inputs, split).get_batch(positions, 3).targets.answers.tolist()

    mixed = get_answers("corpus_qa", inputs, "train", positions)
    assert mixed[0::2] == get_answers("entity_qa", inputs, "train", positions[:8])
    assert mixed[1::2] == get_answers(
        "corpus_qa", dataclasses.replace(inputs, questions=None), "train", positions[1::2]
    )
    assert get_answers("corpus_qa", inputs, "validation", positions) == get_answers(
        "entity_qa", inputs, "validation", positions
    )
    assert not create_dataset("corpus_qa", create_inputs(small_corpus), "validation")


def test_example_depends_only_on_its_position_and_the_seed(small_corpus):
    dataset = create_dataset("corpus_qa", create_inputs(small_corpus), "train")
    batch = dataset.get_batch(np.arange(8), 0)
    jax.tree.map(
        lambda expected, actual: np.testing.assert_array_equal(expected[5:], actual),
        batch,
        dataset.get_batch(np.arange(5, 8), 0),
    )
    assert (batch.tokens != dataset.get_batch(np.arange(8), 1).tokens).any()
