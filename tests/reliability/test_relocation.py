"""Which memory a stage reads after its run has been copied, moved or symlinked."""

import contextlib
import shutil

import pytest

from tests.commands import capture_logs, run_tome, write_jsonl
from tests.directories import rewrite_metadata
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.api.models import parse_model_config
from tome.api.training import create_training_job
from tome.checkpoints.checkpoint import Checkpoint
from tome.checkpoints.memory_reference import create_memory_reference, get_stage_url
from tome.errors import TomeError
from tome.jobs.training.stage import Stage
from tome.storage import Directory


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SAMPLE_RUN_DIRECTORY, tmp_path / "run")


def get_memory_path(stage):
    return Checkpoint.open(stage).open_memory().directory.path


def create_stage(stage, memory, record="stage"):
    """Creates a stage of `memory`. `record` selects what stores its location; format 1 has only config.gin."""
    shutil.copytree(SAMPLE_RUN_DIRECTORY / "qa", stage, dirs_exist_ok=True)
    reference = create_memory_reference(Directory(memory), Directory(stage))
    fields = {"memory": reference} | (
        {"stage": get_stage_url(Directory(stage), reference)} if record == "stage" else {}
    )
    rewrite_metadata(stage / "checkpoints/2", lambda metadata: metadata.update(fields))
    if record.endswith("config"):
        paths = [path.relative_to(memory.parents[1]) if "relative" in record else path for path in (memory, stage)]
        (stage / "config.gin").write_text("MEMORY = '{}'\nMODEL_DIR = \\\n    '{}'\n".format(*paths))
    return stage


@pytest.mark.parametrize("record", ["stage", "absolute config", "relative config"])
@pytest.mark.parametrize("name", ["tuned/qa", "a/b/c/qa"])
def test_copied_and_moved_runs_read_their_own_memory(run, tmp_path, name, record):
    create_stage(run / name, run / "memory", record)
    copy = shutil.copytree(run, tmp_path / "deeper/copy")
    assert (get_memory_path(copy / name), get_memory_path(run / name)) == (copy / "memory", run / "memory")
    moved = run.rename(tmp_path / "moved")
    assert (get_memory_path(copy / name), get_memory_path(moved / name)) == (copy / "memory", moved / "memory")


def test_copy_without_a_record_is_recognized_by_its_original(run, tmp_path):
    create_stage(run / "tuned/qa", run / "memory", record="none")
    copy = shutil.copytree(run, tmp_path / "copy")
    assert [get_memory_path(root / "tuned/qa") for root in (run, copy)] == [run / "memory", copy / "memory"]


@pytest.mark.parametrize("record", ["stage", "absolute config", "none"])
def test_external_memory_is_not_replaced_by_one_of_the_run(run, tmp_path, record):
    external = shutil.copytree(run / "memory", tmp_path / "data/memory")
    create_stage(run / "tuned/qa", external, record)
    copy = shutil.copytree(run, tmp_path / "deeper/copy")
    with capture_logs() as lines:
        assert [get_memory_path(root / "tuned/qa") for root in (run, copy)] == [external, external]
    assert lines[-1] == f"{copy}/tuned/qa reads the memory {external}."


def test_copied_run_without_its_memory_does_not_read_the_original(run, tmp_path):
    create_stage(run / "tuned/qa", run / "memory")
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("memory"))
    with pytest.raises(TomeError, match=f"{copy}/memory is not a memory"):
        get_memory_path(copy / "tuned/qa")


def test_symlinked_stage_reads_the_memory_beside_its_target(run, tmp_path):
    create_stage(run / "tuned/qa", run / "memory")
    shutil.copytree(run / "memory", tmp_path / "memory")
    for name, target in {"latest": "run/qa", "chain": "latest", "best": "run/qa/checkpoints/2"}.items():
        (tmp_path / name).symlink_to(target)
        assert get_memory_path(tmp_path / name) == run / "memory"
    (tmp_path / "nested").symlink_to(shutil.copytree(run, tmp_path / "copy") / "tuned/qa")
    assert get_memory_path(tmp_path / "nested") == tmp_path / "copy/memory"
    with contextlib.chdir(run / "qa/checkpoints"):
        assert get_memory_path("..") == run / "memory"


def test_stage_trained_through_a_symlink_reads_the_memory_that_it_was_given(run, tmp_path):
    (tmp_path / "latest").symlink_to(run / "qa")
    create_stage(tmp_path / "latest", shutil.copytree(run / "memory", tmp_path / "memory"))
    assert get_memory_path(tmp_path / "latest") == get_memory_path(run / "qa") == tmp_path / "memory"


def test_stage_stored_outside_its_run_reads_the_memory_of_the_run(run, tmp_path):
    other_run = shutil.copytree(run, tmp_path / "other")
    shutil.rmtree(run / "qa")
    (run / "qa").symlink_to(other_run / "qa")
    assert get_memory_path(run) == run / "memory"


def test_export_stores_no_path_and_fingerprint_ignores_the_location(run, tmp_path):
    stage = create_stage(run / "tuned/qa", run / "memory")
    assert Checkpoint.open(stage).fingerprint == Checkpoint.open(SAMPLE_RUN_DIRECTORY).fingerprint
    run_tome("export", stage, "--out", tmp_path / "bundle")
    assert str(tmp_path) not in (tmp_path / "bundle/model/checkpoints/2/description/metadata").read_text()


def test_training_records_the_stage_location(run, tmp_path):

    questions = write_jsonl(tmp_path / "questions.jsonl", [{"question": "Ilse Varn?", "answers": ["Tormouth"]}])
    paths = {"memory": run / "memory", "initial_checkpoint": run / "qa", "model_dir": run / "tuned/qa"}
    paths = {name: str(path) for name, path in (paths | {"questions": questions}).items()}
    job = create_training_job(
        Stage(parse_model_config(Checkpoint.open(run)), "entity_qa", {"entity_prediction": 1.0}, **paths)
    )
    assert (job.metadata.stage, job.metadata.memory) == (paths["model_dir"], paths["memory"])
