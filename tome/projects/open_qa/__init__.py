"""Open question answering: the memory retrieves passages, and an extractive reader finds the answer span."""

from tome.options import MEMORY, NO_MEMORY, PREDICTIONS, Option

OPTIONS = (
    MEMORY,
    NO_MEMORY,
    PREDICTIONS,
    Option("within", "reader: use only this document; may be repeated", metavar="DOCUMENT", is_repeated=True),
    Option("min_probability", "reader: abstain below this probability", metavar="P", parse=float),
)
