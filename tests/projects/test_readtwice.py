import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.quality.readtwice import write_two_hop_questions
from tests.commands import get_error_message, read_jsonl, run_tome, write_jsonl
from tome import TomeError, load
from tome.layers.transformer import BackboneConfig
from tome.linking.words import WordSequence
from tome.models.weights import bind_weights, get_flat_weights
from tome.projects.readtwice import predictor
from tome.projects.readtwice.dataset import create_readtwice_dataset
from tome.projects.readtwice.metrics import compute_rouge_l, find_answer_spans
from tome.projects.readtwice.model import DocumentMemory, ReadTwice, ReadTwiceConfig, Segments
from tome.tasks.pipeline import TaskInputs
from tome.tasks.readers.documents import DOCUMENT_QUESTION_READERS

TRAIN_ARGUMENTS = ("train", "--gin_file=memories/readtwice_tiny.gin")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("readtwice")
    settings = {
        "QUESTIONS": write_two_hop_questions(directory / "train.jsonl", 2000, 0, people=2),
        "MODEL_DIR": directory / "run",
    }
    settings |= {"ReadTwice.segments": 4, "BATCH_SIZE": 64, "TRAIN_STEPS": 400}  # chance level until about 250
    run_tome(*TRAIN_ARGUMENTS, *(f"--gin.{name}={value}" for name, value in settings.items()))
    return directory / "run"


@pytest.mark.slow
def test_readtwice_answers_two_hop_questions_across_segments(run, tmp_path):
    questions = write_two_hop_questions(tmp_path / "test.jsonl", 16, 1, people=2)
    assert run_tome("eval", run, "--task", "document_qa", "--data", questions)["exact_match"] > 0.9
    assert run_tome("eval", run, "--task", "document_qa", "--data", questions, "--segments", 1)["exact_match"] < 0.6


@pytest.mark.slow
def test_ask_returns_evidence_sentence_with_and_without_spilling(run, tmp_path, monkeypatch):
    (question,) = read_jsonl(write_two_hop_questions(tmp_path / "question.jsonl", 1, 2, people=2))
    (book := tmp_path / "book.txt").write_text(question["text"] + " it is a baker." * 600)
    reply = run_tome("ask", run, "Where?", "--document", book)
    (best, *_), (town,) = reply["answers"], question["answers"]
    (evidence,) = best["evidence"]
    assert best["entity"] == town == evidence["text"][evidence["start"] : evidence["end"]]
    assert evidence["text"].endswith(f" lives in {town}.")
    assert 0.5 < best["probability"] <= sum(answer["probability"] for answer in reply["answers"]) <= 1 + 1e-5
    monkeypatch.setattr(predictor, "_MAX_IN_MEMORY_BYTES", 1)
    assert load(run, document=book).ask("Where?").answers[0].probability == best["probability"]
    monkeypatch.setattr(predictor, "_MAX_DENSE_ROW_COUNT", 0)
    assert load(run, document=book).ask("Where?").answers[0].probability == pytest.approx(best["probability"], abs=1e-4)

    file = write_jsonl(tmp_path / "questions.jsonl", [{"question": "Where?", "document": "book.txt"}])
    assert run_tome("predict", run, "--data", file)["predictions"][0]["answers"][0]["entity"] == town
    assert "Pass one with --document" in get_error_message("ask", run, "Where?")
    book.write_text("...")
    assert "has no words" in get_error_message("ask", run, "Where?", "--document", book)


