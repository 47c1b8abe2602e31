"""Readers of users' files and of downstream data sets in their published layouts."""

from tome.tasks.readers.claims import (
    FEVER_LABELS,
    FM2_LABELS,
    HOVER_LABELS,
    read_claims,
    read_fever,
    read_fm2,
    read_fm2_evidence,
    read_hover,
)
from tome.tasks.readers.lama import read_lama, read_trex_evidence
from tome.tasks.readers.questions import (
    read_complexwebquestions,
    read_entityquestions,
    read_questions,
    read_triviaqa,
    read_webquestions,
)
from tome.tasks.readers.sentences import read_fewrel, read_tacred, read_types, read_ultrafine

__all__ = [
    "FEVER_LABELS",
    "FM2_LABELS",
    "HOVER_LABELS",
    "read_claims",
    "read_complexwebquestions",
    "read_entityquestions",
    "read_fever",
    "read_fewrel",
    "read_fm2",
    "read_fm2_evidence",
    "read_hover",
    "read_lama",
    "read_questions",
    "read_tacred",
    "read_trex_evidence",
    "read_triviaqa",
    "read_types",
    "read_ultrafine",
    "read_webquestions",
]
