"""A model's inspection of a question, with the names that `Budget.mentions` left unmarked."""

import dataclasses
import sys
from dataclasses import dataclass

from tome.inference.question_answering import Inspection, QuestionAnswerer
from tome.tasks.examples import Example
from tome.tasks.finetuning.encoder import ExampleEncoder


@dataclass(frozen=True)
class DroppedMention:
    entity: str
    start: int  # character offset
    end: int


@dataclass(frozen=True)
class BudgetedInspection(Inspection):
    mention_budget: int  # `Budget.mentions`, which includes the answer slot
    dropped_mentions: list[DroppedMention]  # in text order


def inspect_question(model: QuestionAnswerer, question: str, row_count: int) -> BudgetedInspection:
    inspection, budget = model.inspect(question, rows=row_count), model.checkpoint.metadata.budget
    unlimited_budget = dataclasses.replace(budget, mentions=sys.maxsize)
    encoder = ExampleEncoder(model.tokenizer, model.catalog, unlimited_budget, max_length=sys.maxsize)
    if model.linker:
        encoder = encoder.link_texts(model.linker, [question])
    marked_spans = {(mention.start, mention.end) for mention in inspection.mentions}
    dropped_mentions = [
        DroppedMention(model.catalog.get_name(entity), start, end)
        for start, end, entity in encoder.encode_example(Example(question)).detected_mentions
        if (start, end) not in marked_spans
    ]
    return BudgetedInspection(**vars(inspection), mention_budget=budget.mentions, dropped_mentions=dropped_mentions)
