import itertools
import random
from dataclasses import replace
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import logsumexp

from tests.commands import get_error_message, run_command, run_tome, write_jsonl
from tests.projects.reasoning.synthetic_data import build_train_arguments, train_model, write_facts
from tome.projects.kglm.importance_sampling import estimate_log_likelihood, predict_next_word
from tome.projects.kglm.knowledge_graph import EmbeddingNames, KnowledgeGraph, TextSegment
from tome.projects.kglm.model import KglmConfig
from tome.projects.reasoning.facts import Fact
from tome.projects.reasoning.linked_text import LinkedText, Span
from tome.tasks.batching import stack_examples

SIZES = {"layers": 1, "width": 16, "word_width": 8, "entity_width": 8, "small_width": 8, "aliases": 1, "alias_words": 2}
CONFIG = KglmConfig(**SIZES, tokens=4, recent=2, entities=3, edges=6, vocabulary=5, relation_count=4, unknown_words=3)
FACTS = [Fact("Ada King", "r", "Oslo"), Fact("Ada King", "s", "Oslo"), Fact("Ada King", "s", "Rome")]
KNOWLEDGE = KnowledgeGraph(FACTS, EmbeddingNames(["in", "Ada", "Rome"], ["r", "s"], []), CONFIG)
WORDS = ["Ada", "King", "in", "Oslo"]


def encode_window(words, mentions=()):
    segment = TextSegment(LinkedText("", words, mentions), 0, len(words))
    return KNOWLEDGE.encode_window(segment, is_annotated=bool(mentions))


@pytest.fixture(scope="module")
def batch():
    """Four windows: `WORDS` unannotated, `WORDS` annotated, its 3-word prefix, and that prefix followed by "Rome"."""
    annotated = encode_window(WORDS, [Span(0, 2, "Ada King"), Span(3, 4, "Oslo")])
    prefix, alternative = encode_window(WORDS[:3]), encode_window([*WORDS[:3], "Rome"])
    return stack_examples([encode_window(WORDS), annotated, prefix, alternative])


@pytest.fixture(scope="module")
def outputs(batch):
    """The outputs of an untrained model, computed in one compilation."""

    def apply_model(batch):
        model, table = CONFIG.build_model(nnx.Rngs(0)), KNOWLEDGE.entity_vectors
        unannotated, annotated, prefix = (jax.tree.map(itemgetter(slice(row, row + 1)), batch) for row in range(3))
        return {
            "logits": model.score_window(batch, table),
            "log_likelihood": estimate_log_likelihood(model, unannotated, table, jnp.int32(3), sample_count=50_000)[0],
            "loss": model.compute_losses(annotated, table, None).losses["generation"].total,
            "next_word": predict_next_word(model, prefix, table, sample_count=50_000),
        }

    return jax.device_get(jax.jit(apply_model)(batch))


def enumerate_annotations(batch, outputs, row, unknown_count):
    """Maps each annotation of window `row` to its log joint probability under the paper's generative process."""
    window, (tokens, _, mention, _) = jax.tree.map(itemgetter(row), (batch, outputs["logits"]))

    def compute_word_probability(position, slot):
        logits, word = (
            np.r_[tokens.base[position] + tokens.offset[slot], tokens.copy[position, slot]],
            window.spellings[position],
        )
        generated, copied = np.split(np.exp(logits - logsumexp(logits)), [CONFIG.vocabulary])
        copy_probability = copied[window.shortlist.aliases[slot - 1].ravel() == word].sum() if slot else 0
        return (generated[word] if word < CONFIG.vocabulary else generated[1] / unknown_count) + copy_probability

    def extend_annotation(choices, probability):
        if (position := len(choices)) == window.length:
            yield choices, np.log(probability)
            return
        logits, slots = jax.tree.map(itemgetter(position), mention), [slot for _, slot in choices]
        ages = {
            slot: position - index for index, slot in enumerate(slots) if slot and position - index <= CONFIG.recent
        }
        previous = slots[-1] if slots else 0
        types = np.exp(logits.mention_type + np.array([0, logits.continuation[previous - 1], 0, 0]))
        types *= [1, previous > 0, 1, bool(ages)]
        types /= types.sum()
        parents = {slot: np.exp(logits.parent[slot - 1] + logits.age[age.bit_length()]) for slot, age in ages.items()}
        options = {("none", 0): types[0], ("continued", previous): types[1]}
        for slot in (1, 2, 3):
            edges = zip(*window.shortlist.edges, logits.edge, strict=True)
            incoming = sum(parents.get(parent, 0) * edge for parent, _, child, edge in edges if child == slot)
            options["new", slot] = types[2] * np.exp(logits.new[slot - 1])
            options["related", slot] = types[3] * incoming / max(sum(parents.values()), 1e-30)
        assert sum(options.values()) == pytest.approx(1, abs=1e-5)
        for option, option_probability in options.items():
            if option_probability:
                joint = probability * option_probability * compute_word_probability(position, option[1])
                yield from extend_annotation((*choices, option), joint)

    return dict(extend_annotation((), 1.0))


