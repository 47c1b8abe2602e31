import math

import pytest

from tome.io.tensorboard import EventWriter
from tome.io.tfrecord import read_serialized_records


@pytest.mark.slow  # tensorboardX imports PyTorch
def test_event_file_matches_the_tensorboardx_format(tmp_path):
    record_writer = pytest.importorskip("tensorboardX.record_writer")
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    writer = EventWriter(tmp_path, first_step=3)
    writer.write_scalars(2**40, {"train/loss": 0.25, "train/zero": 0, "train/nan": math.nan, "train/overflow": 1e300})
    (path,) = tmp_path.glob("events.out.tfevents.*")
    with path.open("rb") as stream:  # before `close`, as TensorBoard reads a running job's file
        records = [content for _, content in read_serialized_records(stream, path.name)]
    writer.close()

    version, start, scalars = map(Event.FromString, records)
    assert version.file_version == "brain.Event:2"
    assert (start.step, start.session_log.status, scalars.step) == (3, SessionLog.START, 2**40)
    assert all(value.WhichOneof("value") == "simple_value" for value in scalars.summary.value)
    expected = {"train/loss": 0.25, "train/zero": 0, "train/nan": math.nan, "train/overflow": math.inf}
    assert {value.tag: value.simple_value for value in scalars.summary.value} == pytest.approx(expected, nan_ok=True)
    oracle = record_writer.RecordWriter(str(tmp_path / "expected"))
    for content in records:
        oracle.write(content)
    oracle.close()
    assert path.read_bytes() == (tmp_path / "expected").read_bytes()
