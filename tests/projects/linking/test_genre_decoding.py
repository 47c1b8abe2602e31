"""Compares GENRE's encoder-decoder with `transformers`, and its beam search with exhaustive scoring."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from tome.interop import huggingface
from tome.layers.automaton import END_NODE, Automaton
from tome.layers.transformer import BackboneConfig, Numerics
from tome.models.weights import bind_weights, get_flat_weights
from tome.projects.genre.model import Genre, GenreConfig
from tome.ragged import Ragged

END_TOKEN, MAX_NAME_COUNT, MAX_NAME_LENGTH = 1, 8, 5
SOURCES = np.random.default_rng(0).integers(2, 7, (2, 6)), np.array([6, 3])
NAME_LISTS = st.lists(
    st.lists(st.integers(2, 6), max_size=MAX_NAME_LENGTH - 1).map(tuple),
    min_size=1,
    max_size=MAX_NAME_COUNT,
    unique=True,
)


@functools.cache
def get_model(mode="disambiguation"):
    backbone = BackboneConfig(layers=1, width=16, heads=2, mlp_width=16, vocab_size=7, positions=16)
    config = GenreConfig(Numerics(), backbone, mode, decoder_layers=2, tokens=2, name_tokens=MAX_NAME_LENGTH)
    model, rng = Genre(config, nnx.Rngs(0)), np.random.default_rng(0)
    weights = {
        path: 0.5 * rng.normal(size=weight.shape).astype(np.float32) for path, weight in get_flat_weights(model).items()
    }
    return bind_weights(model, jax.device_put(weights))


@functools.partial(jax.jit, static_argnums=(1, 2))
def run_search(automaton, beams, mode="disambiguation"):
    return get_model(mode).run_beam_search(*SOURCES, np.ones(2, np.int32), automaton, beams)


@functools.partial(jax.jit, static_argnums=1)
def compute_log_probabilities(output, mode):
    """Returns the log-probability of each token of `output` for both sources, without the decoder cache."""
    genre, decoder_inputs = get_model(mode), jax.numpy.tile(jax.numpy.roll(output, 1).at[0].set(0), (2, 1))
    logits = genre.decoder.compute_logits(
        genre.backbone.tokens[...], genre.encode_source(*SOURCES, None), decoder_inputs
    )[0]
    return jax.nn.log_softmax(logits)[:, np.arange(len(output)), output]


def score_output(output, mode="disambiguation"):
    get_model(mode)
    return np.asarray(compute_log_probabilities(np.resize(output, 9), mode))[:, : len(output)].sum(-1)


def build_automaton(paths, *columns):
    return Automaton.from_paths(Ragged.from_rows([np.array(path) for path in paths]), *columns)


def list_outputs(automaton, beams, source):
    pairs = zip(np.asarray(beams.edges[source]), beams.score[source].tolist(), strict=True)
    return [(tuple(automaton.token[edges[edges >= 0]].tolist()), score) for edges, score in pairs if score > -np.inf]


@pytest.mark.slow
@settings(max_examples=25)
@given(NAME_LISTS)
def test_beam_search_over_trie_matches_exhaustive_scores(names):
    names, _ = [(*name, END_TOKEN) for name in names], get_model()
    trie, means = build_automaton(names, 1), np.array([score_output(name) / len(name) for name in names])
    wide, narrow = run_search(trie, MAX_NAME_COUNT), run_search(trie, 2)
    for source in range(2):
        expected, actual = dict(zip(names, means[:, source], strict=True)), list_outputs(trie, wide, source)
        assert len(actual) == len(names)
        assert dict(actual) == pytest.approx(expected, abs=1e-4)
        assert [score for _, score in actual] == sorted((score for _, score in actual), reverse=True)
        narrow_outputs = dict(list_outputs(trie, narrow, source))
        assert len(narrow_outputs) == min(2, len(names))
        assert narrow_outputs == pytest.approx({name: expected[name] for name in narrow_outputs}, abs=1e-4)


def test_beam_search_prunes_outputs_longer_than_max_length():
    get_model()
    trie = build_automaton(
        [(token,) * (MAX_NAME_LENGTH if token > 2 else 1) + (END_TOKEN,) for token in range(2, 7)], 1
    )
    assert [name for name, _ in list_outputs(trie, run_search(trie, 2), 0)] == [(2, END_TOKEN)]
    unconstrained = Automaton.create_unconstrained(7, END_TOKEN)
    assert [name[-1] for name, _ in list_outputs(unconstrained, run_search(unconstrained, 2), 0)] == [
        END_TOKEN,
        END_TOKEN,
    ]


def test_beam_search_ranks_merging_paths_by_total_score_and_bonus():
    get_model("end_to_end")
    paths = {
        (2,): (1, 2, 0),
        (5, 2, 6): (1, 2, 7),
        (3,): (2, 3, 0),
        (5, 3, 4): (2, 3, 2),
        (END_TOKEN,): (3, END_NODE, 0),
    }
    sources, targets, bonuses = np.array(list(paths.values())).T
    graph = build_automaton(paths, sources, targets, bonuses.astype(float))
    first, second = list(paths)[:2], list(paths)[2:4]
    bonus = {(*a, *b, END_TOKEN): paths[a][2] + paths[b][2] for a in first for b in second}
    expected = {output: score_output(output, "end_to_end")[0] + path_bonus for output, path_bonus in bonus.items()}
    assert dict(list_outputs(graph, run_search(graph, 4, "end_to_end"), 0)) == pytest.approx(expected, abs=1e-4)


def test_warm_start_matches_bart_logits(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    bart = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=7, d_model=16, **sizes)).eval()
    with torch.no_grad():
        for tensor in (*bart.parameters(), bart.final_logits_bias):
            tensor += 0.2 * torch.randn_like(tensor)
        bart.save_pretrained(tmp_path)
        (tokens, length), decoder_inputs = SOURCES, SOURCES[0][::-1, :4].copy()
        expected = bart(*map(torch.tensor, (tokens, np.arange(6) < length[:, None], decoder_inputs))).logits
    backbone, layers = huggingface.read_config(str(tmp_path)), huggingface.read_decoder_layer_count(str(tmp_path))
    weights = {
        path.removeprefix("reader/"): weight
        for path, weight in huggingface.read_weights(str(tmp_path), backbone, layers).items()
    }
    abstract_model = nnx.eval_shape(
        lambda: Genre(GenreConfig(Numerics(), backbone, decoder_layers=layers), nnx.Rngs(0))
    )

    @jax.jit
    def compute_logits(weights):
        genre = bind_weights(abstract_model, weights)
        return genre.decoder.compute_logits(
            genre.backbone.tokens[...], genre.encode_source(tokens, length, None), decoder_inputs
        )[0]

    np.testing.assert_allclose(compute_logits(weights), expected, atol=2e-5)
