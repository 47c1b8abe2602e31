"""The probability of an answer: a logistic model for any span, and a softmax model for TOME's entities.

`python -m benchmarks.open_qa --calibrate` fits `COEFFICIENTS` for the default reader and reranker. It keeps those of
`FIXED_TERMS`, which were chosen by search on the tuning questions. `python -m benchmarks.open_qa_entities` fits
`ENTITY_COEFFICIENTS`.
"""

from typing import NamedTuple

import numpy as np


class SpanFeatures(NamedTuple):
    bias: float
    margin: float  # the log odds that the passage has an answer
    negative_margin: float  # its negative part
    probability: float  # of the span within its passage
    log_probability: float
    log_word_count: float
    ends_clause: float  # punctuation follows the span
    has_conjunction: float
    is_mention: float  # the span is exactly a mention in the memory
    is_type_mismatch: float
    is_qualified_place: float  # such as "Utrecht, Netherlands"
    question_overlap: float  # the fraction of the span's words that are in the question
    relevance: float  # the reranker's logit
    irrelevance: float  # its negative part
    rank_score_gap: float  # the passage's rank score minus the best other passage's
    coverage: float  # the fraction of the question's terms in the passage, weighted by IDF
    overlap_probability: float  # of all the spans that overlap this one
    log_overlap_probability: float
    precedes_qualifier: float  # such as "Utrecht" in "Utrecht, Netherlands"
    precedes_epithet: float  # such as "Odo III" in "Odo III, Duke of Burgundy"
    has_honorific: float
    has_retriever: float
    entity_probability: float  # the square root of TOME's probability for the span's entity


COEFFICIENTS = SpanFeatures(
    bias=-0.07,
    margin=-0.01,
    negative_margin=0.3,
    probability=2.31,
    log_probability=0.5,
    log_word_count=-0.39,
    ends_clause=0.34,
    has_conjunction=-0.36,
    is_mention=0.57,
    is_type_mismatch=-1.04,
    is_qualified_place=-0.5,
    question_overlap=-0.4,
    relevance=0.06,
    irrelevance=0.15,
    rank_score_gap=0.21,
    coverage=-0.33,
    overlap_probability=-1.71,
    log_overlap_probability=0.25,
    precedes_qualifier=0.76,
    precedes_epithet=-1.66,
    has_honorific=-0.31,
    has_retriever=-2.0,
    entity_probability=7.0,
)
# A fit cannot set these: the tuning collections have no retriever, and few unanswerable questions about a relevant
# passage.
FIXED_TERMS = ("has_retriever", "entity_probability", "negative_margin")


class EntityFeatures(NamedTuple):
    """An outcome of the softmax model over TOME's entities. Its last outcome is that none of them is the answer."""

    log_probability: float = 0  # TOME's
    log_document_count: float = 0  # of the entity's retrieved rows
    in_subject_document: float = 0  # one of these rows is in the document about the question's subject
    is_subject: float = 0
    subject_overlap: float = 0  # the fraction of the title's words that are in the subject's name
    is_lowercase: float = 0
    log_answer_count: float = 0  # of the training questions with the same template and this answer
    word_affinity: float = 0  # how typical the title's words are of those questions' answers
    is_inverse_answer: float = 0  # the subject answers a training question about the entity
    span_score: float = 0  # the square root of the reader's probability, including that the passage has an answer
    is_other: float = 0  # the last outcome
    other_span_score: float = 0  # of the best span that mentions none of the entities


ENTITY_COEFFICIENTS = EntityFeatures(
    log_probability=0.64,
    log_document_count=0.5,
    in_subject_document=1.08,
    is_subject=-1.56,
    subject_overlap=0.9,
    is_lowercase=-0.9,
    log_answer_count=0.18,
    word_affinity=0.29,
    is_inverse_answer=1.22,
    span_score=3.09,
    is_other=-0.69,
    other_span_score=0.8,
)

MIN_PROBABILITY = 0.17  # the model abstains if its best answer is less probable


def estimate_probability(features: SpanFeatures) -> float:
    return float(np.exp(-np.logaddexp(0, -np.dot(features, COEFFICIENTS))))
