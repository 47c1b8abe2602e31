import dataclasses
from unittest import mock

import pytest

from tome.errors import TomeError
from tome.tasks.finetuning.task import TASKS
from tome.tasks.registry import DATASET_FACTORIES, list_task_names, register_task


@pytest.fixture(autouse=True)
def isolated_registry():
    with mock.patch.dict(TASKS), mock.patch.dict(DATASET_FACTORIES):
        yield


def test_register_task_is_idempotent():
    for _ in range(2):
        register_task("custom", TASKS["claims"])
    assert TASKS["custom"] == TASKS["claims"] and list_task_names().count("custom") == 1


def test_register_task_makes_token_probe_evaluation_only():
    register_task("probe", dataclasses.replace(TASKS["entity_qa"], answer_type="token"))
    assert "probe" in TASKS and "probe" not in list_task_names()


@pytest.mark.parametrize("name", ["mlm", "entity_qa", "lama"])
def test_register_task_rejects_existing_name(name):
    with pytest.raises(TomeError, match=f"'{name}' is already registered"):
        register_task(name, TASKS["claims"])
    assert TASKS.get(name) != TASKS["claims"]


def test_register_task_rejects_other_types():
    with pytest.raises(TomeError, match="requires a Task, got function"):
        register_task("custom", lambda path: [])
