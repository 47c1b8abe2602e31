"""Answering questions with a model of the TOME family, with the retrieved passages as evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tome.inference.reader_runner import ExampleOutput, ReaderRunner, RetrievedRows
from tome.inference.reply import Answer, Evidence, Reply
from tome.tasks.examples import Example

_MIN_EVIDENCE_WEIGHT_RATIO = 0.1  # relative to an answer's top row; rows below it are usually off topic


@dataclass(frozen=True)
class Lookup:
    """The result of one memory search."""

    retrieved: int  # the number of rows, whose weights sum to 1
    rows: list[Evidence]  # the top rows, by descending weight


@dataclass(frozen=True)
class Mention:
    """A marked span of the question and the rows that it retrieved."""

    entity: str | None  # from the catalog, and never a model input; None for the answer slot
    start: int  # character offset; without a cloze slot, the answer slot is an empty span at the end
    end: int
    layers: list[Lookup]  # one per memory layer, lowest first


@dataclass(frozen=True)
class Inspection:
    reply: Reply
    mentions: list[Mention]  # the answer slot, then the others in text order
    final: Lookup  # the final retrieval, which ranks the answers


class QuestionAnswerer(ReaderRunner):
    def ask(self, question: str, *, answers: int = 5, evidence: int = 3) -> Reply:
        """Answers `question`, or fills its cloze slot (`___` or `[MASK]`)."""
        (reply,) = self.ask_all([question], answers=answers, evidence=evidence)
        return reply

    def ask_all(self, questions: Sequence[str | Example], *, answers: int = 5, evidence: int = 3) -> Iterator[Reply]:
        examples = [Example(question) if isinstance(question, str) else question for question in questions]
        for example, output in zip(examples, self.compute_outputs(examples), strict=True):
            yield self._build_reply(example.text, output, answers, evidence)

    def inspect(self, question: str, *, answers: int = 5, evidence: int = 3, rows: int = 10) -> Inspection:
        """Returns the reply of `ask` with the top `rows` rows of every memory search in the forward pass."""
        (output,) = self.compute_outputs([Example(question)])
        reply = self._build_reply(question, output, answers, evidence)

        def build_lookup(retrieved: RetrievedRows) -> Lookup:
            ranks = range(len(retrieved.row))[: rows if self.table else 0]
            return Lookup(len(retrieved.row), [self._read_evidence(retrieved, rank) for rank in ranks])

        spans = [output.encoded.answer_slot, *(mention[:2] for mention in output.encoded.detected_mentions)]
        mentions = [
            Mention(entity, start, end, [build_lookup(layer) for layer in layers])
            for entity, (start, end), layers in zip(
                [None, *(reply.mentions or ())], spans, output.read_layers(), strict=True
            )
        ]
        return Inspection(reply, mentions, build_lookup(output.final))

    def _build_reply(self, question: str, output: ExampleOutput, answer_count: int, evidence_count: int) -> Reply:
        get_name, final = self.catalog.get_name, output.final
        answers = [
            Answer(get_name(entity), probability, self.get_entity_evidence(final, entity, evidence_count))
            for entity, probability in final.rank_entities()[:answer_count]
        ]
        return Reply(question, [get_name(entity) for _, _, entity in output.encoded.detected_mentions], answers)

    def get_entity_evidence(self, final: RetrievedRows, entity: int, count: int) -> list[Evidence]:
        """Returns up to `count` passages in which `entity` has its highest weights in `final`."""
        (ranks,) = np.nonzero(final.entity == entity)
        is_relevant = final.weight[ranks] >= _MIN_EVIDENCE_WEIGHT_RATIO * final.weight[ranks].max(initial=0)
        return self._read_passages([(final, rank) for rank in ranks[is_relevant]], count)

    def get_retrieved_evidence(self, output: ExampleOutput, count: int) -> list[Evidence]:
        """Returns up to `count` passages with the highest weights over all mentions and memory layers of `output`."""
        retrievals = [layer for layers in output.read_layers() for layer in layers]
        hits = [(layer, rank) for layer in retrievals for rank in range(len(layer.row))[:count]]
        return self._read_passages(sorted(hits, key=lambda hit: -hit[0].weight[hit[1]]), count)

    def _read_passages(self, hits: Sequence[tuple[RetrievedRows, int]], count: int) -> list[Evidence]:
        """Returns the first of `hits` in each of up to `count` distinct passages; empty without a memory."""
        passages: dict[tuple[str, str], Evidence] = {}
        for retrieved, rank in hits if self.table else ():
            if len(passages) == count:
                break
            evidence = self._read_evidence(retrieved, rank)
            passages.setdefault((evidence.document, evidence.text), evidence)
        return list(passages.values())

    def _read_evidence(self, retrieved: RetrievedRows, rank: int) -> Evidence:
        return Evidence(**vars(self.memory.row(retrieved.row[rank])), weight=float(retrieved.weight[rank]))