@pytest.mark.parametrize("reads", ["document", "own_segment", "other_segments"])
@pytest.mark.parametrize("use_search", [False, True])
def test_second_pass_matches_reference_formula(reads, use_search):
    backbone = BackboneConfig(layers=1, width=4, heads=1, mlp_width=4, vocab_size=4, positions=4)
    abstract_model = nnx.eval_shape(
        lambda: ReadTwice(ReadTwiceConfig(backbone=backbone, reads=reads, second_layers=0, k=2), nnx.Rngs(0))
    )
    rng = np.random.default_rng(0)
    weights = {
        path: rng.normal(size=shape.shape).astype(np.float32)
        for path, shape in get_flat_weights(abstract_model).items()
    }
    hidden, vectors, is_query = (
        rng.normal(size=(4, 3, 4)),
        rng.normal(size=(2, 5, 4)),
        rng.random((4, 3)) < 0.7,
    )
    hidden, vectors = hidden.astype(np.float32), vectors.astype(np.float32)
    place, owners = np.array([0, 30, 0, 1]), np.array([[0, 0, 30, 30, 5], [1, 0, 1, -1, -1]])
    segments = Segments(*[None] * 9)._replace(place=place, reads=is_query)
    actual = jax.jit(
        lambda weights: bind_weights(abstract_model, weights).run_second_pass(
            hidden, segments, DocumentMemory(vectors, owners), use_search=use_search
        )
    )(weights)

    for segment, token in itertools.product(range(4), range(3)):
        state, rows, distance = hidden[segment, token], vectors[segment // 2], place[segment] - owners[segment // 2]
        is_allowed = (owners[segment // 2] >= 0) & {
            "document": True,
            "own_segment": distance == 0,
            "other_segments": distance != 0,
        }[reads]
        scores = (rows @ state / 2 + weights["distance"][np.clip(distance, -10, 10) + 10])[is_allowed]
        best = np.argsort(-scores)[:2]
        attention = np.exp(scores[best]) / (np.exp(scores[best]).sum() + np.exp(state @ weights["nothing"] / 2))
        total = state + is_query[segment, token] * (
            attention @ rows[is_allowed][best] @ weights["update/kernel"] + weights["update/bias"]
        )
        expected = (total - total.mean()) / total.std() * weights["norm/scale"] + weights["norm/bias"]
        np.testing.assert_allclose(actual[segment, token], expected, atol=1e-4)


@pytest.mark.parametrize("rows", ["entity", "span", "cls"])
def test_pretraining_dataset_masks_entire_mentions_and_keeps_rows(small_corpus, rows):
    config = ReadTwiceConfig(rows=rows, tokens=16, question_tokens=0, segments=4, block=8)
    inputs = TaskInputs(small_corpus.tokenizer, small_corpus.catalogue, small_corpus, model=config)
    dataset = create_readtwice_dataset(inputs, "train")
    batch = dataset.get_batch(np.arange(32), 0)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[5:11], b), batch, dataset.get_batch(np.arange(5, 11), 0))
    segments, targets, tokens = batch.segments, batch.mlm_targets, batch.segments.tokens.copy()
    example_indices = np.nonzero(targets.is_valid)[0]
    assert (
        tokens[example_indices, targets.position[targets.is_valid]] == small_corpus.tokenizer.special.mask
    ).mean() > 0.6
    tokens[example_indices, targets.position[targets.is_valid]] = targets.token[targets.is_valid]
    assert segments.is_row.sum(1).max() == {"entity": 4, "span": 2, "cls": 1}[rows]
    for index, row in zip(*np.nonzero(batch.entity), strict=True):
        first, last = segments.first[index, row], segments.last[index, row]
        assert (
            small_corpus.tokenizer.decode(tokens[index, first : last + 1])
            == small_corpus.catalogue.get_name(batch.entity[index, row]).lower()
        )
        is_masked = np.isin(
            np.arange(first, last + 1), targets.position[index][targets.in_mention[index] & targets.is_valid[index]]
        )
        assert is_masked.all() or not is_masked.any()


@pytest.mark.slow
def test_pretraining_reduces_coreference_and_mlm_losses(small_corpus, tmp_path):
    """Each step has one document, whose segments are sharded across both devices."""
    settings = {
        "CORPUS": small_corpus.directory,
        "MODEL_DIR": tmp_path,
        "TRAIN_STEPS": 80,
        "BATCH_SIZE": 4,
        "Budget.blanks": 4,
    }
    settings |= {"ReadTwice.segments": 4, "Loop.log_every": 10, "Optimizer.factors": {"backbone": 0, "second": 0}}
    settings |= {"Optimizer.warmup_steps": 1, "Optimizer.learning_rate": 0.02, "Loop.eval_batches": 0}
    run_tome(
        *TRAIN_ARGUMENTS,
        "--gin_file=memories/readtwice_pretraining.gin",
        *(f"--gin.{k}={v}" for k, v in settings.items()),
    )
    first, *_, last = read_jsonl(tmp_path / "metrics.jsonl")
    assert last["coreference_loss"] < 0.7 * first["coreference_loss"]
    assert last["mlm_loss"] < first["mlm_loss"]


WORD_LISTS = st.lists(st.sampled_from("abc"), min_size=1, max_size=7)


