"""Export of a data set's evidence texts as JSON Lines documents."""

from dataclasses import dataclass

import msgspec

from tome.catalog.catalog import Catalog
from tome.io.paths import Location
from tome.storage.exports import create_output_file
from tome.tasks.readers import read_fm2_evidence, read_trex_evidence

_EVIDENCE_READERS = {"fm2": read_fm2_evidence, "trex": read_trex_evidence}


@dataclass(frozen=True)
class EvidenceReport:
    documents: int
    mentions: int


def write_evidence(task: str, data: Location, output_path: Location, catalog: Catalog | None = None) -> EvidenceReport:
    """Writes the evidence of `task` from `data` to the new file `output_path`, adding mentions found by `catalog`.

    T-REx annotates only the subjects and objects of its facts, so without additional mentions the answer is almost
    always the only entity other than the subject.
    """
    document_count = mention_count = 0
    with create_output_file(output_path) as file:
        for document in _EVIDENCE_READERS[task](data):
            if catalog:
                gold_mentions = document.get("mentions", [])
                detected_mentions = [
                    {"start": start, "end": end, "entity": catalog.get_name(entity)}
                    for start, end, entity in catalog.find(document["text"])
                    if all(end <= other["start"] or other["end"] <= start for other in gold_mentions)
                ]
                document["mentions"] = sorted(gold_mentions + detected_mentions, key=lambda mention: mention["start"])
            file.write(msgspec.json.encode(document) + b"\n")
            document_count, mention_count = document_count + 1, mention_count + len(document.get("mentions", ()))
    return EvidenceReport(document_count, mention_count)
