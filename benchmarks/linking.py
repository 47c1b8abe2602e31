"""Compares the default linker with two dictionary matchers, and GENRE's beam search with that of transformers."""

import importlib.util
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.commands import run_tome_subprocess
from benchmarks.measurements import (
    BenchmarkCase,
    BenchmarkInputs,
    Measurement,
    Measurements,
    MissingDependencyError,
    compare_with_baseline,
)
from benchmarks.quality.linking_data import split_articles
from benchmarks.timing import measure_median_ms
from tome import load_linker
from tome.catalog.catalog import Catalog
from tome.corpus import Corpus
from tome.inference.runner import ModelRunner
from tome.interop import huggingface
from tome.layers.automaton import Automaton
from tome.linking.priors import Priors
from tome.projects.genre.model import Genre, GenreConfig
from tome.ragged import Ragged
from tome.text.phrases import hash_phrases
from tome.text.tokenizer import Tokenizer

_BART, _QUERY_COUNT, _BEAM_COUNT = "facebook/bart-base", 16, 10


def _prepare_articles(inputs: BenchmarkInputs) -> tuple[Path, list[str]]:
    split_articles(inputs.dumps, [], directory := inputs.output_directory / "linking")
    run_tome_subprocess("prepare", directory / "train.jsonl", "--out", directory / "corpus", "--tokenizer", _BART)
    return directory / "corpus", [json.loads(line)["text"] for line in (directory / "train.jsonl").open()]


def _time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), function()
    return time.perf_counter() - start, result


