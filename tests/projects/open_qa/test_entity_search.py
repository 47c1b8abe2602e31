"""Ranking TOME's entities, with given retrievals and a reader that prefers one given text."""

import math
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from tome.inference.reader_runner import RetrievedRows
from tome.memory import Memory
from tome.projects.open_qa.answer_statistics import AnswerStatistics, count_answers, parse_template
from tome.projects.open_qa.entity_search import EntitySearch
from tome.projects.open_qa.passages import PassageIndex
from tome.projects.open_qa.reply import build_evidence
from tome.projects.open_qa.search import Query
from tome.projects.open_qa.spans import Span
from tome.tasks.examples import Example

STATISTICS = AnswerStatistics({"who founded _": {}}, {"who founded _": {}})


@pytest.fixture(scope="module")
def index(smoke_run):
    return PassageIndex(Memory.open(smoke_run / "memory"))


@pytest.fixture(scope="module")
def query(index):
    """A question whose retrieval has one row for each of three entities, in different passages."""
    rows, entities = [], [1]
    for passage in map(index.read_passage, range(0, 90, 30)):
        mention = next(m for m in passage.mentions[1:] if m.row >= 0 and m.entity not in entities)
        rows.append(mention.row)
        entities.append(mention.entity)
    retrieved = RetrievedRows(np.array(rows), np.array([0.5, 0.3, 0.2]), np.array(entities[1:]))
    return Query(f"Who founded {index.memory.catalogue.get_name(1)}?", retrieved=retrieved)


def find_candidates(index, query, preferred_row=None, statistics=STATISTICS):
    def read_spans(questions, passages):
        return [[Span(*m[:2], 0.0, 9.0) for m in passage.mentions if m.row == preferred_row] for passage in passages]

    search = SimpleNamespace(index=index, read_passage=index.read_passage, read_spans=read_spans)
    return EntitySearch(search, statistics).find_candidates([query])[0]


def test_reader_reorders_the_entities_and_drops_none(index, query):
    rows = query.retrieved.row.tolist()
    for row in rows:
        candidates = find_candidates(index, query, preferred_row=row)
        assert candidates[0].mention.row == row
        assert sorted(candidate.mention.row for candidate in candidates) == sorted(rows)
        assert sum(candidate.probability for candidate in candidates) < 1


def test_training_answers_raise_the_probability_of_an_entity(index, query):
    get_name, entity = index.memory.catalogue.get_name, query.retrieved.entity[-1]

    def get_probability(statistics):
        candidates = find_candidates(index, query, statistics=statistics)
        return next(candidate.probability for candidate in candidates if candidate.mention.entity == entity)

    frequent = AnswerStatistics.from_answers([("who founded _", "A", get_name(entity))] * 3)
    inverse = AnswerStatistics.from_answers([("who founded _", get_name(entity), get_name(1))])
    assert min(get_probability(frequent), get_probability(inverse)) > get_probability(STATISTICS)


def test_candidates_come_only_from_allowed_passages_and_known_templates(index, query):
    row = query.retrieved.row[1:2]
    candidates = find_candidates(index, query._replace(is_allowed=index.get_passage_mask(row)))
    assert [candidate.mention.row for candidate in candidates] == row.tolist()
    assert find_candidates(index, query._replace(text=query.text.replace("founded", "owns"))) == []


def test_excluded_row_adds_no_probability_to_its_entity(index, query):
    passages = map(index.read_passage, range(90))
    rows = np.array(
        list({passage.id: m.row for passage in passages for m in passage.mentions if m.entity == 2}.values())[:2]
    )
    retrieved = RetrievedRows(rows, np.array([0.99, 0.01]), np.array([2, 2]))
    (candidate,) = find_candidates(
        index, query._replace(retrieved=retrieved, is_allowed=index.get_passage_mask(rows[1:]))
    )
    assert (candidate.mention.row, candidate.features.log_probability) == (rows[1], pytest.approx(math.log(0.01)))


def test_evidence_of_a_title_is_its_whole_passage(index, query):
    passage = index.read_passage(0)
    title = passage.mentions[0]
    assert title.end <= passage.body_start
    retrieved = RetrievedRows(np.array([title.row]), np.array([1.0]), np.array([title.entity]))
    (candidate,) = find_candidates(index, query._replace(retrieved=retrieved))
    evidence = build_evidence(candidate, index.memory.catalogue)
    assert (evidence.text, evidence.text[evidence.start : evidence.end]) == (passage.text.rstrip(), candidate.text)


def test_count_answers_keeps_frequent_templates_and_survives_json(index):
    catalog = index.memory.catalogue
    answer, *subjects = map(catalog.get_name, range(1, 7))
    examples = [Example(f"Who founded {subject}?", (answer,)) for subject in subjects]
    statistics = count_answers([*examples, Example(f"Who owns {answer}?", (answer,))], catalog)
    assert list(statistics.answer_counts) == ["who founded _"]
    assert statistics.get_answer_count("who founded _", answer) == 5
    assert all(
        statistics.has_pair(subject, answer) and not statistics.has_pair(answer, subject) for subject in subjects
    )
    assert msgspec.json.decode(content := msgspec.json.encode(statistics), type=AnswerStatistics) == statistics
    assert not any(name.lower().split()[-1] in content.decode().lower() for name in (answer, *subjects))
    assert parse_template(f"WHO  founded {answer}", catalog) == ("who founded _", 1, answer)


def test_word_affinity_is_the_smoothed_mutual_information():
    statistics = AnswerStatistics.from_answers([("label", "A", "Red Records"), ("school", "A", "Red College")] * 4)
    assert statistics.compute_word_affinity("label", "Blue Records") == pytest.approx(math.log(10 / 6) / 2)
    assert statistics.compute_word_affinity("label", "College") == pytest.approx(math.log(2 / 6))
    assert statistics.compute_word_affinity("label", "Red") == statistics.compute_word_affinity("label", "?") == 0
