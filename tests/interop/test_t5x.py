"""The real `python -m t5x.train` on our gin files, against `tome train` on the same settings."""

import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

pytest.importorskip("t5x", reason="t5x is not installed, and is on no package index; see docs/guides/t5x.md")

import jax
import numpy as np
import seqio
import tensorflow as tf
from t5x import utils
from t5x.partitioning import PjitPartitioner

from tests.commands import get_error_message, read_jsonl, run_tome, write_jsonl
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.api.gin_config import BUNDLED_GIN_DIRECTORY
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import Checkpoint
from tome.cli.command import create_gin_parser, split_gin_flags
from tome.cli.main import create_parser
from tome.corpus import Preparation, prepare
from tome.errors import TomeError
from tome.interop.t5x import Initializer, Trainer
from tome.interop.t5x_state import to_nested_dict
from tome.jobs.t5x_inference import T5xInferenceConfig, create_inference_job
from tome.jobs.training.stage import Stage
from tome.jobs.training.t5x import T5xTrainingJob
from tome.tasks.markers import Budget
from tome.tasks.seqio_features import to_features
from tome.tasks.seqio_tasks import register
from tome.training.mesh import create_mesh

ROOT = Path(__file__).parents[2]

# Dropout stays on and each batch has two microbatches, so the order of the passages shows in the loss.
SETTINGS = {
    "TRAIN_STEPS": 4,
    "BATCH_SIZE": 16,
    "RANDOM_SEED": 3,
    "Loop.microbatches": 2,
    "Loop.log_every": 1,
    "Loop.checkpoint_every": 2,
    "Loop.eval_every": 4,
    "Loop.eval_batches": 1,
    "Optimizer.learning_rate": 3e-3,
    "Optimizer.warmup_steps": 2,
    "Backbone.layers": 2,
    "Budget.mentions": 4,
    "Budget.targets": 4,
    "Budget.blanks": 8,
}


def format_gin_flags(settings):
    values = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    return ["--gin_file=sizes/tiny.gin", *(f"--gin.{name}={value!r}" for name, value in values.items())]


def train_with_t5x(file, settings, *extra_flags, processes=1):
    flags = [f"--gin_file={file}", *format_gin_flags(settings), *extra_flags]
    run_t5x("train", flags, settings["MODEL_DIR"].parent, processes)
    return settings


def infer_with_t5x(program, run, settings, *extra_flags):
    flags = [f"--gin_file={BUNDLED_GIN_DIRECTORY}/t5x/{program}.gin", *format_gin_flags(settings)[1:], *extra_flags]
    run_t5x(program, flags, run)


def run_t5x(program, flags, run, processes=1):
    """Runs `python -m t5x.PROGRAM` in the directory `run`, in `processes` processes with two devices each."""
    command = [sys.executable, "-m", f"t5x.{program}", *flags]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment, ranks = (
        os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONPATH": path},
        [[]],
    )
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            address = f"127.0.0.1:{unused.getsockname()[1]}"
        # t5x has no flag that turns JAX's cluster detection off, but with the devices named JAX skips it.
        environment |= {"JAX_LOCAL_DEVICE_IDS": "0,1", "JAX_COORDINATOR_BIND_ADDRESS": address}
        command += ["--multiprocess_gpu", f"--coordinator_address={address}", f"--process_count={processes}"]
        ranks = [[f"--process_index={index}"] for index in range(processes)]
    logs, running = [run / f"process{index}.log" for index in range(processes)], []
    try:
        for rank, log in zip(ranks, logs, strict=True):
            with log.open("w") as file:
                running.append(subprocess.Popen(command + rank, cwd=run, env=environment, stdout=file, stderr=file))
        for process, log in zip(running, logs, strict=True):
            assert process.wait(900) == 0, log.read_text().partition("Traceback")[2][:12_000]
    finally:
        for process in running:
            process.kill()


