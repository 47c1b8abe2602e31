"""Every bundled gin file passes a dry run, except those that other tests cover."""

import re

import jax
import pytest

from tests.commands import run_tome
from tests.search.helpers import H100
from tome.api.gin_config import BUNDLED_GIN_DIRECTORY, RUN_FILES
from tome.search import top_k
from tome.training.cost_model import Costs

# Explicit sizes replace the warm start, which would need the Hub.
NO_WARM_START = ["--gin.WARM_START=None", "--gin.Backbone.width=48"]
SEPARATELY_TESTED = ("tasks/", "t5x/", "linkers/", "memories/", "reasoning/", "recipes/index.gin", "runs/reader.gin")
CASES = {
    "smoke": (["models/tome2", "runs/short_tuning"], ["--gin.Budget.targets=4"]),
    "demo": ([], ["--gin.Backbone.positions=512"]),
    "wikipedia_cpu": ([], [*NO_WARM_START, "--gin.Backbone.layers=3"]),
    "wikipedia_cpu_no_memory": ([], [*NO_WARM_START, "--gin.Backbone.layers=3"]),
    "wikipedia_short": ([], [*NO_WARM_START, "--gin.Backbone.layers=3"]),
    "wikipedia_short_experts": ([], [*NO_WARM_START, "--gin.Backbone.layers=3"]),
    "wikipedia_gpu": (["sizes/small"], NO_WARM_START),
    "wikipedia_gpu_no_memory": (["sizes/small"], NO_WARM_START),
}


@pytest.fixture
def dry_run(small_corpus, world, tmp_path):
    def plan_stages(files, *flags):
        data = ("--corpus", small_corpus.directory, "--questions", world / "questions.jsonl", "--out", tmp_path / "run")
        planned = run_tome("run", *(f"--gin_file={name}.gin" for name in files), *data, *flags, "--dry_run")["stages"]
        assert not (tmp_path / "run").exists()
        return planned

    return plan_stages


@pytest.mark.slow
@pytest.mark.parametrize("recipe", CASES)
def test_recipe_passes_a_dry_run(dry_run, recipe):
    files, flags = CASES[recipe]
    stages = dry_run([f"recipes/{recipe}", *files], *flags, "--topology", "h100")
    assert len(stages) == (2 if re.search("no_memory|experts", recipe) else 3)
    assert all(stage["flops_per_step"] > stage["parameters"] for stage in stages)


@pytest.mark.slow
def test_gpu_recipe_lowers_every_search_to_the_hopper_kernels(dry_run, monkeypatch):
    kernel_counts = []

    def lower_step(device_count, step, *shapes):
        module = jax.jit(step).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
        kernel_counts.append(len(re.findall(r"@mosaic_gpu.*tensor<655360x384xi8>", module)))  # those that read the keys
        return Costs()

    monkeypatch.setattr("tome.jobs.training.dry_run.estimate_costs", lower_step)
    monkeypatch.setattr("tome.search.api.get_first_device", lambda mesh: H100)
    stages = dry_run(["recipes/wikipedia_gpu", "sizes/small"], *NO_WARM_START, "--topology", "h100", "--rows", 646_322)
    top_k.clear_cache()
    assert [stage["backends"]["search"] for stage in stages] == ["none", "hopper", "hopper"]
    # The train and the evaluation step of each stage; the later stages have two searches of two passes each.
    assert kernel_counts == [0, 0, 4, 4, 4, 4]


@pytest.mark.slow
def test_paper_recipe_fits_128_devices(dry_run, small_corpus):
    phase1, phase2, qa = dry_run(["recipes/paper"], "--topology", "v3:128", "--rows", 150_000_000)
    assert phase1["steps"] == 1_000_000
    assert phase1["parameters"] == 111_254_528 + 622_650 - 769 * (30_522 - small_corpus.tokenizer.vocab_size)
    for stage, rows in ((phase2, 38e6), (qa, 150e6)):
        assert stage["values_on"] == "device"
        assert stage["bytes_per_device"]["table"] == pytest.approx(rows * (2 * (128 + 512) + 8) / 128, rel=1 / 32)
        assert stage["bytes_per_device"]["total"] < stage["bytes_per_device"]["available"]
    # Nearly all of fine-tuning is its searches: eight mentions and the answer of each question, against every key.
    assert 1 < qa["flops_per_step"] / (2 * 128 * 9 * 150e6 * 128) < 1.25


def test_every_bundled_file_is_covered():
    covered = [f"recipes/{name}.gin" for name in (*CASES, "paper")] + [*RUN_FILES.values()]
    covered += [f"{name}.gin" for files, _ in CASES.values() for name in files]
    for name in covered:
        covered += re.findall(r"^include '(.*)'", (BUNDLED_GIN_DIRECTORY / name).read_text(), re.MULTILINE)
    bundled = {str(file.relative_to(BUNDLED_GIN_DIRECTORY)) for file in BUNDLED_GIN_DIRECTORY.glob("*/*.gin")}
    assert {name for name in bundled - set(covered) if not name.startswith(SEPARATELY_TESTED)} == set()
