"""Recovery from SIGKILL, other signals and a full disk. `TOME_TEST_KILLS=9` kills every job type nine times."""

import os
import random
import signal

import pytest

from tests.reliability.fault_injection import InjectedFault, run_command

KILL_COUNTS = {"prepare": 3, "phase1": 1, "build": 1, "add": 1, "remove": 2, "compact": 2, "subset": 2}
if "TOME_TEST_KILLS" in os.environ:
    JOB_NAMES = (*KILL_COUNTS, "workers", "phase2", "qa", "compress", "run")
    KILL_COUNTS = dict.fromkeys(JOB_NAMES, int(os.environ["TOME_TEST_KILLS"]))


def assert_rerun_matches_baseline(jobs, name, arguments):
    outcome = run_command(arguments)
    assert outcome.exit_code == 0, outcome.stderr
    assert jobs.read_output() == jobs.run_baseline(name)[1]


def sample_fault(rng, baseline):
    """Samples a kill at a uniform time, just before a file system mutation, or shortly after one, during a write."""
    index = rng.randrange(baseline.mutation_count)
    timings = [(0, rng.uniform(0, baseline.duration_seconds)), (index, 0), (index, 10 ** rng.uniform(-4, -1.5))]
    return InjectedFault(*rng.choice(timings))


@pytest.mark.parametrize("name", KILL_COUNTS)
@pytest.mark.slow
def test_rerun_after_random_kills_writes_identical_output(jobs, name):
    (baseline, _), rng, remaining_kills = jobs.run_baseline(name), random.Random(name), KILL_COUNTS[name]
    while remaining_kills:
        arguments = jobs.reset_job(name)
        for _ in range(min(remaining_kills, 2)):  # the second kill interrupts the recovery
            outcome = run_command(arguments, sample_fault(rng, baseline))
            assert outcome.exit_code in (0, -signal.SIGKILL), outcome.stderr
            remaining_kills -= bool(outcome.exit_code)
        assert_rerun_matches_baseline(jobs, name, arguments)


@pytest.mark.parametrize("name", KILL_COUNTS)
@pytest.mark.slow
def test_rerun_succeeds_after_late_kill_and_after_completion(jobs, name):
    mutation_count, arguments = jobs.run_baseline(name)[0].mutation_count, jobs.reset_job(name)
    run_command(arguments, InjectedFault(mutation_count - 2, 0))
    assert_rerun_matches_baseline(jobs, name, arguments)
    assert_rerun_matches_baseline(jobs, name, arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "signal_number"), [("prepare", signal.SIGTERM), ("build", signal.SIGINT)])
def test_signal_stops_job_without_traceback_or_temporary_files(jobs, name, signal_number):
    middle_index, arguments = jobs.run_baseline(name)[0].mutation_count // 2, jobs.reset_job(name)
    outcome = run_command(arguments, InjectedFault(middle_index, 0.001, signal_number))
    assert outcome.exit_code == 128 + signal_number
    assert outcome.stderr.splitlines()[-1].startswith("tome: Stopped")
    assert "Traceback" not in outcome.stderr
    assert not list(jobs.output_directory.glob(".unfinished*"))
    assert_rerun_matches_baseline(jobs, name, arguments)


@pytest.mark.parametrize("name", ["prepare", pytest.param("build", marks=pytest.mark.slow), "add", "compact"])
def test_full_disk_is_reported_and_preserves_committed_state(jobs, name):
    jobs.run_baseline(name)
    arguments = jobs.reset_job(name)
    initial_output = jobs.output_directory.exists() and jobs.read_output()
    outcome = run_command(arguments, max_file_bytes=10_000)
    assert outcome.exit_code == 2, outcome.stderr
    assert f"tome: {jobs.output_directory}" in outcome.stderr
    assert "cannot be written: File too large" in outcome.stderr
    assert not initial_output or jobs.read_output() == initial_output
    assert_rerun_matches_baseline(jobs, name, arguments)


@pytest.mark.slow
def test_checkpoint_write_on_full_disk_stops_training_and_preserves_earlier_checkpoints(jobs):
    middle_index, arguments = jobs.run_baseline("phase1")[0].mutation_count // 2, jobs.reset_job("phase1")
    run_command(arguments, InjectedFault(middle_index, 0))
    directory = jobs.output_directory
    earlier_checkpoints = sorted(directory.glob("checkpoints/[0-9]"))
    outcome = run_command(arguments, max_file_bytes=60_000)
    assert outcome.exit_code == 2
    assert outcome.stderr.splitlines()[-1].startswith(f"tome: {directory} cannot be written: File too large.")
    assert "Traceback" not in outcome.stderr
    assert earlier_checkpoints
    assert sorted(directory.glob("checkpoints/*")) == earlier_checkpoints[-2:]  # the kill may precede a pruning
    assert_rerun_matches_baseline(jobs, "phase1", arguments)
