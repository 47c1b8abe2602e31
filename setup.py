"""Maps the top-level `tasks/`, `launch/` and `gin/` into the `tome` package; the rest is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).parent
MAPPED = ("tasks", "launch", "gin")

# `gin/` has no `__init__.py`: as a regular package it would shadow gin-config inside the checkout.
packages = {"tome.gin", *(f"tome.gin.{file.parent.name}" for file in ROOT.glob("gin/*/*.gin"))}
for top in ("tome", "tasks", "launch"):
    for marker in (ROOT / top).rglob("__init__.py"):
        packages.add(".".join(("tome", *marker.parent.relative_to(ROOT).parts)).replace("tome.tome", "tome", 1))

setup(
    packages=sorted(packages),
    package_dir={"tome": "tome", **{f"tome.{name}": name for name in MAPPED}},
    package_data={"": ["*.gin", "*.html", "*.css", "*.js", "py.typed", "requirements.lock"]},
)
