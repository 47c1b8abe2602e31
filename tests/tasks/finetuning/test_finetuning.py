import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import read_jsonl, write_jsonl
from tests.corpus.helpers import write_dump
from tome.corpus import prepare
from tome.errors import TomeError
from tome.models.classifier import ClassLabels
from tome.tasks.examples import Example
from tome.tasks.finetuning.encoder import ExampleEncoder
from tome.tasks.finetuning.task import get_answer_class_ids, get_answer_entity_ids
from tome.tasks.holdout import Holdout
from tome.tasks.markers import Budget
from tome.tasks.pipeline import TaskInputs
from tome.tasks.readers import read_questions
from tome.tasks.registry import create_dataset


@pytest.fixture(scope="module")
def encoder(small_corpus):
    return ExampleEncoder(small_corpus.tokenizer, small_corpus.catalogue, Budget(mentions=2), max_length=64)


def test_encoder_appends_marked_mask_as_answer_slot(encoder):
    name, special = encoder.catalog.get_name(1), encoder.tokenizer.special
    batch = encoder.build_batch(
        [encoder.encode_example(Example(f"the {name.upper()} of"))], length=16, answers=[[7, 8]]
    )

    the, first, last, of = encoder.tokenizer.encode(f"the {name} of", [])[0]
    expected = [special.cls, the, special.open, first, last, special.close, of, special.sep]
    expected += [special.open, special.mask, special.close]
    assert batch.tokens[0, : batch.length[0]].tolist() == expected
    assert (batch.mentions.start.tolist(), batch.mentions.end.tolist()) == ([[8, 2]], [[10, 5]])
    assert batch.targets.answers[0, 0, :3].tolist() == [7, 8, 0]


@pytest.mark.parametrize(("placeholder", "mask_count"), [("___", 1), ("_______", 2), ("[MASK]", 1)])
def test_encoder_replaces_cloze_placeholder_with_answer_slot(encoder, placeholder, mask_count):
    encoder, special = (
        encoder._replace(budget=Budget(mentions=3), mask_token_count=mask_count),
        encoder.tokenizer.special,
    )
    left, right = encoder.catalog.get_name(1), encoder.catalog.get_name(2)
    text = f"{left} of {placeholder}, the {right}"
    encoded = encoder.encode_example(Example(text))
    batch = encoder.build_batch([encoded], length=32)

    def tokenize_text(text):
        return encoder.tokenizer.encode(text)[0]

    def add_markers(tokens):
        return [special.open, *tokens, special.close]

    expected = [
        *add_markers(tokenize_text(left)),
        *tokenize_text("of"),
        *add_markers([special.mask] * mask_count),
        *tokenize_text(", the"),
        *add_markers(tokenize_text(right)),
    ]
    assert batch.tokens[0, : batch.length[0]].tolist() == [special.cls, *expected, special.sep]
    assert batch.tokens[0, batch.mentions.start[0, 0] + 1] == special.mask
    spans = encoded.answer_slot, *encoded.detected_mentions
    assert [text[start:end] for start, end, *_ in spans] == [placeholder, left, right]


def test_encoder_detects_no_mention_across_placeholder(encoder):
    name = encoder.catalog.get_name(1)
    assert encoder.encode_example(Example(name.replace(" ", " __ "))).detected_mentions
    assert not encoder.encode_example(Example(name.replace(" ", " ___ "))).detected_mentions


def test_encoder_uses_first_placeholder_only(encoder):
    encoded = encoder.encode_example(Example("___ taught [MASK]"))
    assert (encoded.answer_slot, encoded.tokens.count(encoder.tokenizer.special.mask)) == ((0, 3), 1)


def test_encoder_retains_answer_slot_when_mentions_exceed_limit(encoder):
    encoded = encoder.encode_example(Example(" and ".join(encoder.catalog.get_name(entity) for entity in (1, 2, 3))))
    assert [entity > 0 for _, _, entity in encoded.spans] == [False, True]


@pytest.mark.parametrize(
    ("text", "message"), [("of " * 70, "reads at most 64"), ("x" * 20_000, "limit"), (" ", "empty")]
)
def test_encoder_rejects_empty_or_overlong_text(encoder, text, message):
    with pytest.raises(TomeError, match=f"here.*{message}"):
        encoder.encode_example(Example(text, location="here"))


@pytest.mark.parametrize("record", [{"answers": ["a"]}, {"question": "Who?"}, {"question": "Who?", "answers": [{}]}])
def test_read_questions_reports_file_and_line_of_invalid_record(tmp_path, record):
    with pytest.raises(TomeError, match=r"questions.jsonl.*2: a question needs"):
        read_questions(write_jsonl(tmp_path / "questions.jsonl", [{"question": "Who?", "answers": "Me"}, record]))


def test_dataset_retains_unanswerable_questions_in_validation_only(small_corpus, world, tmp_path):
    known = read_jsonl(world / "questions.jsonl")
    unknown = [{"question": f"Who is number {n}?", "answers": ["Nobody"]} for n in range(200)]
    file = write_jsonl(tmp_path / "questions.jsonl", known + unknown)
    inputs = TaskInputs(small_corpus.tokenizer, small_corpus.catalogue, questions=str(file))
    train, validation = (
        (examples := create_dataset("entity_qa", inputs, split)).get_batch(np.arange(len(examples)), 0)
        for split in ("train", "validation")
    )
    is_answerable = validation.targets.answers[:, 0, 0] > 0
    assert (train.targets.answers[:, 0, 0] > 0).all()
    assert 0 < is_answerable.sum() < len(is_answerable)
    assert len(train.tokens) + is_answerable.sum() == len(known)


