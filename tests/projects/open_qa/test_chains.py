"""The probabilities of two-hop search, with given single-hop results."""

from types import SimpleNamespace

import numpy as np
import pytest

from tome.projects.open_qa.chains import ChainSearch
from tome.projects.open_qa.passages import Passage, PassageMention
from tome.projects.open_qa.search import Candidate, Query
from tome.projects.open_qa.spans import Span

QUESTION = "Where was the founder of Acme born?"
PASSAGE = Passage(0, "acme", "Acme", "Acme: Ada", 6, [PassageMention(0, 4, 1, 0)])


def find_result(question, probabilities):
    """Searches with a reader that answers "Ada" to each question in `probabilities`, and nothing to the others."""

    def find_candidates(queries):
        span = Span(6, 9, 0.0, 0.0)
        return [[Candidate(PASSAGE, span, None, p)] if (p := probabilities.get(q.text)) else [] for q in queries]

    index = SimpleNamespace(
        memory=SimpleNamespace(catalogue=SimpleNamespace(get_name=lambda entity: "Acme", candidates=lambda name: [])),
        is_live=np.ones(1, bool),
        find_entity_passages=lambda entities: ([0], [0]),
    )
    start = question.index("Acme")
    return ChainSearch(index, find_candidates).find_results([Query(question)], [[(start, start + 4, 1)]])[0]


@pytest.mark.parametrize(("bridge_probability", "expected"), [(0.99, 0.72), (0.2, 0.36)])
def test_chain_discounts_its_answer_by_the_bridge(bridge_probability, expected):
    result = find_result(QUESTION, {"Who is the founder of Acme?": bridge_probability, "Where was Ada born?": 0.9})
    assert (result.first_hop.text, result.candidates[0].probability) == ("Ada", pytest.approx(expected))


@pytest.mark.parametrize(("question", "expected"), [(QUESTION, 0.5), ("Who founded Acme?", 0.9)])
def test_two_hop_question_without_a_bridge_gets_no_confident_answer(question, expected):
    result = find_result(question, {question: 0.9})
    assert (result.first_hop, result.candidates[0].probability) == (None, expected)
