"""The parts of open question answering that need no pretrained weights."""

import collections
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tome
from tome.projects.open_qa.answer_types import (
    detect_answer_type,
    find_excluded_spans,
    is_type_mismatch,
    may_ask_for_entity,
    rewrite_question,
)
from tome.projects.open_qa.decomposition import decompose_question
from tome.projects.open_qa.encoding import EncodedPair, encode_passage, restore_case
from tome.projects.open_qa.metrics import score_replies
from tome.projects.open_qa.names import list_name_variants
from tome.projects.open_qa.passages import Passage, PassageIndex, PassageMention
from tome.projects.open_qa.reply import SpanAnswer, SpanReply
from tome.projects.open_qa.spans import decode_spans
from tome.tasks.examples import Example


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Where was the director of film [Alien] born?", ("Who is the director of film Alien?", "Where was B born?")),
        ("When did [Ada]'s father die?", ("Who is the father of Ada?", "When did B die?")),
        ("Who founded the parent company of [Acme]?", ("What is the parent company of Acme?", "Who founded B?")),
        ("Who is [Ada]'s maternal grandfather?", ("Who is the mother of Ada?", "Who is the father of B?")),
        ("Who is the spouse of the author of [Emma]?", ("Who is the author of Emma?", "Who is the spouse of B?")),
        ("When was the company that makes [Zip] founded?", ("Which company makes Zip?", "When was B founded?")),
        ("Where did the woman who wrote [Emma] die?", ("Who wrote Emma?", "Where did B die?")),
        ("What is the date of death of [Ada]'s son?", ("Who is the son of Ada?", "What is the date of death of B?")),
        ("Who is the spouse of [Ada]'s father?", ("Who is the father of Ada?", "Who is the spouse of B?")),
        ("Who is the son of founder of [Acme]?", ("Who is the founder of Acme?", "Who is the son of B?")),
        ("Who was hired to be the director of [Acme]?", None),
        ("What party rules in [Leeds]'s inner regions?", None),
        ("Where is the headquarters of [Acme]?", None),
        ("Where are [Acme]'s headquarters located?", None),
        ("Who founded the capital of [Peru]?", ("What is the capital of Peru?", "Who founded B?")),
        ("Who is the woman who wrote [Emma]?", None),
        ("Who is the director of [Alien]?", None),
        ("What is the date of birth of [Ada]?", None),
        ("Where was [Ada] born?", None),
        ("Who is [Acme]'s chief executive?", None),
        ("Who was the president of [Acme] in 1990?", None),
    ],
)
def test_decompose_question_splits_only_two_hop_questions(question, expected):
    start, end = question.index("["), question.index("]") - 1
    question = re.sub(r"[][]", "", question)
    plan = decompose_question(question, start, end, question[start:end])
    assert (plan and (plan.first_question, plan.format_second_question("B"))) == expected


@pytest.mark.parametrize(
    ("question", "valid", "invalid"),
    [
        ("Where is it?", ["Room 204", "London", "the attic"], ["10 December 1815", "1815"]),
        ("What is the place of death of Ada?", ["London", "the Hague"], ["1852", "a stroke"]),
        ("Who leads it?", ["April Chen"], ["April 3"]),
        ("When is the meeting?", ["every Monday", "9:30"], ["the main office"]),
    ],
)
def test_type_mismatch_depends_on_the_question_word(question, valid, invalid):
    answer_type = detect_answer_type(rewrite_question(question))
    assert [text for text in valid + invalid if is_type_mismatch(answer_type, text)] == invalid


def test_only_questions_for_a_name_exclude_dates_and_use_the_retriever():
    text = "Ada (10 December 1815, London) was a writer."
    assert [text[start:end] for start, end in find_excluded_spans("place", text)] == ["10 December 1815"]
    assert find_excluded_spans("time", text) == []
    questions = ["Who leads it?", "Which team won?", "When did it open?", "How much is it?", "In what year was it?"]
    assert list(filter(may_ask_for_entity, questions)) == questions[:2]


def test_question_for_a_birthplace_excludes_numbers_and_the_birth_name():
    text = "Ada King (born Ada Byron in May 1815) was born in New York."
    spans = find_excluded_spans(detect_answer_type("Where was Ada King born?"), text)
    assert [text[start:end] for start, end in spans] == ["Ada Byron", "May", "1815"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "son of [Sir Odo], 2nd Earl of Kent, and",
            ["Sir Odo, 2nd Earl of Kent", "Odo, 2nd Earl of Kent", "Sir Odo", "Odo"],
        ),
        ("[Eleanor] of Arborea ruled", ["Eleanor of Arborea", "Eleanor"]),
        ("[Ada], London and Paris", ["Ada"]),
    ],
)
def test_list_name_variants_adds_the_epithet_and_removes_the_honorific(text, expected):
    start, end, text = text.index("["), text.index("]") - 1, re.sub(r"[][]", "", text)
    assert [text[left:right] for left, right in list_name_variants(text, start, end)] == expected


