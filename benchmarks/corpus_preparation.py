"""Benchmarks `tome prepare`: text extraction compared with WikiExtractor, and scaling with cores and input."""

import bz2
import importlib.util
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import ResourceUsage, run_tome_subprocess
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements, MissingDependencyError
from tome.corpus import Corpus
from tome.corpus.mediawiki import Page, read_pages

_NAME_PREFIX_PATTERN = re.compile(
    rb"(<title>|<id>|\[\[)(?![^<\]|]*:)"
)  # titles, page ids and links, outside the other namespaces
_SYLLABLES = [consonant + vowel for consonant in "bklm" for vowel in "aeiu"]
_WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]
_ENTITY_COUNT, _LINKS_PER_ARTICLE = 200_000, 40


class ExtractionCounts(NamedTuple):
    article_count: int
    link_count: int


def extract_with_tome(xml: bytes) -> ExtractionCounts:
    pages = read_pages(io.BytesIO(xml), "dump")
    links = [len(page.render().mentions) for page in pages if isinstance(page, Page)]
    return ExtractionCounts(len(links), sum(links))


def extract_with_wikiextractor(xml: bytes) -> ExtractionCounts:
    """Runs WikiExtractor in its fastest mode: in this process, without template expansion or output files."""
    from wikiextractor import WikiExtractor
    from wikiextractor.extract import Extractor

    WikiExtractor.templateNamespace = "Template"  # its command line sets this; unset, every page is skipped
    pages = WikiExtractor.collect_pages(io.TextIOWrapper(io.BytesIO(xml), encoding="utf-8"))
    links = []
    for page_id, revision_id, title, lines in pages:
        extractor = Extractor(page_id, revision_id, "", title, lines, keepLinks=True)
        paragraphs = extractor.clean_text("".join(lines), expand_templates=False, html_safe=False)
        links.append(sum(paragraph.count("<a href=") for paragraph in paragraphs))
    return ExtractionCounts(len(links), sum(links))


