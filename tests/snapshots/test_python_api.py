"""The Python names that the manual shows. They are strings, so that a refactoring tool cannot rename them."""

import inspect
import pkgutil

import pytest

import tome
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY

# Each name, with the parameters that the manual passes by keyword or lists in a signature.
DOCUMENTED_PARAMETERS = {
    "tome:TomeError": "",
    "tome:load": "memory step",
    "tome:create_task_inputs": "",
    "tome:load_linker": "catalogue",
    "tome:Memory.open": "",
    "tome:Memory.import_from": "like",
    "tome:Memory.export": "",
    "tome:Memory.add": "link",
    "tome:Memory.sync": "link",
    "tome:Memory.remove": "documents entities rows",
    "tome:Memory.compact": "",
    "tome:Memory.subset": "rows",
    "tome:Memory.compress": "keys values",
    "tome:Memory.info": "",
    "tome:Memory.live_rows": "",
    "tome:Memory.sample": "count seed",
    "tome:Memory.list_documents": "",
    "tome:Memory.rows_of_documents": "",
    "tome:Memory.rows_of_entities": "",
    "tome:Memory.keys": "rows",
    "tome:Memory.values": "rows",
    "tome:Memory.entities": "rows",
    "tome:Memory.row": "",
    "tome.search:top_k": "queries keys k valid row_groups query_groups wanted mesh backend",
    "tome.search:dots": "vectors table ids",
    "tome.search:weighted_sum": "weights table ids",
    "tome.search:lookup": "column ids",
    "tome.corpus:prepare": "inputs out beam",
    "tome.corpus:Preparation": "passage_length",
    "tome.corpus:Corpus.open": "",
    "tome.corpus:Corpus.table": "",
    "tome.corpus.mediawiki:read_pages": "",
    "tome.corpus.mediawiki:Page.render": "",
    "tome.jobs.explore:Server": "port",
    "tome.tasks.markers:Budget": "mentions targets tokens blanks",
    "tome.tasks.pipeline:TaskInputs": "budget labels",
    "tome.tasks.readers:read_questions": "need_answers",
    "tome.tasks.readers:read_claims": "need_answers",
    **{
        f"tome.tasks.readers:read_{dataset}": ""
        for dataset in (
            *("complexwebquestions", "entityquestions", "fever", "fewrel", "fm2", "hover", "lama"),
            *("tacred", "triviaqa", "types", "ultrafine", "webquestions"),
        )
    },
    "tome.jobs.seqio_evaluation:predict_fn": "",
    "tome.tasks.seqio_tasks:register": "prefix task",
    **{
        f"tome.tasks.seqio_tasks:{name}": ""
        for name in ("Accuracy", "Converter", "Encoder", "feature_shapes", "from_features")
    },
}


@pytest.mark.parametrize("name", DOCUMENTED_PARAMETERS)
def test_documented_name_keeps_its_parameters(name):
    if "seqio" in name:
        pytest.importorskip("seqio")
    value = pkgutil.resolve_name(name)
    if expected := set(DOCUMENTED_PARAMETERS[name].split()):
        assert expected <= set(inspect.signature(value).parameters)


def assert_attributes(value, names):
    assert [name for name in names.split() if not hasattr(value, name)] == []


def test_loaded_objects_keep_documented_attributes():
    memory = tome.Memory.open(SAMPLE_RUN_DIRECTORY)
    assert_attributes(tome.load(SAMPLE_RUN_DIRECTORY), "ask ask_all inspect use")
    assert_attributes(memory, "catalogue")
    assert_attributes(memory.catalogue, "entity find names")
    assert_attributes(memory.row(0), "entity text")
    assert_attributes(
        pkgutil.resolve_name("tome.corpus:Corpus").open(SAMPLE_RUN_DIRECTORY / "corpus"), "catalogue tokenizer"
    )
    assert_attributes(tome.load_linker(catalogue=SAMPLE_RUN_DIRECTORY), "link")
