import contextlib
import os
from pathlib import Path

# Before JAX, TensorFlow or TFDS is imported: eight simulated devices, and no contact with a cloud.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
if os.environ["JAX_PLATFORMS"] == "cpu":  # tiny models spend their time in the compiler
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "true")
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=10000")  # for the workers and their children
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each child would compile tome again
os.environ |= {"NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1", "UV_PYTHON_DOWNLOADS": "never"}

import pytest
from hypothesis import settings

from tests.commands import SMOKE, read_jsonl, run_tome, write_jsonl
from tests.shape_checks import install_shape_checks

install_shape_checks()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

_SLOWEST_MODULES = {"test_distributed", "test_commands", "test_interruptions", "test_step", "test_seqio", "test_resume"}


@pytest.fixture(scope="session")
def real_data():
    if "TOME_TEST_DATA" not in os.environ:
        pytest.skip("TOME_TEST_DATA does not name a directory of real data")
    return Path(os.environ["TOME_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Gives all tests one compilation cache, separate from the user's.

    A test that compiles a step with microbatches twice must disable the cache, as tome does on several CPU devices.
    """
    import jax

    cache_directory = tmp_path_factory.mktemp("cache")
    os.environ["TOME_CACHE"] = str(cache_directory)
    settings = {
        "jax_compilation_cache_dir": str(cache_directory.parents["PYTEST_XDIST_WORKER" in os.environ] / "compiled"),
        "jax_compilation_cache_max_size": 2**32,  # with a limit, JAX locks the directory, which the workers share
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    for name, value in settings.items():
        jax.config.update(name, type(value)(os.environ.setdefault(name.upper(), str(value))))


@contextlib.contextmanager
def limit_job_devices(device_count):
    from tome.training.mesh import create_mesh

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(create_mesh, "__defaults__", (device_count,))
        for module in ("inference.runner", "jobs.memory.build", "training.mesh"):
            patch.setattr(f"tome.{module}.create_local_mesh", create_mesh)
        yield


@pytest.fixture(scope="module", autouse=True)
def job_devices(request):
    """Runs jobs on one device unless the module is marked `devices(N)`, since sharding adds a third to their time."""
    mark = request.node.get_closest_marker("devices")
    with limit_job_devices(mark.args[0] if mark else 1):
        yield


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in _SLOWEST_MODULES)  # so that the workers end together


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A directory with articles and questions of the synthetic corpus, and a second batch with the prefix `new_`."""
    from tome.jobs.synthetic_corpus import SyntheticCorpus

    directory, generator = tmp_path_factory.mktemp("synthetic_data"), SyntheticCorpus(seed=1)
    for prefix, batch in {"": generator.generate_batch(6), "new_": generator.generate_batch(1)}.items():
        write_jsonl(directory / f"{prefix}articles.jsonl", batch.articles)
        write_jsonl(directory / f"{prefix}questions.jsonl", batch.questions)
    return directory


@pytest.fixture(scope="session")
def small_corpus(world):
    """A corpus whose passages have a title and several sentences, so that entities repeat within a passage."""
    from tome.corpus import Preparation, prepare

    return prepare([world / "articles.jsonl"], world / "corpus", Preparation(passage_length=32, cluster_size=8))


@pytest.fixture(scope="session")
def smoke_run(world, small_corpus, tmp_path_factory):
    """A run directory after a few steps of each stage. Tests that modify it must copy it first."""
    run_directory = tmp_path_factory.mktemp("runs") / "smoke"
    with limit_job_devices(1):
        run_tome(
            "run",
            *SMOKE,
            "--corpus",
            small_corpus.directory,
            "--questions",
            world / "questions.jsonl",
            "--out",
            run_directory,
        )
    return run_directory


@pytest.fixture(scope="session")
def random_model(small_corpus, tmp_path_factory):
    from tests.open_qa_models import write_random_model

    return write_random_model(tmp_path_factory.mktemp("models") / "bert", small_corpus.tokenizer)


@pytest.fixture(scope="session")
def reader_run(world, random_model, tmp_path_factory):
    """A run of `tome index` on 12 articles, with random weights: load it with `min_probability=0` to get answers."""
    directory = tmp_path_factory.mktemp("reader")
    articles = [{"title": record["title"], "text": record["text"]} for record in read_jsonl(world / "articles.jsonl")]
    models = [f"--{role}={random_model}" for role in ("encoder", "reader", "reranker")]
    with limit_job_devices(1):
        run_tome(
            "index", write_jsonl(directory / "documents.jsonl", articles[:12]), "--out", directory / "run", *models
        )
    return directory / "run"