def _require_modules(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise MissingDependencyError(f"needs the `{extra}` extra")


def _build_top_prior_table(catalog: Catalog) -> dict[str, str]:
    """Maps each lowercase phrase that the top prior baseline would link to its entity name."""
    entities, _, aliases, _ = catalog.load_tables()
    phrases = sorted({text.lower() for text in (*entities["name"].to_pylist(), *aliases["text"].to_pylist())})
    matches = Priors(catalog).get_senses(hash_phrases(phrases)).compute_statistics(len(phrases))
    (selected_indices,) = np.nonzero(
        matches.prior * matches.marked_count > 0.25 * (matches.marked_count + matches.unmarked_count)
    )
    return dict(
        zip(
            (phrases[index] for index in selected_indices),
            catalog.names(matches.entity[selected_indices]).to_pylist(),
            strict=True,
        )
    )


def _build_flashtext_matcher(table: dict[str, str]) -> Callable[[Sequence[str]], list]:
    from flashtext import KeywordProcessor

    matcher = KeywordProcessor()
    for phrase, entity in table.items():
        matcher.add_keyword(phrase, entity)
    return lambda texts: [matcher.extract_keywords(text, span_info=True) for text in texts]


def _build_aho_corasick_matcher(table: dict[str, str]) -> Callable[[Sequence[str]], list]:
    """Replaces word boundaries with spaces, so that the library selects the longest whole-word matches itself."""
    from ahocorasick_rs import AhoCorasick, MatchKind

    boundary_to_space = str.maketrans(dict.fromkeys("\n.,;:!?()\"'-", " "))
    patterns = [f" {phrase.translate(boundary_to_space)} " for phrase in table]
    matcher, entities = AhoCorasick(patterns, MatchKind.LeftmostLongest), list(table.values())

    def link_text(text: str) -> list[tuple[int, int, str]]:
        matches = matcher.find_matches_as_indexes(f" {text.lower().translate(boundary_to_space)} ")
        return [(start, end - 2, entities[index]) for index, start, end in matches]

    return lambda texts: list(map(link_text, texts))


def measure_default_linker(inputs: BenchmarkInputs) -> Measurements:
    """Runs on one core. The times of commands include their startup."""
    _require_modules("benchmarks", "flashtext", "ahocorasick_rs")
    corpus, texts = _prepare_articles(inputs)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    texts = texts[:1000]
    word_count, measurements = sum(len(text.split()) for text in texts), {}
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as temporary_directory:
        Path(temporary_directory, "all.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        for suffix in ("txt", "md"):
            Path(temporary_directory, suffix).mkdir()
            for file_index, text in enumerate(texts):
                Path(temporary_directory, suffix, f"{file_index}.{suffix}").write_text(text.replace("\n", "\n\n"))
        for name in ("all.jsonl", "txt", "md", "txt/0.txt"):
            output_path = Path(temporary_directory, f"{name}.out")
            seconds = run_tome_subprocess(
                "link", Path(temporary_directory, name), "--catalogue", corpus, "--out", output_path
            ).seconds
            rate = Measurement(word_count / seconds, "words/s", at_least=200_000)
            measurements[f"tome link {name}"] = Measurement(seconds, "s") if name.endswith(".txt") else rate

    load_seconds, linker = _time_call(lambda: (linker := load_linker(catalogue=corpus), linker.link(["A"]))[0])
    tome_time = _time_call(lambda: [linker.link(texts[index : index + 50]) for index in range(0, len(texts), 50)])[0]
    measurements |= {
        "link": Measurement(word_count / tome_time, "words/s"),
        "its start": Measurement(load_seconds, "s"),
    }
    measurements["link, one sentence"] = Measurement(measure_median_ms(lambda: linker.link([texts[0][:150]])), "ms")
    table = _build_top_prior_table(linker.catalog)
    for name, build_matcher in {
        "FlashText": _build_flashtext_matcher,
        "ahocorasick_rs": _build_aho_corasick_matcher,
    }.items():
        build_seconds, match = _time_call(lambda build_matcher=build_matcher: build_matcher(table))  # type: ignore[misc]
        measurements |= compare_with_baseline(name, _time_call(lambda match=match: match(texts))[0], tome_time, 2, "s")  # type: ignore[misc]
        measurements[f"{name}'s start"] = Measurement(build_seconds, "s")
    return measurements


def measure_beam_search(inputs: BenchmarkInputs) -> Measurements:
    """Retrieves the pages of 16 sentences with BART-base, 10 beams and a trie of all catalog names."""
    _require_modules("oracles", "torch", "transformers")
    import torch
    import transformers

    corpus, texts = _prepare_articles(inputs)
    catalog, tokenizer = Corpus.open(corpus).catalogue, Tokenizer.from_pretrained(_BART)
    cls, sep = tokenizer.special.cls, tokenizer.special.sep
    config = GenreConfig(backbone=huggingface.read_config(_BART), mode="retrieval", decoder_layers=6, first_token=sep)
    tokenized_names = tokenizer.encode_batch(catalog.names(np.arange(len(catalog)) + 1).to_pylist())
    names = [[*ids, sep] for ids in tokenized_names if len(ids) < config.name_tokens]
    tokens = np.array(
        [[cls, *ids[:30], sep] for ids in tokenizer.encode_batch(texts[:50]) if len(ids) > 30][:_QUERY_COUNT]
    )

    weights = huggingface.read_weights(_BART, config.backbone, config.decoder_layers)
    weights = {"decoder/bias": np.zeros(config.backbone.vocab_size, np.float32)} | {
        path.removeprefix("reader/"): weight for path, weight in weights.items()
    }
    search = ModelRunner(config, jax.device_put(weights)).compile_function(
        partial(Genre.run_beam_search, beam_count=_BEAM_COUNT)
    )
    trie = Automaton.from_paths(Ragged.from_rows(list(map(np.array, names))), 1)
    search_arguments = (
        tokens,
        np.full(len(tokens), tokens.shape[1]),
        np.ones(len(tokens), np.int32),
        jax.device_put(trie),
    )
    tome_time, beams = measure_median_ms(lambda: search(*search_arguments), 2), search(*search_arguments)

    nested_trie: dict[int, Any] = {}
    for name in names:
        node = nested_trie
        for token in name:
            node = node.setdefault(token, {})

    def list_allowed_tokens(_: int, prefix: torch.Tensor) -> list[int]:
        node = nested_trie
        for token in prefix[1:].tolist():
            node = node.get(token, {})
        return list(node) or [sep]

    bart: Any = transformers.BartForConditionalGeneration.from_pretrained(_BART).eval()
    bart.generation_config = transformers.GenerationConfig(
        num_beams=_BEAM_COUNT,
        max_new_tokens=config.name_tokens,
        decoder_start_token_id=sep,
        eos_token_id=sep,
        pad_token_id=1,
    )
    baseline_ms = measure_median_ms(
        lambda: bart.generate(torch.tensor(tokens), prefix_allowed_tokens_fn=list_allowed_tokens).numpy(), 2
    )
    best = [trie.token[edges[edges >= 0]].tolist() for edges in beams.edges[:, 0]]
    with torch.no_grad():
        losses = [
            bart(torch.tensor(row[None]), labels=torch.tensor([name])).loss
            for row, name in zip(tokens, best, strict=True)
        ]
    error = float(np.abs(beams.score[:, 0] + np.array(losses)).max())
    return {
        "tome": Measurement(tome_time, "ms"),
        **compare_with_baseline("transformers", baseline_ms, tome_time, 2),
    } | {"difference from BART's own scores": Measurement(error, at_most=1e-3, is_check=True)}


def list_cases() -> dict[str, BenchmarkCase]:
    return {"default": measure_default_linker, "beam_search": measure_beam_search}