WORDS = ["of", "the", "was", "in", "is", "by", "for"]  # one token each
word_spans = st.lists(st.integers(0, 29), min_size=2, max_size=2).map(sorted)


@given(st.lists(word_spans, min_size=1, max_size=2), st.integers(1, 35))
def test_encoder_truncates_context_evenly_around_overlapping_targets(encoder, spans, max_tokens):
    encoder, special = (
        encoder._replace(budget=Budget(mentions=2, tokens=max_tokens), mask_token_count=0),
        encoder.tokenizer.special,
    )
    words = np.random.default_rng(0).choice(WORDS, 30).tolist()
    ids, offsets = encoder.tokenizer.encode(" ".join(words))[0], np.cumsum([0, *(len(word) + 1 for word in words)])
    example = Example(" ".join(words), spans=tuple((offsets[first], offsets[last + 1] - 1) for first, last in spans))
    batch = encoder.build_batch([encoder.encode_example(example)], 48)

    left, stop = np.min(spans), np.max(spans) + 1
    for step in range(60):  # a word on the right, then one on the left
        if stop - left < max_tokens:
            left, stop = (max(left - 1, 0), stop) if step % 2 else (left, min(stop + 1, 30))
    expected = [special.cls]
    for index in range(left, stop):
        opens, closes = (index in ends for ends in zip(*spans, strict=True))
        expected += [special.open] * opens + [ids[index]] + [special.close] * closes
    assert batch.tokens[0, : batch.length[0]].tolist() == [*expected, special.sep]
    for slot, (first, last) in enumerate(spans):
        marked = batch.tokens[0, batch.mentions.start[0, slot] : batch.mentions.end[0, slot] + 1].tolist()
        assert (marked[0], marked[-1]) == (special.open, special.close)
        assert [token for token in marked if token not in (special.open, special.close)] == ids[first : last + 1]


def test_encoder_drops_mentions_that_overlap_target_or_are_truncated(encoder):
    far, near, target = map(encoder.catalog.get_name, (1, 2, 3))
    before = f"{far}{' of' * 20} {near} of "
    example = Example(before + target, spans=((len(before), len(before) + target.index(" ")),))
    encoded = encoder._replace(budget=Budget(mentions=4, tokens=12), mask_token_count=0).encode_example(example)
    assert [entity for _, _, entity in encoded.spans] == [0, 2]
    mention_tokens = [encoded.tokens[first : last + 1] for first, last, _ in encoded.spans]
    assert mention_tokens == [encoder.tokenizer.encode(text)[0] for text in (target.split()[0], near)]


@pytest.mark.parametrize(
    ("spans", "message"), [(((0, 2),) * 3, "increase Budget.mentions"), (((2, 3),), "has no token")]
)
def test_encoder_rejects_excess_or_empty_target_spans(encoder, spans, message):
    with pytest.raises(TomeError, match=f"here.*{message}"):
        encoder._replace(mask_token_count=0).encode_example(Example("of the", location="here", spans=spans))


def test_get_answer_class_ids_prefers_exact_match_to_normalized_match():
    classes = ClassLabels(("NOT_SUPPORTED", "us", "US"))
    examples = [Example("", labels) for labels in [("not supported", "NOT_SUPPORTED"), ("US", "us"), ()]]
    assert get_answer_class_ids(examples, classes) == [[1], [3, 2], []]
    with pytest.raises(TomeError, match=r"here: the model has no class 'SUPPORTED'"):
        get_answer_class_ids([Example("", ("SUPPORTED",), "here")], classes)


def test_holdout_matches_fractions_and_groups_sources_and_duplicates():
    examples = [Example(f"Claim {n}", source=f"Page {n % 1000}") for n in range(3000)]
    examples += [Example(f"Question {n % 1000}", id=str(n)) for n in range(2000)]
    holdout, names = Holdout(validation=0.1, test=0.3), ("train", "validation", "test")
    splits = [holdout.select_examples(examples, name) for name in names]
    assert sorted((example for split in splits for example in split), key=str) == sorted(examples, key=str)
    assert sum(len({example.source or example.text for example in split}) for split in splits) == 2000
    assert [len(split) / 5000 for split in splits] == pytest.approx([0.6, 0.1, 0.3], abs=0.03)
    assert set(holdout.select_examples(examples[::-2], "test")) == set(splits[2]) & set(examples[::-2])
    assert holdout.select_examples(examples[:50], "validation") == []


def test_answer_matches_titles_with_a_qualifier_after_those_without(tmp_path):
    text = "[[Helena, Montana]], [[Boston, Lincolnshire]], [[Boston (band)]], [[Boston]] and [[Athens|Helena]]."
    catalog = prepare([write_dump(tmp_path / "dump.xml", {"Towns": text})], tmp_path / "corpus").catalogue

    def list_matching_titles(answer):
        return list(map(catalog.get_name, get_answer_entity_ids(Example("Where?", (answer,)), catalog)))

    assert list_matching_titles("helena") == ["Helena, Montana"]
    assert list_matching_titles("Boston") == ["Boston", "Boston (band)", "Boston, Lincolnshire"]
    assert list_matching_titles("Montana") == []
