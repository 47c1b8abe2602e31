"""The inputs and results of a benchmark case."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


class MissingDependencyError(Exception):
    """Raised to skip a case that lacks its data or baseline library. The message says how to provide it."""


@dataclass(frozen=True)
class BenchmarkInputs:
    output_directory: Path  # caches expensive inputs, such as the demo's run
    data_directory: Path | None = None
    run_directory: Path | None = None
    baseline_checkout: Path | None = None  # of an earlier version, whose recipe is timed too
    gin_flags: tuple[str, ...] = ()  # for the cases that run a recipe

    @property
    def dumps(self) -> list[Path]:
        if not (
            files := sorted((self.data_directory / "enwiki_articles").glob("*.xml.bz2")) if self.data_directory else []
        ):
            raise MissingDependencyError("needs --data, a directory with enwiki_articles/*.xml.bz2")
        return files

    def find_file(self, name: str) -> Path:
        if not (paths := sorted(self.data_directory.rglob(name)) if self.data_directory else []):
            raise MissingDependencyError(f"needs --data, a directory that contains {name}")
        return paths[0]

    @property
    def wikipedia_run(self) -> Path:
        if self.run_directory is None:
            raise MissingDependencyError("needs --run, the run directory of a Wikipedia recipe")
        return self.run_directory


@dataclass(frozen=True)
class Measurement:
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    is_check: bool = False  # a correctness check: violating its bound fails the suite

    @property
    def meets_target(self) -> bool | None:
        if self.at_least is not None:
            return bool(self.value >= self.at_least)
        return None if self.at_most is None else bool(self.value <= self.at_most)

    def __str__(self) -> str:
        text = f"{self.value:,.{0 if abs(self.value) >= 100 else 2 if abs(self.value) >= 1 else 4}f} {self.unit}"
        if self.meets_target is None:
            return text
        bound = f"at most {self.at_most:g}" if self.at_least is None else f"at least {self.at_least:g}"
        return f"{text:18}{'meets' if self.meets_target else 'WRONG:' if self.is_check else 'MISSES'} {bound}"


Measurements = dict[str, Measurement]
BenchmarkCase = Callable[[BenchmarkInputs], Measurements]


def compare_with_baseline(
    baseline_name: str, baseline_time: float, tome_time: float, at_least: float | None = None, unit: str = "ms"
) -> Measurements:
    """Returns `baseline_time` and tome's speedup over it, which is expected to be `at_least`."""
    return {
        baseline_name: Measurement(baseline_time, unit),
        f"speed-up over {baseline_name}": Measurement(baseline_time / tome_time, "x", at_least),
    }
