"""Shell script stubs for tome's processes and for cluster tools."""

import time

UNSAFE_ARGUMENT = "--gin_bindings=Stage.losses={'mlm': 1} \"$HOME\" `id`  %j \\ *\x1b[2J\r\nEND\n#SBATCH --nodes=9\né"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def read_arguments(path):
    """Returns the NUL-terminated arguments that a stub wrote to `path`."""
    return path.read_bytes().decode().split("\0")[:-1]


def wait_until(condition, timeout_seconds=20, poll_interval_seconds=0.01):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(poll_interval_seconds)