@pytest.mark.slow
def test_importance_sampling_matches_exact_enumeration(batch, outputs):
    exact = [list(enumerate_annotations(batch, outputs, 0, unknown_count).values()) for unknown_count in (1, 3)]
    assert len(exact[0]) > 1000
    assert outputs["log_likelihood"] == pytest.approx(list(map(logsumexp, exact)), abs=0.02)


def test_loss_equals_negative_log_joint_of_gold_annotation(batch, outputs):
    gold = (("new", 1), ("continued", 1), ("none", 0), ("related", 2))
    assert -outputs["loss"] == pytest.approx(enumerate_annotations(batch, outputs, 1, 3)[gold], abs=1e-4)


def test_next_word_distribution_is_normalized_and_equals_likelihood_ratio(batch, outputs):
    prefix, extended = (logsumexp(list(enumerate_annotations(batch, outputs, row, 3).values())) for row in (2, 3))
    generated, copied, _ = (array[0] for array in outputs["next_word"])
    assert generated.sum() + copied.sum() == pytest.approx(1, abs=1e-4)
    is_rome = batch.shortlist.aliases[2].reshape(copied.shape) == (rome_id := KNOWLEDGE.vocabulary.word_ids["Rome"])
    assert generated[rome_id] + copied[is_rome].sum() == pytest.approx(np.exp(extended - prefix), rel=0.03)


def test_unannotated_window_is_independent_of_gold_mentions():
    text = LinkedText("", ["in", "that", "town"], [Span(1, 3, "Rome")])
    knowledge = KnowledgeGraph(FACTS, EmbeddingNames(["in"], [], []), replace(CONFIG, entities=1))
    segments = [TextSegment(text, 0, 3), TextSegment(text._replace(mentions=()), 0, 3)]
    jax.tree.map(np.testing.assert_array_equal, *(knowledge.encode_window(x, is_annotated=False) for x in segments))
    assert knowledge.encode_window(segments[0], is_annotated=True).slot.tolist() == [0, 1, 1, 0]


@pytest.mark.slow
def test_kglm_outperforms_lstm_on_unseen_names_and_applies_fact_edits(tmp_path):
    names = ("".join(letters).title() for letters in itertools.permutations("abcdefg", 4))
    rng, facts, texts = random.Random(0), [], []
    for person, born, died in itertools.islice(zip(names, names, names, strict=True), 120):
        facts += [(person, "born", born), (person, "died", died)]
        verb, town = rng.choice([("born", born), ("died", died)])
        mentions = [{"start": 0, "end": 4, "entity": person}, {"start": 13, "end": 17, "entity": town}]
        texts.append({"title": person, "text": f"{person} {verb} in {town} .", "mentions": mentions})
    settings = {f"Kglm__{name}": size for name, size in (SIZES | {"tokens": 6, "entities": 4, "edges": 6}).items()}
    settings |= {"TRAIN_STEPS": 100, "Optimizer__learning_rate": 0.03, "Kglm__input_dropout": 0.0}
    settings["QUESTIONS"] = write_jsonl(tmp_path / "texts.jsonl", texts[:100])
    assert "set FACTS" in get_error_message(*build_train_arguments("kglm_cpu", tmp_path / "kglm", **settings))
    settings["FACTS"] = write_facts(tmp_path / "facts.tsv", facts)
    model = train_model("kglm_cpu", tmp_path / "kglm", **settings)
    baseline = train_model("kglm_cpu kglm_no_graph", tmp_path / "lstm", **settings)
    arguments = ("--task=language_modelling", "--data", write_jsonl(tmp_path / "test.jsonl", texts[100:]))
    perplexities = [run_tome("eval", run, *arguments)["unknown_penalised_perplexity"] for run in (model, baseline)]
    assert 2 * perplexities[0] < perplexities[1]

    person, _, town = facts[-2]
    exit_code, stdout, _ = run_command("ask", model, f"{person} born in")
    assert (exit_code, stdout.splitlines()[1].split(maxsplit=1)[1]) == (0, f"{town}  ({person}, born, {town})")
    edits = write_facts(tmp_path / "edits.tsv", [(person, "born", "Little Nowhere")])
    prefixes = write_jsonl(tmp_path / "prefixes.jsonl", [{"text": f"{person} {verb} in"} for verb in ("born", "died")])
    predictions = run_tome("predict", model, "--data", prefixes, "--facts", edits)["predictions"]
    assert [prediction["words"][0]["name"] for prediction in predictions] == ["Little Nowhere", facts[-1][2]]
    probe = write_jsonl(
        tmp_path / "P1.jsonl", [{"masked_sentences": [f"{person} born in [MASK] ."], "obj_label": town}]
    )
    assert run_tome("eval", model, "--task=fact_completion", "--data", probe)["top_1_accuracy"] == 1
