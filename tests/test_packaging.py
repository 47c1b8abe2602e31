import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_wheel_contains_one_package_with_bundled_gin_files(small_corpus, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):  # the image's build context
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["tome"]
    gin_files = [{file.relative_to(top) for file in top.rglob("*.gin")} for top in (site / "tome/gin", ROOT / "gin")]
    assert gin_files[0] == gin_files[1]
    assert (site / "tome/launch/requirements.lock").read_text() == (ROOT / "requirements.lock").read_text()

    script = (
        "import sys; from tome.cli.main import main; assert main() == 0; "
        "print(*(module.__file__ for name, module in sys.modules.items() if name.split('.')[0] == 'tome'), sep='\\n')"
    )
    flags = ["--gin_file=runs/phase1.gin", "--gin_file=sizes/tiny.gin", "--gin.BATCH_SIZE=8", "--gin.MODEL_DIR=out"]
    command = [sys.executable, "-c", script, "train", *flags, f"--gin.CORPUS={small_corpus.directory}", "--dry_run"]
    process = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    files = [line for line in process.stdout.splitlines() if line.endswith(".py")]
    assert f"{site}/tome/tasks/registry.py" in files
    assert all(file.startswith(str(site)) for file in files)
