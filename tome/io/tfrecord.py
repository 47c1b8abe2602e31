"""Reads TFRecord files of `tf.train.Example`, and encodes records, without TensorFlow."""

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import google_crc32c

from tome.errors import TomeError

Features = dict[str, Sequence[Any]]  # each value is a list of integers or of byte strings

MAX_RECORD_BYTES = 128_000_000  # ten times a very long novel, at 4 bytes per character

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")

# The subset of the message that is read. In the wire format, a map is a list of entries.
_SCHEMA = """
    name: "example.proto"
    message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
    message_type { name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
    message_type {
        name: "Entry"
        field { name: "name" number: 1 type: TYPE_STRING }
        field { name: "lists" number: 2 type_name: "Lists" }
    }
    message_type {
        name: "Lists"
        field { name: "strings" number: 1 type_name: "Strings" }
        field { name: "integers" number: 3 type_name: "Integers" }
    }
    message_type { name: "Strings" field { name: "values" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
    message_type { name: "Integers" field { name: "values" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""


def read_features(stream: BinaryIO, name: str) -> Iterator[tuple[str, Features]]:
    """Yields each example's location, such as `train.tfrecord, record 3`, and its features."""
    for location, content in read_serialized_records(stream, name):
        yield location, parse_features(content, location)


def parse_features(content: bytes, location: str) -> Features:
    from google.protobuf.message import DecodeError

    try:
        entries = build_message_class(_SCHEMA, "Example").FromString(content).features.entries
    except DecodeError:
        raise TomeError(f"{location}: the record is not a tf.train.Example.") from None
    return {entry.name: entry.lists.integers.values or entry.lists.strings.values for entry in entries}


def read_serialized_records(stream: BinaryIO, name: str) -> Iterator[tuple[str, bytes]]:
    """Yields each record's location and payload, after verifying the CRCs of its length and of its payload."""
    for record_number in itertools.count(1):
        location = f"{name}, record {record_number}"
        if not (header := stream.read(_HEADER.size)):
            return
        length, checksum = _HEADER.unpack(_require_size(header, _HEADER.size, location))
        if checksum != (computed_checksum := _compute_masked_crc(header[:8])):
            raise TomeError(
                f"{location}: length checksum mismatch (stored {checksum:#x}, computed {computed_checksum:#x}); the "
                "file is corrupt or not a TFRecord file."
            )
        if length > MAX_RECORD_BYTES:
            raise TomeError(
                f"{location}: the record is longer than the limit of {MAX_RECORD_BYTES:,} bytes: {length:,}."
            )
        body = _require_size(stream.read(length + _CHECKSUM.size), length + _CHECKSUM.size, location)
        (checksum,) = _CHECKSUM.unpack(body[length:])
        if checksum != (computed_checksum := _compute_masked_crc(body[:length])):
            raise TomeError(
                f"{location}: payload checksum mismatch (stored {checksum:#x}, computed {computed_checksum:#x}); the "
                "file is corrupt."
            )
        yield location, body[:length]


def encode_record(content: bytes) -> bytes:
    header = _HEADER.pack(len(content), _compute_masked_crc(len(content).to_bytes(8, "little")))
    return header + content + _CHECKSUM.pack(_compute_masked_crc(content))


def _require_size(content: bytes, size: int, location: str) -> bytes:
    if len(content) < size:
        raise TomeError(f"{location}: the file is truncated; read {len(content):,} bytes, expected {size:,}.")
    return content


def _compute_masked_crc(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def build_message_class(schema: str, name: str) -> Any:
    """Returns the class of the message `name` in `schema`, a `FileDescriptorProto` in text format."""
    from google.protobuf import descriptor_pb2, message_factory, text_format

    return message_factory.GetMessages([text_format.Parse(schema, descriptor_pb2.FileDescriptorProto())])[name]
