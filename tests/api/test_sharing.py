"""Tests model cards, and Hub names and `hf://` paths with the real client and a loopback server."""

import dataclasses
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants

import tome
from tests.api.hub_server import serve_repositories
from tests.commands import capture_logs, get_error_message, read_jsonl, run_tome
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import STAGE_NAMES, Checkpoint
from tome.interop import huggingface
from tome.io.hub import is_hub_location
from tome.jobs.model_card import format_model_card
from tome.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def bundle(smoke_run, tmp_path_factory):
    return Path(tome.export(smoke_run, tmp_path_factory.mktemp("repository") / "bundle").out)


@pytest.fixture(scope="module")
def hub(bundle, smoke_run, random_model, small_corpus, tmp_path_factory):
    repositories = {"lab/model": bundle, "lab/bundles": bundle.parent, "lab/run": smoke_run, "lab/bert": random_model}
    repositories |= {"lab/corpus": small_corpus.directory.path, "runs/first": bundle}
    with serve_repositories(repositories, tmp_path_factory.mktemp("hub")) as server:
        yield server


def test_model_card_describes_every_stage_and_has_no_local_path(bundle, smoke_run):
    card = ModelCard.load(bundle / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("tome", None)
    assert [line for line in card.text.splitlines() if line.startswith("###")] == [
        "### Stage 1: `batch_tome`",
        "### Stage 2: `tome`",
        "### Stage 3: `tome`",
    ]
    loss = [line for line in read_jsonl(smoke_run / "qa/metrics.jsonl") if line["split"] == "validation"][-1]["loss"]
    assert f"validation.loss = {loss:.4g}" in card.text and f"{len(tome.Memory.open(bundle)):,} mentions" in card.text
    assert str(smoke_run.parent) not in card.content


@pytest.mark.parametrize(
    ("warm_start", "expected"),
    [
        ("hf://lab/bert@v2", "lab/bert"),
        ("lab/bert", "lab/bert"),
        *((path, None) for path in ("/home/private", "runs/private", "models/private", "runs/private--1")),
    ],
)
def test_model_card_names_only_a_hub_base_model_and_keeps_user_text_in_its_block(hub, smoke_run, warm_start, expected):
    huggingface.read_config("lab/bert")  # caches it, as a warm start does
    checkpoint = Checkpoint.open(smoke_run / "phase1")
    fixed = {"start": warm_start, "task": "a\n# <b>"}
    checkpoint = dataclasses.replace(checkpoint, metadata=dataclasses.replace(checkpoint.metadata, fixed=fixed))
    card = ModelCard(format_model_card(checkpoint, parse_model_config(checkpoint), None))
    assert card.data.base_model == expected and "private" not in card.content
    assert '\n    task = "a\\n# <b>"\n' in card.text


def test_model_from_the_hub_answers_like_the_local_one_and_loads_offline(hub, bundle, world, monkeypatch):
    question = read_jsonl(world / "questions.jsonl")[0]["question"]
    assert tome.load("lab/model").ask(question) == tome.load(bundle).ask(question)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert tome.load("lab/model").checkpoint.step == 4 and not hub.requests


@pytest.mark.parametrize(
    "location", ["lab/model@v2", "hf://lab/model/", "hf://datasets/lab/bundles@v2/bundle", "hf://lab/run/qa"]
)
def test_every_form_of_location_opens_the_checkpoint_and_its_memory(hub, smoke_run, location):
    assert len(Checkpoint.open(location).open_memory()) == len(tome.Memory.open(smoke_run))
    assert not any(request.startswith("GET") and "/phase1/" in request for request in hub.requests)


@pytest.mark.slow
def test_commands_take_hub_locations(hub, bundle, small_corpus, world, tmp_path):
    assert run_tome("memory", "info", "lab/model") == run_tome("memory", "info", bundle)
    assert run_tome("verify", "lab/model") == run_tome("verify", bundle)
    assert run_tome("export", "lab/model", "--out", tmp_path / "copy")["step"] == 4
    assert len(tome.load_linker(catalogue="lab/model").catalog) == len(small_corpus.catalogue)
    paths = {"INITIAL_CHECKPOINT_PATH": "lab/model", "MEMORY": "lab/model", "MODEL_DIR": tmp_path / "tuned"}
    stage = tome.build_stage(["runs/qa.gin", "recipes/smoke.gin"], paths | {"QUESTIONS": world / "questions.jsonl"})
    assert tome.plan_stage(stage).values_on == "device"


def test_warm_start_tokenizer_and_corpus_take_hub_paths(hub, random_model, small_corpus):
    assert huggingface.read_config("hf://lab/bert@v2") == huggingface.read_config(str(random_model))
    assert Tokenizer.from_pretrained("hf://lab/bert").fingerprint == small_corpus.tokenizer.fingerprint
    corpus = type(small_corpus).open("hf://datasets/lab/corpus")
    assert corpus.table(0, 3) == small_corpus.table(0, 3)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("ask lab/missing question", "'lab/missing' is not a local path"),
        ("ask lab/bert question", "marks a directory written by tome"),
        ("ask lab/model@v9 question", "Hub failed"),
        ("ask hf://lab question", "not a path of the form"),
        ("ask hf://lab/model/other question", "has no path 'other'"),
        ("memory remove lab/model --row 0", "which tome does not modify"),
        ("export lab/model --out hf://lab/model/copy", "which tome does not modify"),
        ("eval hf://lab/model --task entity_qa --data unused --watch", "not the Hub repository"),
    ],
)
def test_invalid_use_of_the_hub_is_rejected(hub, arguments, expected):
    assert expected in get_error_message(*arguments.split())
    assert not any(request.endswith("bert/resolve/main/model.safetensors") for request in hub.requests)


def test_local_paths_are_never_hub_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    assert not any(map(is_hub_location, ["runs/typo", "./lab/model", Path("lab/model"), "run", "a/b/c", "gs://a/b"]))
    assert not any(is_hub_location(f"{prefix}/typo") for prefix in constants.HF_URI_TYPE_PREFIXES)
    assert is_hub_location("lab/model") and is_hub_location("hf://runs/typo")


def test_missing_run_subdirectory_or_data_file_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.requests.clear()
    for name in {*STAGE_NAMES, "memory", "corpus"} - {"model"}:
        assert "has no checkpoint" in get_error_message("ask", f"run/{name}", "question")
    with pytest.raises((tome.TomeError, FileNotFoundError), match=r"data/names\.txt"):
        tome.load_linker(catalogue="data/names.txt")
    assert not hub.requests


def test_name_that_could_be_a_relative_path_loads_with_one_warning(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with capture_logs() as messages:
        for location in ("hf://runs/first", "runs/first", "runs/first"):
            Checkpoint.open(location)
    assert len(messages) == 1 and "'runs/first' is not a local path" in messages[0]