def train_with_tome(phase, settings, name):
    """Runs `tome train` on one device and returns its output directory."""
    output_directory = settings["MODEL_DIR"].with_name(name)
    arguments = [
        "-m",
        "tome",
        "train",
        f"--gin_file=runs/{phase}.gin",
        *format_gin_flags(settings | {"MODEL_DIR": output_directory}),
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return output_directory


def read_t5x_metric(directory, tag):
    """Returns the values of `tag` by step, from t5x's TensorBoard events."""
    events = (e for file in directory.glob("events.out.*") for e in tf.compat.v1.train.summary_iterator(str(file)))
    return {e.step: float(tf.make_ndarray(v.tensor)) for e in events for v in e.summary.value if v.tag == tag}


def read_weights(directory):
    checkpoint = Checkpoint.open(directory)
    return jax.device_get(checkpoint.read_weights(parse_model_config(checkpoint), create_mesh()))


def assert_same_training(t5x_directory, native, loss_name="mlm_loss"):
    lines = [line for line in read_jsonl(native / "metrics.jsonl") if line["split"] == "train"]
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    for name in ("loss", loss_name, "gradient_norm", "learning_rate"):
        assert read_t5x_metric(t5x_directory / "train", name) == pytest.approx(
            {line["step"]: line[name] for line in lines}, rel=1e-4
        )
    # Adam turns rounding in a gradient that is nearly 0 into a small fraction of one update, which is 3e-3.
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, atol=2e-4), read_weights(t5x_directory), read_weights(native)
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("t5x")
    (directory / "sizes").mkdir()  # a working directory's subdirectories must not shadow the bundled files
    return directory


@pytest.fixture(scope="module")
def phase1(run, world):
    # Clusters this small are many enough for one to be held out.
    corpus = prepare([world / "articles.jsonl"], run / "corpus", Preparation(passage_length=24, cluster_size=2))
    overrides = {"BatchTome.pool_size": 8, "CORPUS": corpus.directory.path, "MODEL_DIR": run / "phase1"}
    return train_with_t5x(BUNDLED_GIN_DIRECTORY / "t5x/phase1.gin", SETTINGS | overrides)


@pytest.fixture(scope="module")
def phase2(run, phase1):
    run_tome("memory", "build", run / "phase1", "--corpus", phase1["CORPUS"], "--out", run / "memory")
    paths = {"MEMORY": run / "memory", "INITIAL_CHECKPOINT_PATH": run / "phase1", "MODEL_DIR": run / "phase2"}
    overrides = {
        "Tome.k": 16,
        "Tome.final_k": 64,
        "Optimizer.factors": {"backbone/layers": 0},
        "CORPUS": phase1["CORPUS"],
    }
    return train_with_t5x(BUNDLED_GIN_DIRECTORY / "t5x/phase2.gin", SETTINGS | overrides | paths)


@pytest.fixture(scope="module")
def native_phase2(phase2):
    return train_with_tome("phase2", phase2, "native_phase2")


def test_phase1_matches_the_native_trainer(phase1):
    assert_same_training(phase1["MODEL_DIR"], train_with_tome("phase1", phase1, "native_phase1"))


def test_phase2_matches_the_native_trainer(phase2, native_phase2):
    assert_same_training(phase2["MODEL_DIR"], native_phase2)


def test_two_processes_with_sharded_weights_match_the_native_trainer(run, phase2, native_phase2):
    train_with_t5x(
        BUNDLED_GIN_DIRECTORY / "t5x/phase2.gin",
        phase2 | {"MODEL_DIR": run / "spread", "Loop.shard_weights": True},
        processes=2,
    )
    assert_same_training(run / "spread", native_phase2)
    assert "('data', 'model')" in (run / "spread/model-info.txt").read_text()


def test_resuming_is_exact_even_if_the_job_died_between_the_two_checkpoints(run, phase2):
    resumed = shutil.copytree(run / "phase2", run / "resumed")
    for lost in ("checkpoint_4", "checkpoints/4/weights", "train"):
        shutil.rmtree(resumed / lost)
    (run / "mine.gin").write_text(  # in the style of t5x's own files
        "from __gin__ import dynamic_registration\nfrom t5x import utils\nutils.SaveCheckpointConfig.keep = 1\n"
    )
    train_with_t5x(run / "phase2/config.gin", {"MODEL_DIR": resumed}, "--gin_file=mine.gin")
    assert [directory.name for directory in resumed.glob("checkpoint_*")] == ["checkpoint_4"]
    assert list(read_t5x_metric(resumed / "train", "loss")) == [3, 4]
    jax.tree.map(np.testing.assert_array_equal, read_weights(resumed), read_weights(run / "phase2"))


def test_t5x_checkpoint_has_weights_and_optimizer_state_but_no_table(run, phase2):
    tree = json.loads((run / "phase2/checkpoint_4/state/_METADATA").read_text())["tree_metadata"]
    saved = ["/".join(part["key"] for part in leaf["key_metadata"]) for leaf in tree.values()]
    names = tuple(read_weights(run / "phase2"))
    assert {f"target/{name}" for name in names} <= set(saved)
    others = sorted(name.rpartition("/")[2] for name in saved if not name.endswith(names))
    assert others == ["count", "skipped_in_a_row", "step"]


