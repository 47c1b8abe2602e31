import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.commands import get_error_message, run_command, run_tome
from tests.search.helpers import H100
from tome import Memory, search
from tome.jobs.training import dry_run
from tome.memory.placement import TableFormat
from tome.memory.table import build_abstract_table, load_table
from tome.training.cost_model import count_bytes, estimate_costs
from tome.training.mesh import create_abstract_mesh, create_mesh, get_batch_sharding


def create_abstract_matrix(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def test_costs_count_every_loop_iteration_and_skip_unused_matmuls():
    def apply_matmuls(x, w):
        x @ w
        return jax.lax.scan(lambda x, _: (x @ w, None), x, length=5)[0]

    costs = estimate_costs(4, apply_matmuls, create_abstract_matrix(8, 16), create_abstract_matrix(16, 16))
    assert (costs.flops, costs.product_bytes) == (5 * 2 * 8 * 16 * 16 / 4, 8 * 16 * 4 / 4)


def test_search_traffic_matches_the_compiled_collectives():
    mesh, shapes = create_mesh(4), (create_abstract_matrix(8, 16), create_abstract_matrix(512, 16))
    costs = estimate_costs(4, lambda q, k: search.top_k(q, k, 3, mesh=create_abstract_mesh(4)), *shapes)
    sharded = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=get_batch_sharding(mesh)) for x in shapes]
    hlo_text = search.top_k.lower(*sharded, 3, mesh=mesh).compile().as_text()
    results = re.findall(r" = (.*?) all-(?:gather|to-all)\(", hlo_text)
    element_count = sum(
        np.prod(eval(shape)) for result in results for shape in re.findall(r"[fs]32(\[[\d,]+\])", result)
    )
    assert costs.sent_bytes == 4 * element_count * 3 / 4 > 0  # a device has a quarter of each result already
    assert costs.flops == 2 * 8 * 16 * 512 / 4


def test_costs_count_every_query_of_a_search_on_one_device():
    shapes = create_abstract_matrix(512, 16), create_abstract_matrix(2**16, 16)
    costs = estimate_costs(1, lambda q, k: search.top_k(q, k, 3, mesh=create_abstract_mesh(1)), *shapes)
    assert costs.flops == pytest.approx(2 * 512 * 16 * 2**16, rel=0.1)


def test_abstract_table_matches_the_loaded_table(smoke_run):
    memory, mesh = Memory.open(smoke_run), create_mesh(2)
    loaded = load_table(memory, memory.live_rows(), mesh, with_context=True)
    assert build_abstract_table(
        TableFormat.from_memory(memory), len(memory), mesh, "device", with_context=True
    ) == jax.eval_shape(lambda: loaded)


@pytest.fixture
def arguments(smoke_run, tmp_path):
    return "train", f"--gin_file={smoke_run}/phase2/config.gin", f"--gin.MODEL_DIR={tmp_path}/new", "--dry_run"


def test_plan_depends_on_the_topology_and_writes_nothing(arguments, smoke_run, tmp_path):
    single_device = run_tome(*arguments, "--topology", "H100")
    multi_device = run_tome(*arguments, "--topology", "v5e:16", "--gin.Loop.shard_weights=True")
    assert (
        single_device["bytes_per_device"]["weights"]
        == single_device["bytes_per_device"]["gradient"]
        == 4 * single_device["parameters"]
    )
    assert single_device["bytes_sent_per_step"]["total"] == 0
    assert multi_device["bytes_sent_per_step"]["gradient"] == round(2 * 4 * single_device["parameters"] * 15 / 16)
    assert min(multi_device["bytes_sent_per_step"].values()) > 0
    for name in ("table", "moments", "activations"):
        assert multi_device["bytes_per_device"][name] < single_device["bytes_per_device"][name] / 3
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("flags", "search_backend", "attention_backend"),
    [
        (["--topology=h100"], "hopper", "cudnn"),
        (["--topology=a100", "--gin.Numerics.attention_dropout=0.1"], "xla", "xla"),
        (["--topology=l4"], "xla", "cudnn"),
    ],
)
def test_dry_run_names_the_backends_of_the_topology(arguments, flags, search_backend, attention_backend):
    assert run_tome(*arguments, *flags)["backends"] == {"search": search_backend, "attention": attention_backend}


@pytest.mark.slow
def test_first_log_line_names_the_backends(arguments):
    _, _, stderr = run_command(*arguments[:-1])
    assert stderr.splitlines()[0].endswith("1 x cpu; search back end: xla; attention back end: xla.")


def test_out_of_memory_plan_is_rejected_with_a_remedy(arguments, smoke_run, monkeypatch):
    memory = Memory.open(smoke_run)
    table = count_bytes(
        dataclasses.replace(
            build_abstract_table(TableFormat.from_memory(memory), len(memory), create_mesh(1), "host"), host_values=None
        )
    )
    monkeypatch.setitem(dry_run.DEVICES, "small", (H100, table / 2**30 / 4))
    assert re.search(
        r"use [5-7] or more devices.*tome memory compress", get_error_message(*arguments, "--topology", "small:1")
    )
    assert "set Loop.shard_weights" in get_error_message(*arguments, "--topology", "small:8")


@pytest.mark.parametrize(
    ("topology", "expected"),
    [("h10:8", "Did you mean 'h100'"), ("v4:0", "1 to 65,536"), ("v4:32", "multiple of the number of devices (32)")],
)
def test_invalid_topology_is_rejected(arguments, topology, expected):
    assert expected in get_error_message(*arguments, "--topology", topology)


def test_occupied_output_path_is_rejected(arguments, tmp_path):
    (tmp_path / "new").write_text("mine")
    assert "is a file" in get_error_message(*arguments)
