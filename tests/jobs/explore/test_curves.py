from tests.commands import get_error_message, read_jsonl, write_jsonl
from tome.jobs.explore.curves import MAX_CURVE_POINTS, find_stages, list_recipe_stages, read_curves
from tome.storage import Directory


def write_losses(stage, losses):
    stage.mkdir(parents=True, exist_ok=True)
    lines = [{"step": step, "split": "train", "loss": loss} for step, loss in enumerate(losses, 1)]
    return write_jsonl(stage / "metrics.jsonl", lines)


def read_loss_curve(stage):
    (curves,) = read_curves([Directory(stage)])
    return curves.metrics["loss"]["train"]


def test_curves_include_every_recipe_stage(smoke_run):
    directories = list_recipe_stages(Directory(smoke_run / "phase2"))
    stages = {curves.stage: curves.metrics for curves in read_curves(directories)}
    assert list(stages) == ["phase1", "phase2", "qa"]
    lines = read_jsonl(smoke_run / "qa" / "metrics.jsonl")
    assert stages["qa"]["loss"] == {
        split: [(line["step"], line["loss"], line["step"], line["step"]) for line in lines if line["split"] == split]
        for split in ("train", "validation")
    }


def test_downsampling_preserves_spike_and_last_value(tmp_path):
    write_losses(tmp_path, [1.0] * 4321 + [1000.0] + [1.0] * 5677 + [0.25])
    curve = read_loss_curve(tmp_path)
    assert (len(curve), curve[-1]) == (MAX_CURVE_POINTS, (10_000, 0.25, 10_000, 10_000))
    assert [point.first_step <= 4322 <= point.last_step for point in curve if point.value > 1] == [True]
    assert [step for point in curve for step in range(point.first_step, point.last_step + 1)] == [*range(1, 10_001)]


def test_curve_maps_nan_to_none_and_skips_incomplete_line(tmp_path):
    with write_losses(tmp_path, [2.0, float("nan"), 1.0]).open("a") as file:
        file.write('{"step": 4, "spl')
    assert [point[:2] for point in read_loss_curve(tmp_path)] == [(1, 2.0), (2, None), (3, 1.0)]


def test_invalid_lines_are_skipped_and_reported(tmp_path):
    file = write_losses(tmp_path, [2.0, "low", 1.0])
    file.write_bytes(file.read_bytes() + b"\0\xff\n[]\n" * 6)
    (curves,) = read_curves([Directory(tmp_path)])
    assert [point[:2] for point in curves.metrics["loss"]["train"]] == [(1, 2.0), (3, 1.0)]
    assert (curves.invalid_line_count, curves.invalid_lines) == (13, [2, *range(4, 13)])


def test_runs_are_found_once_and_have_distinct_labels(tmp_path):
    for stage in ("old/lr=1/phase1", "old/lr=1/qa", "old/lr=2", "new/lr=1"):
        write_losses(tmp_path / stage, [1.0])
    (tmp_path / "old/notes.txt").touch()
    (tmp_path / "link").symlink_to("new/lr=1")
    stages = [
        stage
        for name in ("old", "new/lr=1", "link", "old/lr=1/qa")
        for stage in find_stages(Directory(tmp_path / name))
    ]
    assert [(curves.run, curves.stage, curves.standalone) for curves in read_curves(stages)] == [
        ("old/lr=1", "phase1", False),
        ("old/lr=1", "qa", False),
        ("lr=2", "lr=2", True),
        ("new/lr=1", "lr=1", True),
    ]


def test_explore_rejects_comparison_without_metrics(tmp_path):
    file = write_losses(tmp_path / "run", [1.0])
    for path in (tmp_path / "missing", file):
        for flags in ([], ["--curves-only"]):
            message = get_error_message("explore", tmp_path / "run", "--port=0", *flags, "--compare", path)
            assert f"Found no metrics.jsonl in {path}" in message
    assert "--step would have no effect" in get_error_message("explore", tmp_path, "--curves-only", "--step=2")
