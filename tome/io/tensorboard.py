"""Writes scalars to a TensorBoard event file.

The writers in other libraries import TensorFlow or, if it is installed, PyTorch, which adds seconds to every job.
"""

import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tome.io.tfrecord import build_message_class, encode_record

_SESSION_START = 1  # `SessionLog.START`

# The subset of TensorBoard's `Event` message that is written.
_SCHEMA = """
    name: "event.proto"
    message_type {
        name: "Event"
        field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
        field { name: "step" number: 2 type: TYPE_INT64 }
        field { name: "file_version" number: 3 type: TYPE_STRING }
        field { name: "summary" number: 5 type_name: "Summary" }
        field { name: "session_log" number: 7 type_name: "SessionLog" }
    }
    message_type { name: "Summary" field { name: "values" number: 1 type_name: "Value" label: LABEL_REPEATED } }
    message_type {
        name: "Value"
        field { name: "tag" number: 1 type: TYPE_STRING }
        field { name: "simple_value" number: 2 type: TYPE_FLOAT }
    }
    message_type { name: "SessionLog" field { name: "status" number: 1 type: TYPE_INT32 } }
"""


class EventWriter:
    """Creates an event file in `directory`. TensorBoard discards the events of older files from `first_step` on."""

    def __init__(self, directory: Path, first_step: int) -> None:
        self._file = (directory / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}").open("wb")
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=first_step, session_log={"status": _SESSION_START})

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write_event(step=step, summary={"values": values})
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write_event(self, **fields: Any) -> None:
        event = build_message_class(_SCHEMA, "Event")(wall_time=time.time(), **fields)
        self._file.write(encode_record(event.SerializeToString()))
