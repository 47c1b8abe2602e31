"""After any sequence of edits, a memory equals one that is built from the surviving documents."""

import functools
import itertools
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import tome
from tests.corpus.helpers import create_record, write_jsonl
from tests.memory.helpers import describe_catalog, find_files_containing
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.corpus import Preparation, prepare
from tome.memory import MemoryBuildConfig, RowEncoder, count_tables, segment_merge
from tome.memory.build import write_memory
from tome.storage import Directory, blob_store
from tome.storage.blob_store import fetch_blob

ENTITIES = ["Ada", "Bede", "Cato (poet)", "Cato"]
ANCHORS = ["Ada", "Cato", "the Captain", "The captain", "work"]
QUESTIONS = ["Where does the Captain work?", "who met ada and cato?", "Who is Bede?"]
PREPARATION = Preparation(
    tokenizer=str(SAMPLE_RUN_DIRECTORY / "qa/tokenizer.json"), passage_length=96, sentences_per_passage=2
)

LINKS = st.builds("[[{}|{}]]".format, st.sampled_from(ENTITIES), st.sampled_from(ANCHORS))
SENTENCES = st.builds("So {} met {}.".format, LINKS | st.sampled_from(ANCHORS), LINKS)
# `{secret}` becomes a string that no other document, and no other version of this one, has.
DOCUMENTS = st.tuples(
    st.sampled_from("abcd"),
    st.sampled_from(["", "{secret} title", *ENTITIES[:3]]),
    st.lists(SENTENCES | st.just("See [[{secret} name|{secret} anchor]]."), min_size=1, max_size=4).map(" ".join),
)
BATCHES = st.lists(DOCUMENTS, min_size=1, max_size=3, unique_by=lambda document: document[0])
KILL_POINTS = st.none() | st.integers(0, 20)
INDICES = st.integers(0, 99)


def encode_mentions(manifest, passages):
    """Returns vectors that depend on a mention's tokens and not on its entity ID."""
    passage, mention = np.nonzero(passages.entity)
    seeds = passages.tokens.sum(1)[passage] + 7.0 * passages.start[passage, mention]
    return tuple(np.sin(np.outer(seeds, 1 + np.arange(codec.width))) for codec in (manifest.keys, manifest.values))


def describe_memory(memory):
    row_ids = memory.live_rows()
    rows = [(row.document, row.title, row.text, row.start, row.end, row.entity) for row in map(memory.row, row_ids)]
    return {
        "rows": rows,
        "vectors": [memory.keys(row_ids).tolist(), memory.values(row_ids).tolist()],
        "documents": memory.list_documents().select(["id", "title", "passage_count", "row_count"]).to_pylist(),
        **describe_catalog(memory.catalogue, [*ENTITIES, *ANCHORS, *QUESTIONS]),
    }