def _measure_throughput(
    extract: Callable[[bytes], ExtractionCounts], dumps: Sequence[bytes]
) -> tuple[float, ExtractionCounts]:
    """Returns megabytes per CPU second for the fastest of three runs, and the counts that `extract` found."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        results = [extract(xml) for xml in dumps]
        seconds.append(time.process_time() - start)
    return sum(map(len, dumps)) / 1e6 / min(seconds), ExtractionCounts(*map(sum, zip(*results, strict=True)))


def measure_extraction(inputs: BenchmarkInputs) -> Measurements:
    if not importlib.util.find_spec("wikiextractor"):
        raise MissingDependencyError("needs the `benchmarks` extra, for WikiExtractor")
    dumps = [bz2.decompress(file.read_bytes()) for file in inputs.dumps]
    (tome_rate, actual), (baseline_rate, expected) = (
        _measure_throughput(f, dumps) for f in (extract_with_tome, extract_with_wikiextractor)
    )
    return {
        "tome": Measurement(tome_rate, "MB/s"),
        "WikiExtractor": Measurement(baseline_rate, "MB/s"),
        "speed-up over WikiExtractor": Measurement(tome_rate / baseline_rate, "x", at_least=2),
        "difference in links found": Measurement(
            abs(actual.link_count / expected.link_count - 1), at_most=0.02, is_check=True
        ),
    }


def measure_core_scaling(inputs: BenchmarkInputs) -> Measurements:
    max_worker_count = min(os.cpu_count() or 1, len(inputs.dumps))  # one thread decompresses each file
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as temporary_directory:
        directories = {workers: Path(temporary_directory, str(workers)) for workers in (1, max_worker_count)}
        seconds = {
            n: run_tome_subprocess("prepare", *inputs.dumps, "--workers", n, "--out", f).seconds
            for n, f in directories.items()
        }
        corpora = {Corpus.open(directory).fingerprint for directory in directories.values()}
    return {f"--workers {workers}": Measurement(time, "s") for workers, time in seconds.items()} | {
        "speed-up for each core": Measurement(
            seconds[1] / seconds[max_worker_count] / max_worker_count, "x", at_least=0.75
        ),
        "different corpora": Measurement(len(corpora), at_most=1, is_check=True),
    }


def measure_peak_memory(inputs: BenchmarkInputs) -> Measurements:
    """Prepares 1 and 10 copies of a dump. Each copy renames its pages and links, so the entity count scales too."""
    xml = bz2.decompress(inputs.dumps[0].read_bytes())
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as temporary_directory:
        files = [Path(temporary_directory, f"{copy}.xml") for copy in range(10)]
        for copy, file in enumerate(files):
            file.write_bytes(_NAME_PREFIX_PATTERN.sub(rb"\g<1>%d" % (copy + 10), xml))
        small, large = (
            run_tome_subprocess("prepare", *files[:n], "--out", Path(temporary_directory, f"corpus{n}"))
            for n in (1, 10)
        )
    return {
        "XML": Measurement(len(xml) / 1e6, "MB"),
        "peak memory": Measurement(small.peak_bytes / 1e6, "MB"),
        "at 10x": Measurement(large.peak_bytes / 1e6, "MB"),
        "growth of memory": Measurement(large.peak_bytes / small.peak_bytes, "x", at_most=1.5),
        "growth of time": Measurement(large.seconds / small.seconds, "x", at_most=12),
    }


def _format_name(index: int) -> str:
    """Returns a distinct three-word name for each `index` below 16 million. The names are not in sorted order."""
    digits = (index * 2_654_435_761 % 2**24).to_bytes(3)
    return " ".join(_WORDS[digit].title() for digit in digits)


def _write_dump(path: Path, pages: Iterable[tuple[str, str]]) -> Path:
    with path.open("w") as file:
        file.write("<mediawiki>")
        for title, text in pages:
            file.write(f"<page><title>{title}</title><ns>0</ns><revision><text>{text}</text></revision></page>")
        file.write("</mediawiki>")
    return path


def generate_entity_pages(entity_count: int) -> Iterator[tuple[str, str]]:
    """Yields articles that link each entity once, with its own anchor text. Every fourth entity has a redirect."""
    for start in range(0, entity_count, _LINKS_PER_ARTICLE):
        names = list(map(_format_name, range(start, start + _LINKS_PER_ARTICLE)))
        yield names[0], " ".join(f"See [[{name}|{name} Hall]]." for name in names)
        yield from ((f"{name} (place)", f"#REDIRECT [[{name}]]") for name in names[::4])


def generate_mention_pages(mention_count: int, mentions_per_article: int) -> Iterator[tuple[str, str]]:
    """Yields articles that mention only one entity. Half the mentions are links, and the others are inferred."""
    for start in range(0, mention_count, mentions_per_article):
        names = (_format_name(index).lower() for index in range(start, start + mentions_per_article, 2))
        # At 15 characters per mention, a million fit within `MAX_PAGE_CHARACTERS`.
        yield _format_name(start), " ".join(f"[[Rome]] {name} Rome." for name in names)


def _prepare_pages(inputs: BenchmarkInputs, pages: Iterable[tuple[str, str]]) -> ResourceUsage:
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as directory:
        dump = _write_dump(Path(directory, "dump.xml"), pages)
        return run_tome_subprocess("prepare", dump, "--workers", 1, "--out", Path(directory, "corpus"))


def measure_entity_scaling(inputs: BenchmarkInputs) -> Measurements:
    small, large = (_prepare_pages(inputs, generate_entity_pages(n * _ENTITY_COUNT)) for n in (1, 10))
    return {
        f"time for {_ENTITY_COUNT:,} entities": Measurement(small.seconds, "s"),
        "time at 10x": Measurement(large.seconds, "s"),
        "growth of time": Measurement(large.seconds / small.seconds, "x", at_most=12),
        "peak memory": Measurement(small.peak_bytes / 1e6, "MB"),
        # The sort buffers and the shard have a maximum size, which only the larger input reaches.
        "peak memory at 10x": Measurement(large.peak_bytes / 1e6, "MB", at_most=500),
    }


def measure_mention_scaling(inputs: BenchmarkInputs) -> Measurements:
    """Prepares 100,000 and 1,000,000 mentions of one entity, spread over short articles and in a single article."""
    measurements: Measurements = {}
    for layout, article_size in ("many articles", 20), ("one article", None):
        small, large = (_prepare_pages(inputs, generate_mention_pages(n, article_size or n)) for n in (10**5, 10**6))
        measurements |= {
            f"{layout}: time for 100k mentions": Measurement(small.seconds, "s"),
            f"{layout}: time for 1M mentions": Measurement(large.seconds, "s"),
            f"{layout}: growth of time": Measurement(large.seconds / small.seconds, "x", at_most=12),
            f"{layout}: peak memory for 1M mentions": Measurement(large.peak_bytes / 1e6, "MB"),
        }
    return measurements


def list_cases() -> dict[str, BenchmarkCase]:
    return {
        "extraction": measure_extraction,
        "cores": measure_core_scaling,
        "memory": measure_peak_memory,
        "entities": measure_entity_scaling,
        "mentions": measure_mention_scaling,
    }
