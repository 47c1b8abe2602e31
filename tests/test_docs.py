"""Checks that the manual's Python examples run, its links resolve, and its generated pages are current."""

import bz2
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import FROZEN, SMOKE, read_jsonl, run_tome
from tests.corpus.helpers import write_dump

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE_PAGES = [page for page in PAGES if "```python" in page.read_text()]
EXAMPLE_PAGES.remove(ROOT / "docs/guides/python.md")  # it trains, so tests/api/test_examples.py runs it


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem == "seqio")) for page in EXAMPLE_PAGES],
)
def test_python_examples_run_without_errors(page, smoke_run, small_corpus, world, tmp_path, monkeypatch):
    code = "\n".join(read_code_blocks(page, "python"))
    for library in {"seqio", "faiss"}.intersection(re.findall(r"^import (\w+)", code, re.MULTILINE)):
        pytest.importorskip(library)
    if "import seqio" in code:  # its registry is global, and other tests register the same names
        monkeypatch.setattr("seqio.TaskRegistry._REGISTRY", {})
        monkeypatch.setattr("seqio.MixtureRegistry._REGISTRY", {})
    monkeypatch.chdir(tmp_path)
    shutil.copytree(smoke_run, "runs/demo")
    shutil.copy(world / "articles.jsonl", "documents.jsonl")
    shutil.copy(world / "questions.jsonl", "questions.jsonl")
    Path("claims.csv").write_text("claim\nRome is in Italy.\n")
    Path("dump.xml.bz2").write_bytes(bz2.compress(write_dump(Path("dump.xml"), {"Rome": "In [[Italy]]."}).read_bytes()))
    for name in ("train.tsv", "dev.tsv"):
        questions = read_jsonl(world / "questions.jsonl")[:20]
        Path(name).write_text("".join(f"{record['question']}\t{record['answers'][0]}\n" for record in questions))
    if "prepare(" not in code:
        shutil.copytree(small_corpus.directory.path, "corpus")
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
    if page.stem == "seqio":
        train_documented_mixture(page, monkeypatch)


def train_documented_mixture(page, monkeypatch):
    for registry in ("TaskRegistry", "MixtureRegistry"):
        monkeypatch.setattr(f"seqio.{registry}._REGISTRY", {})
    Path("my_tasks.py").write_text(read_code_blocks(page, "python")[1])
    Path("mine.gin").write_text(read_code_blocks(page, "gin")[0])
    monkeypatch.syspath_prepend(Path.cwd())
    paths = ("--gin.MEMORY=runs/demo/memory", "--gin.INITIAL_CHECKPOINT_PATH=runs/demo/phase2", "--gin.MODEL_DIR=mine")
    run_tome("train", "--gin_file=mine.gin", *SMOKE, FROZEN, *paths, "--gin.Loop.eval_batches=0")
    assert all(line["mlm_loss"] > 0 < line["entity_prediction_loss"] for line in read_jsonl(Path("mine/metrics.jsonl")))
    assert "import my_tasks" in Path("mine/config.gin").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_generated_reference_matches_code(tmp_path):
    """Uses a new process, because other tests register custom models."""
    subprocess.run([sys.executable, ROOT / "docs/generate_reference.py", tmp_path], check=True)
    for name in ("commands.md", "gin_settings.md"):
        is_current = (ROOT / "docs/reference" / name).read_text() == (tmp_path / name).read_text()
        assert is_current, f"{name} is outdated; run `python docs/generate_reference.py`."
