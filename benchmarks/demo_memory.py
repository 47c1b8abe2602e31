"""Measures how memory edits and compression change the demo model's answers. The run directory is not modified.

python -m benchmarks.demo_memory RUN [--json]
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import tome
from benchmarks.workloads import load_question_answerer
from tome.inference.evaluation import evaluate_file
from tome.inference.question_answering import QuestionAnswerer, Reply
from tome.memory.retrieval import retrieve_top_k
from tome.memory.table import load_table
from tome.models.tome import Tome
from tome.tasks.examples import Example
from tome.tasks.finetuning.encoder import ExampleEncoder
from tome.tasks.readers import read_questions
from tome.training.mesh import create_mesh

MIN_RECALL, MAX_ACCURACY_LOSS, K = 0.98, 0.01, 128


def replace_first_facts(articles: list[dict[str, Any]], questions: list[Example]) -> dict[str, str]:
    """Replaces the object of each article's first fact in place, and returns the new answer to each question."""
    facts: dict[str, list[Example]] = {}
    for question in questions:
        facts.setdefault(next(a["title"] for a in articles if a["title"] in question.text), []).append(question)
    rng = random.Random(0)
    answers: dict[str, str] = {}
    for article in articles:
        fact_questions = facts[article["title"]][:2]  # the two wordings of its first fact
        wording = fact_questions[0].text.replace(article["title"], "")
        other_answers = {
            q.answers[0] for title, qs in facts.items() for q in qs if q.text.replace(title, "") == wording
        }
        new_answer = rng.choice(sorted(other_answers - {fact_questions[0].answers[0]}))
        mention = next(mention for mention in article["mentions"] if mention["entity"] != article["title"])
        start, end = mention["start"], mention["end"]
        article["text"] = article["text"][:start] + new_answer + article["text"][end:]
        for other in article["mentions"]:
            other |= {
                edge: other[edge] + len(new_answer) - (end - start) for edge in ("start", "end") if other[edge] >= end
            }
        mention["entity"] = new_answer
        answers |= {question.text: new_answer for question in fact_questions}
    return answers


def measure_edits(model: QuestionAnswerer, data_directory: Path, temporary_directory: Path) -> dict[str, float]:
    articles = [json.loads(line) for line in (data_directory / "new_articles.jsonl").read_text().splitlines()]
    answers = replace_first_facts(articles, read_questions(data_directory / "new_questions.jsonl"))
    memory = tome.Memory.open(model.memory.directory.url).subset(temporary_directory / "edited", len(model.memory))

    def ask_questions() -> list[Reply]:
        model.use(memory)
        return list(model.ask_all(list(answers)))

    def compute_new_answer_rate(ask_questions: list[Reply]) -> float:
        return float(np.mean([reply.answers[0].entity == answers[reply.question] for reply in ask_questions]))

    results = {"questions": len(answers), "new_answer_before": compute_new_answer_rate(ask_questions())}
    memory.add(*articles)
    results["new_answer_after_adding"] = compute_new_answer_rate(ask_questions())
    memory.remove(documents=(titles := [article["title"] for article in articles]))
    results["new_answer_after_removing"] = compute_new_answer_rate(after := ask_questions())
    evidence_documents = [row.document for reply in after for answer in reply.answers for row in answer.evidence]
    results["removed_passages_shown"] = int(np.isin(evidence_documents, titles).sum())

    def count_sentences_on_disk() -> int:
        content = b"".join(file.read_bytes() for file in memory.directory.path.iterdir())
        return sum(article["text"].partition(".")[0].encode() in content for article in articles)

    results["sentences_on_disk_before_compacting"] = count_sentences_on_disk()
    memory.compact()
    return results | {"sentences_on_disk_after_compacting": count_sentences_on_disk()}


def compute_final_queries(model: QuestionAnswerer, questions: list[Example]) -> np.ndarray:
    checkpoint, memory, mesh, reader = model.checkpoint, model.memory, create_mesh(1), model.model
    encoder = ExampleEncoder(memory.tokenizer, memory.catalogue, checkpoint.metadata.budget, max_length=32)
    assert isinstance(reader, Tome)
    batch = encoder.build_batch([encoder.encode_example(question) for question in questions], length=32)
    output = reader.encode_batch(batch, load_table(memory, memory.live_rows(), mesh))
    return np.asarray(reader.final_query(output.encodings))[:, 0]


def measure_compression(model: QuestionAnswerer, data_directory: Path, temporary_directory: Path) -> dict[str, Any]:
    memory, test = tome.Memory.open(model.memory.directory.url), data_directory / "new_questions.jsonl"
    accuracy, queries = (
        evaluate_file(model, "entity_qa", test).metrics["accuracy"],
        compute_final_queries(model, read_questions(test)),
    )
    exact_rows = np.argsort(-queries @ memory.keys(memory.live_rows()).T, axis=1)[:, :K]
    results: dict[str, Any] = {"as_built": {"accuracy": accuracy}}
    for values in ("int8", "int4"):
        loss = memory.compress(temporary_directory / values, values=values)
        model.use(compressed_memory := tome.Memory.open(temporary_directory / values))
        table = load_table(compressed_memory, compressed_memory.live_rows(), create_mesh(1))
        retrieved_rows, _ = jax.jit(retrieve_top_k, static_argnums=3)(table, queries, np.full(len(queries), -1), K)
        recall = float(
            np.mean([np.isin(true, rows) for true, rows in zip(exact_rows, np.asarray(retrieved_rows), strict=True)])
        )
        score = evaluate_file(model, "entity_qa", test).metrics["accuracy"]
        results[f"int8 keys, {values} values"] = {
            "accuracy": score,
            "recall_of_keys": loss.recall,
            "recall_of_questions": recall,
            "value_error": loss.value_error,
            "meets_target": min(recall, loss.recall) >= MIN_RECALL and accuracy - score <= MAX_ACCURACY_LOSS,
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the output directory of `tome demo`")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        results = {
            name: measure(load_question_answerer(args.run), args.run / "data", Path(temporary_directory))
            for name, measure in {"edits": measure_edits, "compressions": measure_compression}.items()
        }
    print(json.dumps(results, indent=None if args.json else 1))


if __name__ == "__main__":
    main()
