import functools
import json
import shutil
from pathlib import Path

import pytest
import tensorstore

from tests.commands import SMOKE, read_jsonl
from tests.directories import read_directory
from tests.reliability.fault_injection import run_command

_TIMING_METRICS = ("steps_per_second", "tokens_per_second", "input_wait")
_SETTINGS = (
    *SMOKE,
    *("--gin.TRAIN_STEPS=8", "--gin.BATCH_SIZE=8", "--gin.Numerics.dropout=0.1"),
    *("--gin.Loop.checkpoint_every=2", "--gin.Loop.eval_every=2", "--gin.Loop.keep_checkpoints=2"),
)


class JobRunner:
    """The commands that write files, and their fault-free outputs. All write to `output_directory`."""

    def __init__(self, world, directory):
        self.output_directory, self._directory = directory / "out", directory
        articles, questions = world / "articles.jsonl", world / "questions.jsonl"
        title = read_jsonl(articles)[0]["title"]
        corpus, phase1, memory, phase2 = (directory / name for name in ("prepare", "phase1", "build", "phase2"))
        output_flag = f"--out={self.output_directory}"
        prepare = ("prepare", articles, "--passage-length", 32, "--cluster-size", 8, "--vocab-size", 400, output_flag)
        build = ("memory", "build", phase1, "--corpus", corpus, "--gin.Generation.shard_size=40", output_flag)

        def get_training_arguments(stage, **paths):
            macros = (f"--gin.{name}={path}" for name, path in {"MODEL_DIR": self.output_directory, **paths}.items())
            return "train", f"--gin_file=runs/{stage}.gin", *_SETTINGS, *macros

        train_phase2 = get_training_arguments("phase2", CORPUS=corpus, MEMORY=memory, INITIAL_CHECKPOINT_PATH=phase1)
        train_qa = get_training_arguments("qa", QUESTIONS=questions, MEMORY=memory, INITIAL_CHECKPOINT_PATH=phase2)
        # Each job's arguments, the job whose output it requires, and whether it edits a copy of that output in place.
        self._jobs = {
            "prepare": ((*prepare, "--workers", 1), None, False),
            "workers": ((*prepare, "--workers", 2), None, False),
            "phase1": (get_training_arguments("phase1", CORPUS=corpus), "prepare", False),
            "build": (build, "phase1", False),
            "phase2": (train_phase2, "build", False),
            "qa": (train_qa, "phase2", False),
            "add": (("memory", "add", self.output_directory, world / "new_articles.jsonl"), "build", True),
            "remove": (("memory", "remove", self.output_directory, "--document", title), "add", True),
            "compact": (("memory", "compact", self.output_directory), "remove", True),
            "subset": (("memory", "subset", memory, "--rows", 100, output_flag), "build", False),
            "compress": (("memory", "compress", memory, output_flag), "build", False),
            "run": (("run", *_SETTINGS, "--corpus", articles, "--questions", questions, output_flag), None, False),
        }

    def reset_job(self, name):
        """Resets `output_directory` to the initial state of the job `name`, and returns the job's arguments."""
        arguments, dependency, is_in_place = self._jobs[name]
        if dependency:
            self.run_baseline(dependency)
        shutil.rmtree(self.output_directory, ignore_errors=True)
        if is_in_place:
            shutil.copytree(self._directory / dependency, self.output_directory)
        return arguments

    @functools.cache  # noqa: B019
    def run_baseline(self, name):
        outcome = run_command(self.reset_job(name))
        assert outcome.exit_code == 0, outcome.stderr
        output = self.read_output()
        self.output_directory.rename(self._directory / name)
        return outcome, output

    def read_output(self):
        """Returns the content of each output file, except timings and the random names of Orbax's array files."""
        output = {}
        for name, content in read_directory(self.output_directory).items():
            path = Path(name)
            if path.name == "metrics.jsonl":
                output[name] = [json.loads(line) | dict.fromkeys(_TIMING_METRICS) for line in content.splitlines()]
            elif path.name in ("weights", "optimizer"):
                store = tensorstore.KvStore.open(
                    {"driver": "ocdbt", "base": f"file://{self.output_directory / name}"}
                ).result()
                output[name] = {key: store[key] for key in store.list().result()}
            elif "checkpoints" in path.parts[:-2] and path.parent.name != "description":
                output[str(Path(*path.parts[: path.parts.index("checkpoints") + 2]))] = False
            elif not path.name.startswith(("events.out", ".lock")):
                output[name] = content
        return output


@pytest.fixture(scope="session")
def jobs(world, tmp_path_factory):
    return JobRunner(world, tmp_path_factory.mktemp("jobs"))