def test_eval_and_ask_read_the_stage_without_t5x(run, phase2, world):
    questions = world / "new_questions.jsonl"
    commands = [
        ["eval", f"{run}/phase2", "--task", "entity_qa", "--data", str(questions), "--json"],
        ["ask", f"{run}/phase2", read_jsonl(questions)[0]["question"], "--json"],
    ]
    script = (
        "import sys; sys.modules['t5x'] = sys.modules['tensorflow'] = None; from tome.cli.main import main\n"
        f"for words in {commands}: assert main(words) == 0"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    scores, end = json.JSONDecoder().raw_decode(result.stdout)
    assert scores["examples"] == len(read_jsonl(questions))
    assert json.loads(result.stdout[end:])["answers"][0]["evidence"]


def get_finetuning_settings(run, world):
    paths = {"QUESTIONS": world / "questions.jsonl", "MEMORY": run / "memory", "MODEL_DIR": run / "qa"}
    small = {"TRAIN_STEPS": 1, "BATCH_SIZE": 8, "Loop.eval_batches": 0, "Optimizer.factors": {"backbone": 0}}
    return paths | small | {"INITIAL_CHECKPOINT_PATH": run / "phase2", "Tome.k": 16, "Tome.final_k": 64}


def test_native_trainer_can_finetune_but_not_resume_a_t5x_stage(run, phase2, world):
    tuned, name = (
        read_weights(train_with_tome("qa", get_finetuning_settings(run, world), "qa")),
        "reader/backbone/tokens",
    )
    np.testing.assert_array_equal(tuned[name], read_weights(run / "phase2")[name])
    longer = format_gin_flags(phase2 | {"TRAIN_STEPS": 6})
    assert "something other than a training stage" in get_error_message("train", "--gin_file=runs/phase2.gin", *longer)


def create_t5x_job(phase, settings):
    args = create_parser().parse_args(
        split_gin_flags(["train", f"--gin_file=runs/{phase}.gin", *format_gin_flags(settings)])
    )
    return T5xTrainingJob(create_gin_parser(args).build_config(Stage), PjitPartitioner(num_partitions=1))


def test_t5x_loss_matches_the_native_objective(run, phase2):
    stage = create_t5x_job("phase2", phase2)
    stage.close()
    native, trained = stage.job.trainer, read_weights(run / "phase2")
    batch, table = native.validation_dataset.get_batch(np.arange(16), 0), stage.model.table
    metrics = jax.jit(lambda *inputs: native.objective.compute_metrics(*inputs, None))(trained, batch, table)
    expected = pytest.approx(float(native.objective.compute_total_loss(metrics, metrics)), rel=1e-5)
    assert float(jax.jit(stage.model.loss_fn)(to_nested_dict(trained), to_features(batch), None, table)[0]) == expected
    assert read_t5x_metric(run / "phase2/training_eval/mlm", "loss") == {4: expected}


def test_training_survives_a_timer_thread_that_starts_after_the_first_step(run, phase2):
    stage = create_t5x_job("phase2", phase2)
    stage.close()
    model, partitioner = stage.model, stage.partitioner
    batch = to_features(stage.job.trainer.validation_dataset.get_batch(np.arange(16), 0))
    initializer = Initializer(
        optimizer_def=model.optimizer_def, init_fn=model.get_initial_variables, input_shapes={}, partitioner=partitioner
    )
    state, first_step_done = initializer.from_scratch(jax.random.key(0)), threading.Event()
    with Trainer(model, state, partitioner, [], None, initializer.train_state_axes, None) as trainer:
        trainer.train_metrics_manager._duration_timer._pool(first_step_done.wait)(300)  # occupies its only thread
        summary = trainer.train(iter([batch]), num_steps=1, start_step=0)
        first_step_done.set()
        assert state.step.is_deleted()
        assert float(summary.result()["loss"].value) > 0


def test_directory_of_another_run_or_job_is_rejected(phase2, native_phase2):
    with pytest.raises(TomeError, match="seed was 3 and is now 4"):
        create_t5x_job("phase2", phase2 | {"RANDOM_SEED": 4})
    with pytest.raises(TomeError, match="something other than a t5x stage"):
        create_t5x_job("phase2", phase2 | {"MODEL_DIR": native_phase2})
    first = create_t5x_job("phase2", phase2)
    with pytest.raises(TomeError, match="being written by another job"):
        create_t5x_job("phase2", phase2)
    first.close()


def test_restart_before_the_first_checkpoint_never_deletes_a_model(run, phase2):
    early = shutil.copytree(run / "phase2", run / "early", ignore=shutil.ignore_patterns("checkpoint_*"))
    with pytest.raises(TomeError, match="no t5x checkpoint"):
        create_t5x_job("phase2", phase2 | {"MODEL_DIR": early})
    assert Checkpoint.open(early).step == 4
    shutil.copytree(run / "phase2/checkpoint_0", early / "checkpoint_0")
    create_t5x_job("phase2", phase2 | {"MODEL_DIR": early}).close()
    assert [*early.glob("checkpoint_*"), *early.glob("checkpoints/*/")] == []


def test_t5x_reads_a_custom_mixture(run, phase2, monkeypatch):
    monkeypatch.setattr("seqio.TaskRegistry._REGISTRY", {})
    monkeypatch.setattr("seqio.MixtureRegistry._REGISTRY", {})
    stage = create_t5x_job("phase2", phase2)
    stage.close()
    fewer = dataclasses.replace(stage.job.inputs, budget=Budget(2, 2, 3))
    seqio.MixtureRegistry.add("mine", [register(stage.job.inputs, "a_")[0], register(fewer, "b_")[0]], default_rate=1)
    stage = create_t5x_job("phase2", phase2 | {"MODEL_DIR": run / "mixed", "MIXTURE_OR_TASK_NAME": "mine"})
    stage.close()
    config = stage.resolve_dataset_config(
        utils.DatasetConfig(stage.task, None, "train", 16, True, 0, trim_output_features=False)
    )
    batch = next(utils.get_dataset(config, 0, 1, stage.model.FEATURE_CONVERTER_CLS).as_numpy_iterator())
    assert batch["blanks_token"].shape == (16, 8)
    assert set(batch["mentions_is_real"][:, 2]) == {True, False}


def test_training_beyond_the_schedule_is_rejected(phase2):
    stage = create_t5x_job("phase2", phase2)
    stage.close()
    with (
        Trainer(stage.model, None, stage.partitioner, [], None, None, None) as trainer,
        pytest.raises(TomeError, match="raise TRAIN_STEPS"),
    ):
        trainer.train(iter(()), num_steps=1, start_step=4)


@pytest.fixture(scope="module")
def finetuned(run, phase2, world):
    paths = {"QUESTIONS": world / "questions.jsonl", "MEMORY": run / "memory", "MODEL_DIR": run / "anchored"}
    overrides = {"INITIAL_CHECKPOINT_PATH": run / "phase2", "Tome.k": 16, "Tome.final_k": 64, "Tome.anchors": 32}
    flag = "--gin.train.infer_eval_dataset_cfg=@train_eval/stage.dataset()"
    return train_with_t5x(BUNDLED_GIN_DIRECTORY / "t5x/qa.gin", SETTINGS | overrides | paths, flag)


def test_finetuning_with_anchors_matches_the_native_trainer(run, finetuned):
    native = train_with_tome("qa", finetuned, "native_anchored")
    assert_same_training(run / "anchored", native, "entity_prediction_loss")
    assert read_t5x_metric(run / "anchored/train", "unanchored_entity_recall")  # reported only with neighbor rows
    expected = run_tome("eval", native, "--task=entity_qa", "--data", finetuned["QUESTIONS"], "--split=validation")
    metrics = read_jsonl(run / "anchored/inference_eval/entity_qa-metrics.jsonl")
    assert metrics == [{"step": 4, "accuracy": pytest.approx(expected["accuracy"])}]


def test_finetuning_with_anchors_resumes_exactly(run, finetuned):
    resumed = shutil.copytree(run / "anchored", run / "anchored_resumed")
    shutil.rmtree(resumed / "checkpoint_4")
    train_with_t5x(BUNDLED_GIN_DIRECTORY / "t5x/qa.gin", finetuned | {"MODEL_DIR": resumed})
    jax.tree.map(np.testing.assert_array_equal, read_weights(resumed), read_weights(run / "anchored"))


def test_t5x_eval_matches_tome_eval_at_each_checkpoint(run, finetuned):
    settings = {"CHECKPOINT_PATH": run / "anchored", "QUESTIONS": finetuned["QUESTIONS"], "SPLIT": "train"}
    flags = ("--gin.RestoreCheckpointConfig.mode='all'", "--gin.RestoreCheckpointConfig.path=%CHECKPOINT_PATH")
    infer_with_t5x("eval", run, settings | {"EVAL_OUTPUT_DIR": run / "eval"}, *flags)
    actual = {line["step"]: line for line in read_jsonl(run / "eval/inference_eval/entity_qa-metrics.jsonl")}
    arguments = ("--task=entity_qa", "--data", finetuned["QUESTIONS"], "--split=train", "--all-steps")
    steps = run_tome("eval", run / "anchored", *arguments)["steps"]
    assert [scores["step"] for scores in steps] == [2, 4]
    assert steps[0]["accuracy"] != steps[1]["accuracy"]
    assert steps[0]["examples"] > 256  # more than one chunk
    for scores in steps:
        del scores["intervals"], scores["relations"]
        assert actual[scores["step"]] == pytest.approx(scores)


def test_t5x_infer_shard_matches_tome_predict(run, finetuned):
    questions = [{"question": line["question"]} for line in read_jsonl(finetuned["QUESTIONS"])[:45]]
    path = write_jsonl(run / "unlabeled.jsonl", questions)
    settings = {"CHECKPOINT_PATH": run / "anchored/checkpoint_2", "QUESTIONS": path, "BATCH_SIZE": 2}
    infer_with_t5x("infer", run, settings | {"INFER_OUTPUT_DIR": run / "infer", "infer.num_shards": 2}, "--shard_id=1")
    actual = read_jsonl(run / "infer/entity_qa-predict_with_aux.jsonl-00001-of-00002")
    expected = run_tome("predict", run / "anchored", "--step=2", "--data", path)["predictions"][1::2]
    assert actual == jax.tree.map(lambda x: pytest.approx(x, rel=1e-3) if isinstance(x, float) else x, expected)


CUSTOM_TASK_MODULE = """
import seqio, tome
from tome.tasks import seqio_tasks
from tome.tasks.markers import Budget
from tome.tasks.pipeline import TaskInputs

@seqio.map_over_dataset
def parse_line(line):
    cells = seqio_tasks.tf.strings.split(line, "\\t")
    return {"text": cells[0], "answers": cells[1]}

memory = tome.Memory.open("memory")
encoder = seqio_tasks.Encoder(TaskInputs(memory.tokenizer, memory.catalogue, budget=Budget(4, 4, tokens=32)))
source = seqio.TextLineDataSource({"validation": "custom.tsv"})
seqio.TaskRegistry.add("custom", source, encoder.features, [parse_line, encoder], metric_objs=[seqio_tasks.Accuracy()])
"""


def test_t5x_eval_and_infer_run_a_custom_task(run, finetuned):
    path = write_jsonl(run / "custom.jsonl", read_jsonl(finetuned["QUESTIONS"])[:10])
    expected = run_tome("predict", run / "anchored", "--data", path)["predictions"]
    # The labels are seven of the model's own predictions and three unknown names.
    answers = [record["predicted"][0] for record in expected[:7]] + ["unknown"] * 3
    lines = [f"{record['text']}\t{answer}\n" for record, answer in zip(expected, answers, strict=True)]
    (run / "custom.tsv").write_text("".join(lines))
    (run / "custom_tasks.py").write_text(CUSTOM_TASK_MODULE)
    (run / "custom.gin").write_text("import custom_tasks\nMIXTURE_OR_TASK_NAME = 'custom'\n")
    for program in ("eval", "infer"):
        settings = {"CHECKPOINT_PATH": run / "anchored", f"{program.upper()}_OUTPUT_DIR": run / "custom"}
        infer_with_t5x(program, run, settings, "--gin_file=custom.gin")
    assert read_jsonl(run / "custom/inference_eval/custom-metrics.jsonl") == [{"step": 4, "accuracy": 0.7}]
    records = read_jsonl(run / "custom/custom-predict_with_aux.jsonl-00000-of-00001")
    assert [record["predicted"] for record in records] == [record["predicted"] for record in expected]


def test_invalid_inference_settings_are_rejected(run, finetuned):
    config = T5xInferenceConfig(f"{run}/anchored", f"{run}/unused", questions=str(finetuned["QUESTIONS"]))
    for changes, message in [
        ({"output_directory": None}, "Set EVAL_OUTPUT_DIR"),
        ({"output_directory": f"{run}/anchored"}, "output directory is the stage"),
        ({"checkpoint": str(SAMPLE_RUN_DIRECTORY)}, "has no t5x checkpoint"),
        ({"checkpoint": f"{run}/anchored/checkpoint_3"}, "has no checkpoint_3"),
        ({"checkpoint": f"{run}/phase1"}, "phase-1 model"),
        ({"questions": None}, "Set QUESTIONS"),
        ({"task": "trivia"}, "Did you mean 'triviaqa'"),
        ({"split": "dev"}, "SPLIT must be"),
    ]:
        with pytest.raises(TomeError, match=message):
            create_inference_job(dataclasses.replace(config, **changes), PjitPartitioner(num_partitions=1))
