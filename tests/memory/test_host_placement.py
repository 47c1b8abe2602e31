"""Tests of host placement: RAM limits, and one shared copy of the values per node."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tome import Memory, distributed
from tome.errors import TomeError
from tome.memory import host_limits, placement, shared_array, table
from tome.memory.codec import Codec
from tome.memory.host_limits import HostProcess, compute_allocation_limit, describe_process
from tome.training.mesh import create_mesh

GB = 10**9
SAMPLE_MEMORY = Path(__file__).parents[1] / "samples/v1/run/memory"
V1_MOUNT, V2_MOUNT = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"

WORKER = """
import json, sys
from pathlib import Path
import numpy as np
from tome import Memory, distributed
from tome.memory import shared_array, table

distributed.initialize_processes(sys.argv[1], 2, int(sys.argv[2]))
shared_array._CHUNK_ROW_COUNT = 2
memory = Memory.open(sys.argv[3])
rows = memory.live_rows()[::-1]
values = table._HostValues(memory, rows, in_ram=True)
assert np.array_equal(values.gather_rows(np.arange(len(rows))), memory.read_stored_values(rows))
mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "tome-values" in line]
Path(sys.argv[4]).write_text(json.dumps([[fields[1], fields[4]] for fields in mappings]))
distributed.wait_for_all_processes()
"""


@pytest.mark.parametrize(
    ("cgroup", "root", "mount", "files", "expected"),
    [
        ("0::/job/task", "/", V2_MOUNT, {"job/memory.max": 5000, "job/task/memory.max": "max"}, 5000),
        ("0::/", "/", V2_MOUNT, {"memory.max": 5000, "memory.high": 4000}, 4000),
        ("0::/job", "/", V2_MOUNT, {"job/memory.max": "max", "other/memory.max": 1}, None),
        ("4:cpu,memory:/job/task\n0::/", "/", V1_MOUNT, {"job/memory.limit_in_bytes": 3000}, 3000),
        ("4:memory:/docker/a", "/docker/a", V1_MOUNT, {"memory.limit_in_bytes": 2000}, 2000),
        ("4:memory:/", "/", V1_MOUNT, {"memory.limit_in_bytes": 2**63 - 4096}, None),
    ],
)
def test_describe_process_reads_cgroup_limits(tmp_path, monkeypatch, cgroup, root, mount, files, expected):
    contents = {f"cgroup fs/{name}": value for name, value in files.items()} | {
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": rf"36 27 0:32 {root} {tmp_path}/cgroup\040fs rw shared:1 - {mount}",
        **dict.fromkeys(["proc/sys/kernel/random/boot_id", "proc/self/ns/pid", "proc/self/ns/user"], "id"),
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_limits, "_PROCFS_ROOT", tmp_path / "proc")
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert compute_allocation_limit([describe_process()], is_shared=True) == (expected or physical_bytes)


@pytest.mark.parametrize(
    ("groups", "limits", "device_bytes", "expected"),
    [
        ("aaaa", {"node": 512 * GB}, 20 * GB, "host"),
        ("abcd", {"node": 512 * GB}, 20 * GB, "disk"),
        ("aaaa", {"node": 512 * GB, "job": 200 * GB}, 20 * GB, "disk"),
        ("aaaa", {"node": 300 * GB}, None, "disk"),
        ("aaaa", {"node": 512 * GB}, None, "device"),
    ],
)
def test_choose_placement_counts_the_copies_on_a_node(monkeypatch, groups, limits, device_bytes, expected):
    monkeypatch.setattr(placement, "gather_processes", lambda: [HostProcess(group, limits) for group in groups])
    monkeypatch.setattr(distributed, "get_process_count", lambda: len(groups))
    table_format = placement.TableFormat("memory", Codec("bfloat16", 128), Codec("bfloat16", 512))
    assert placement.choose_placement(table_format, 150_000_000, 4, device_bytes) == expected


def test_load_table_rejects_host_values_above_the_ram_limit(monkeypatch):
    memory = Memory.open(SAMPLE_MEMORY)
    monkeypatch.setattr(table, "choose_placement", lambda *_: "host")
    monkeypatch.setattr(host_limits, "describe_process", lambda: HostProcess("a", {"job": 10}))
    with pytest.raises(TomeError, match=r"RAM limit.*--placement disk"):
        table.load_table(memory, memory.live_rows(), create_mesh(1))


def test_host_values_fall_back_to_disk_if_sharing_is_denied(monkeypatch):
    def raise_permission_error():
        raise PermissionError

    monkeypatch.setattr(shared_array, "_create_anonymous_file", raise_permission_error)
    monkeypatch.setattr(table, "gather_processes", lambda: [HostProcess("a", {"node": GB})] * 2)
    memory = Memory.open(SAMPLE_MEMORY)
    values = table._HostValues(memory, rows := memory.live_rows(), in_ram=True)
    np.testing.assert_array_equal(values.gather_rows(np.arange(len(rows))), memory.read_stored_values(rows))


@pytest.mark.skipif(sys.platform != "linux", reason="sharing needs Linux")
def test_host_values_share_one_mapping_per_node(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
    outputs = [tmp_path / f"{index}.json" for index in range(2)]
    processes = [
        subprocess.Popen([sys.executable, "-c", WORKER, coordinator, str(index), SAMPLE_MEMORY, output])
        for index, output in enumerate(outputs)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (json.loads(output.read_text()) for output in outputs)
    assert first == second  # the permissions and the inode of each mapping
    assert [permissions for permissions, _ in first] == ["rw-s"]
