"""Running the `tome` command inside the test process."""

import contextlib
import io
import json
import logging
from unittest import mock

SMOKE = (
    "--gin_file=recipes/smoke.gin",
    "--gin.Backbone.layers=2",
    "--gin.Budget.mentions=4",
    "--gin.Budget.targets=4",
    "--gin.Budget.blanks=8",
)
FROZEN = "--gin.Optimizer.factors={'backbone': 0}"  # also avoids compiling most of the gradient


def run_command(*arguments):
    """Runs `tome` with `arguments` and returns the exit code, stdout and stderr."""
    from tome.cli.main import main

    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            exit_code = main([str(argument) for argument in arguments])
        except SystemExit as exit_error:
            exit_code = exit_error.code
    return exit_code, stdout.getvalue(), stderr.getvalue()


def run_tome(*arguments):
    """Runs a command that must succeed and returns its parsed `--json` output."""
    exit_code, stdout, stderr = run_command(*arguments, "--json")
    assert exit_code == 0, stderr
    return json.loads(stdout)


def get_error_message(*arguments):
    """Runs a command that must exit with code 2 and returns its error message."""
    exit_code, stdout, stderr = run_command(*arguments)
    assert (exit_code, stdout) == (2, ""), stderr
    return stderr.splitlines()[-1]


@contextlib.contextmanager
def capture_logs():
    """Yields the list of messages that tome logs, even after a command has replaced the logger's handlers."""
    lines, log, handler = [], logging.getLogger("tome"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    with mock.patch.object(log, "handlers", [handler]):
        log.setLevel(logging.INFO)
        yield lines


def get_finetuning_arguments(task, initial_checkpoint, data, output_directory):
    """Returns the arguments that briefly fine-tune `initial_checkpoint` on `task` from gin/tasks."""
    paths = {"INITIAL_CHECKPOINT_PATH": initial_checkpoint, "QUESTIONS": data, "MODEL_DIR": output_directory}
    return (
        "train",
        f"--gin_file=tasks/{task}.gin",
        *SMOKE,
        *(f"--gin.{name}='{path}'" for name, path in paths.items()),
    )


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
