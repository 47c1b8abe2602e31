"""Snapshots of the names that users and stored files depend on.

After an intended change, run these tests with `TOME_UPDATE_SNAPSHOTS=1` and review the diff of `expected/`.
"""

import json
import os
from pathlib import Path

import pytest

EXPECTED_DIRECTORY = Path(__file__).parent / "expected"


@pytest.fixture(scope="session")
def assert_snapshot():
    def assert_matches_snapshot(name, value):
        path, text = EXPECTED_DIRECTORY / f"{name}.json", json.dumps(value, indent=1, sort_keys=True) + "\n"
        if os.environ.get("TOME_UPDATE_SNAPSHOTS"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        assert json.loads(text) == json.loads(path.read_text())

    return assert_matches_snapshot