def test_restore_case_changes_only_lowercase_questions():
    passage = "Office: The office in New York is led by Ada van Dijk."
    assert restore_case("who leads the new york office", passage) == "Who leads the New York office?"
    assert restore_case("Who leads new york?", passage) == "Who leads new york?"


@given(text=st.text("ab É,.-'s()5\n中", max_size=40))
def test_encode_passage_returns_ordered_words_that_cover_the_tokens(small_corpus, text):
    encoded = encode_passage(small_corpus.tokenizer, text)
    assert [index for start, end in encoded.token_spans for index in range(start, end)] == [
        *range(len(encoded.token_ids))
    ]
    assert "".join(text[start:end] for start, end in encoded.char_spans).replace(" ", "") == "".join(text.split())


def test_encode_passage_removes_tokenization_spaces_but_keeps_offsets(small_corpus):
    text = "It ( a well - known town ) was Ada 's , too ."
    encoded = encode_passage(small_corpus.tokenizer, text)
    assert (
        encoded.token_ids == encode_passage(small_corpus.tokenizer, "It (a well-known town) was Ada's, too.").token_ids
    )
    assert [text[start:end] for start, end in encoded.char_spans[-5:]] == ["Ada", "'s", ",", "too", "."]


@given(seed=st.integers(0, 1000), is_removed=st.booleans())
def test_decode_spans_matches_brute_force_and_skips_removed_mentions(small_corpus, seed, is_removed):
    words = ["born", "in", "was", "who", "of", "river"]
    text = "title: " + " ".join(words)
    mention = PassageMention(text.index("was"), text.index(" who"), 1, -1 if is_removed else 0)
    encoded = encode_passage(small_corpus.tokenizer, text)
    pair = EncodedPair([0, 0, *encoded.token_ids, 0], 2)
    logits = np.random.default_rng(seed).normal(0, 3, (len(pair.token_ids), 2))
    tokens = encoded.token_spans[2:] + 2
    scores = {
        " ".join(words[first : last + 1]): logits[tokens[first, 0], 0] + logits[tokens[last, 1] - 1, 1]
        for first in range(len(words))
        for last in range(first, len(words))
    }
    normalizer = np.logaddexp.reduce(list(scores.values()))
    scores = {text: score for text, score in scores.items() if not (is_removed and "was" in text)}
    spans = decode_spans(Passage(0, "id", "title", text, 7, [mention]), encoded, pair, logits)
    assert is_removed or text[spans[0].start : spans[0].end] == max(scores, key=scores.get)
    for span in spans:
        assert span.log_probability == pytest.approx(scores[text[span.start : span.end]] - normalizer)
        assert span.margin == pytest.approx(normalizer - logits[0].sum())


def test_bm25_scores_match_the_formula(smoke_run):
    memory = tome.Memory.open(smoke_run)
    passages = [collections.Counter(ids) for shard in memory.shards for ids in shard.passages["tokens"].to_pylist()]
    mean_length, expected = np.mean([counts.total() for counts in passages]), np.zeros(len(passages))
    for token_id in memory.tokenizer.encode("born with")[0]:
        frequency = sum(token_id in counts for counts in passages)
        idf = math.log(1 + (len(passages) - frequency + 0.5) / (frequency + 0.5))
        expected += [
            idf * 2.2 * c[token_id] / (c[token_id] + 1.2 * (0.4 + 0.6 * c.total() / mean_length)) for c in passages
        ]
    assert expected.any()
    np.testing.assert_allclose(PassageIndex(memory).score_query("Who was born with?").scores, expected)


def test_score_replies_separates_answerable_and_unanswerable_questions():
    cases = [
        (("The Nile",), "nile.", 0.9),
        (("Rome",), None, 0),
        (("New York",), "York", 0.5),
        ((), None, 0),
        ((), "x", 0.8),
    ]
    replies = [SpanReply("?", [], [SpanAnswer(text, None, p, [], [])] if text else []) for _, text, p in cases]
    metrics = score_replies([Example("?", answers) for answers, _, _ in cases], replies).metrics
    expected = {"exact_match": 1 / 3, "f1": (1 + 2 / 3) / 3, "abstention_recall": 0.5}
    assert metrics == pytest.approx(expected | {"confident_fraction": 0.4, "confident_accuracy": 0.5})