class EditHistory(RuleBasedStateMachine):
    def __init__(self, model, encoder, directory):
        super().__init__()
        self.model, self.encoder = model, encoder
        self.paths = (directory / str(index) for index in itertools.count())
        self.secrets = []
        self.documents = {}  # the surviving ones by id, in the order of their last addition
        self.removed_links = set()  # (document id, entity name)
        self.memory = self.expected = self.expected_state = None

    def make_records(self, batch):
        records = []
        for document_id, title, text in batch:
            self.secrets.append(secret := f"Zq{len(self.secrets)}x")
            records.append(create_record(text.format(secret=secret), id=document_id, title=title.format(secret=secret)))
        return records

    def open_memory(self, path):
        memory = tome.Memory.open(path)
        memory._encode = self.encoder.encode
        return memory

    def build_memory(self, records):
        corpus = prepare([write_jsonl(next(self.paths).with_suffix(".jsonl"), records)], next(self.paths), PREPARATION)
        return self.open_memory(
            write_memory(next(self.paths), corpus, self.encoder, MemoryBuildConfig(shard_size=3)).directory.url
        )

    def run_edit(self, apply_edit, kill_point):
        """Returns whether the edit was committed. A simulated kill restores the state before write `kill_point`."""
        source, snapshot, write_counter = self.memory.directory.path, next(self.paths), itertools.count()

        def wrap_method(method):
            def take_snapshot(directory, *args):
                if directory.path == source and next(write_counter) == kill_point:
                    shutil.copytree(source, snapshot)
                return method(directory, *args)

            return take_snapshot

        with pytest.MonkeyPatch.context() as patch:
            # The first installs each blob and the manifest; the second precedes the deletion of old blobs.
            for owner, name in (Directory, "install_file"), (blob_store, "_list_unreferenced_blobs"):
                patch.setattr(owner, name, wrap_method(getattr(owner, name)))
            apply_edit()
        manifest = self.memory.manifest
        if snapshot.exists():
            self.memory = self.open_memory(snapshot)
        return self.memory.manifest == manifest

    def check_no_traces(self, directory):
        surviving = str(list(self.documents.values()))
        for secret in self.secrets:
            if secret not in surviving:
                assert not find_files_containing(
                    directory, secret, f"{secret} title", f"{secret} name", f"{secret} anchor"
                )

    @initialize(batch=BATCHES)
    def build_first_memory(self, batch):
        self.documents = {document["id"]: document for document in self.make_records(batch)}
        self.memory = self.build_memory(self.documents.values())

    @rule(batch=BATCHES, kill_point=KILL_POINTS)
    def add_documents(self, batch, kill_point):
        self.add_records(self.make_records(batch), kill_point)

    @rule(index=INDICES, kill_point=KILL_POINTS)
    def remove_and_reinsert_document(self, index, kill_point):
        if self.documents:
            document = list(self.documents.values())[index % len(self.documents)]
            self.remove_document(index, None)
            self.add_records([document], kill_point)

    def add_records(self, records, kill_point):
        if self.run_edit(lambda: self.memory.add(*records), kill_point):
            added = {document["id"]: document for document in records}
            self.documents = {key: value for key, value in self.documents.items() if key not in added} | added
            self.removed_links = {link for link in self.removed_links if link[0] not in added}

    @rule(index=INDICES, kill_point=KILL_POINTS)
    def remove_document(self, index, kill_point):
        if self.documents:
            document_id = list(self.documents)[index % len(self.documents)]
            if self.run_edit(lambda: self.memory.remove(documents=[document_id]), kill_point):
                del self.documents[document_id]

    @rule(index=INDICES, kill_point=KILL_POINTS)
    def remove_entity(self, index, kill_point):
        links = [(row.document, row.entity) for row in map(self.memory.row, self.memory.live_rows())]
        if links:
            name = links[index % len(links)][1]
            if self.run_edit(lambda: self.memory.remove(entities=[name]), kill_point):
                self.removed_links |= {link for link in links if link[1] == name}
                surviving = {document_id for document_id, entity in links if entity != name}
                self.documents = {key: value for key, value in self.documents.items() if key in surviving}

    @rule(kill_point=KILL_POINTS)
    def compact_memory(self, kill_point):
        self.run_edit(self.memory.compact, kill_point)
        self.memory.compact()
        self.check_no_traces(self.memory.directory.path)

    @rule(is_exported=st.booleans())
    def copy_memory(self, is_exported):
        (directory := next(self.paths)).mkdir()
        if is_exported:
            tome.Memory.import_from(self.memory.export(directory / "rows.parquet").out, directory / "copy")
        else:
            self.memory.subset(directory / "copy", len(self.memory))
        self.check_no_traces(directory)
        self.memory = self.open_memory(directory / "copy")

    @invariant()
    def check_equals_new_build(self):
        if not self.documents:
            assert (len(self.memory), len(self.memory.catalogue.list_surface_forms())) == (0, 0)
            return
        if (state := (list(self.documents.values()), set(self.removed_links))) != self.expected_state:
            self.expected, self.expected_state = self.build_expected_memory(), state
        assert describe_memory(tome.Memory.open(self.memory.directory.url)) == describe_memory(self.expected)

    def build_expected_memory(self):
        memory = self.build_memory(self.documents.values())
        rows = map(memory.row, memory.live_rows())
        if removed_rows := [row.row for row in rows if (row.document, row.entity) in self.removed_links]:
            memory.remove(rows=removed_rows)
            return memory.subset(next(self.paths), len(memory))  # a copy counts its rows from scratch
        return memory

    def teardown(self):
        if self.documents and self.expected is not None:
            assert self.list_answers(self.memory) == self.list_answers(self.expected)

    def list_answers(self, memory):
        self.model.use(memory)
        return [
            (reply.mentions, [(a.entity, a.probability, [row.text for row in a.evidence]) for a in reply.answers])
            for reply in self.model.ask_all(QUESTIONS)
        ]


@pytest.mark.parametrize("example_count", [4, 60])
@pytest.mark.slow
def test_edited_memory_equals_build_of_surviving_documents(tmp_path_factory, monkeypatch, example_count):
    # Short histories must reach merges and changes of the sampling stride.
    monkeypatch.setattr(segment_merge, "_MIN_SAVED_SEGMENT_COUNT", 2)
    monkeypatch.setattr(count_tables, "_MAX_SAMPLE_BYTES", 200)
    model = tome.load(SAMPLE_RUN_DIRECTORY)
    manifest = model.memory.manifest
    saved = fetch_blob(model.memory.directory, manifest.encoder).read_bytes()
    encoder = RowEncoder(
        functools.partial(encode_mentions, manifest), manifest.keys.width, manifest.values.width, saved
    )
    run_state_machine_as_test(
        lambda: EditHistory(model, encoder, tmp_path_factory.mktemp("history")),
        settings=settings(
            max_examples=example_count,
            stateful_step_count=12,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
