"""Commands for several processes on this machine, with a coordinator on loopback."""

import socket
from collections.abc import Sequence

from tome.launch.command import Command, build_tome_argv

_LOOPBACK_ADDRESS = "127.0.0.1"


def build_commands(command: Sequence[str], process_count: int, device_count: int, port: int) -> list[Command]:
    """Returns one command per process, each with `device_count` distinct GPUs or simulated CPU devices."""
    flags = ["--coordinator_address", f"{_LOOPBACK_ADDRESS}:{port}", "--process_count", str(process_count)]
    commands = []
    for index in range(process_count):
        device_ids = ",".join(str(index * device_count + device) for device in range(device_count))
        environment = {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_LOCAL_DEVICE_IDS": device_ids}
        commands.append(Command(build_tome_argv([*command, *flags, "--process_index", str(index)]), environment))
    return commands


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK_ADDRESS, 0))
        return probe.getsockname()[1]