@given(WORD_LISTS, WORD_LISTS)
def test_find_answer_spans_selects_near_best_rouge(document, answer):
    def list_subsequences(words):
        return {part for size in range(len(words) + 1) for part in itertools.combinations(words, size)}

    common = max(map(len, list_subsequences(document) & list_subsequences(answer)))
    precision, recall = common / len(document), common / len(answer)
    assert compute_rouge_l(document, [answer]) == pytest.approx(
        common and 2.44 * precision * recall / (recall + 1.44 * precision)
    )

    spans = [
        (a, b)
        for a in range(len(document))
        for b in range(a + 1, min(a + 4, len(document)) + 1)
        if document[a] in answer
    ]
    scores, text = [compute_rouge_l(document[a:b], [answer]) for a, b in spans], WordSequence([" ".join(document)])
    expected = [span for span, score in zip(spans, scores, strict=True) if score >= max(0.4, 0.9 * max(scores))]
    assert find_answer_spans(text, [" ".join(answer)], 4, is_exact=False) == expected
    exact = [(a, a + len(answer)) for a in range(len(document)) if document[a : a + len(answer)] == answer]
    assert find_answer_spans(text, [" ".join(answer).upper()], 4, is_exact=True) == exact


def test_readers_and_dataset_accept_published_formats(tmp_path, small_corpus):
    for directory in ("tmp", "qa", "evidence/wikipedia"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "qaps.csv").write_text(
        "document_id,set,question,answer1,answer2\nd,train,Who?,Ann,She\ne,valid,Why?,So,Thus\n"
    )
    (tmp_path / "summaries.csv").write_text("document_id,set,summary\ne,valid,In short.\n")
    markers = [f"*** {end} OF THIS PROJECT GUTENBERG EBOOK A ***" for end in ("START", "END")]
    (tmp_path / "tmp/d.content").write_text(f"Licence {markers[0]}Ann did.{markers[1]} Licence")
    (tmp_path / "evidence/wikipedia/A.txt").write_text("Of A.")
    trivia = {
        "Question": "Of?",
        "QuestionId": "q",
        "EntityPages": [{"Filename": "A.txt"}],
        "Answer": {"Value": "A", "Aliases": ["a"]},
    }
    (tmp_path / "qa/dev.json").write_text(json.dumps({"Data": [trivia]}))
    (tmp_path / "hotpot.json").write_text(
        json.dumps([{"_id": "h", "question": "Is it?", "answer": "no", "context": [["T", ["A.", " B."]]]}])
    )
    files = {
        "narrativeqa": "qaps.csv",
        "narrativeqa_summaries": "qaps.csv",
        "triviaqa": "qa/dev.json",
        "hotpotqa": "hotpot.json",
    }
    actual = [
        [
            (example.text, example.answers, document.read_text())
            for example, document in DOCUMENT_QUESTION_READERS[task](tmp_path / file)
        ]
        for task, file in files.items()
    ]
    assert actual == [
        [("Who?", ("Ann", "She"), "Ann did.")],
        [("Why?", ("So", "Thus"), "In short.")],
        [("Of?", ("A", "a"), "Of A.")],
        [("Is it?", ("no",), "T: A. B.")],
    ]
    config = ReadTwiceConfig(layout="hotpotqa", segments=2)
    inputs = TaskInputs(
        small_corpus.tokenizer, small_corpus.catalogue, None, str(tmp_path / "hotpot.json"), model=config
    )
    assert create_readtwice_dataset(inputs, "train").get_batch(np.arange(2), 0).kind.tolist() == [2, 2]
    inputs = dataclasses.replace(
        inputs, questions=str(tmp_path / "qaps.csv"), model=ReadTwiceConfig(layout="narrativeqa")
    )
    (tmp_path / "tmp/d.content").write_text("Nobody did.")
    with pytest.raises(TomeError, match="no span matches the answer"):
        create_readtwice_dataset(inputs, "train")
    (tmp_path / "evidence/wikipedia/A.txt").unlink()
    with pytest.raises(TomeError, match=r"question q: evidence/wikipedia/A\.txt is missing"):
        DOCUMENT_QUESTION_READERS["triviaqa"](tmp_path / "qa/dev.json")


def test_narrativeqa_reader_reads_real_books(real_data):
    file = real_data / "narrativeqa/literaryqa_validation.jsonl.xz"
    stories = DOCUMENT_QUESTION_READERS["narrativeqa"](file)
    assert (len(DOCUMENT_QUESTION_READERS["narrativeqa_summaries"](file)), len(stories)) == (1417, 176)
    assert max(len(document.read_text().split()) for document in {question.document for question in stories}) > 135_000
