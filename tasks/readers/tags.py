"""Entity-tag judgments: MovieLens's `tags.csv`, the tag genome's survey, or a user's table."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import BinaryIO, NamedTuple

from tome.errors import TomeError
from tome.io.delimited import ColumnSpec, parse_table_or_json
from tome.io.file_sets import FileSet, require_nonempty
from tome.io.formats import detect_format
from tome.io.paths import Location
from tome.io.records import to_optional_string
from tome.io.text import decode_text, iterate_lines
from tome.text.phrases import normalize_name

_SURVEY_LINE = re.compile(r"\d+\t\d+\t(\d+)\t([^\t]+)\t(-1|[1-5])")
_SURVEY_COLUMNS = "user ID, index, movie ID, tag and answer (1 to 5, or -1), separated by tabs"
_UNSURE_ANSWER, _NEUTRAL_ANSWER = "-1", 3
_WEIGHTS_BY_LABEL = dict.fromkeys(("1", "true", "yes"), 1) | dict.fromkeys(("0", "false", "no"), -1)


class TagJudgment(NamedTuple):
    entity: str
    tag: str  # lowercase
    applies: bool


class _Vote(NamedTuple):
    entity: str | None
    movie: str | None
    tag: str
    weight: int  # negative if the tag does not apply


def read_tags(path: Location) -> list[TagJudgment]:
    """Averages the votes on each (entity, tag) pair, and omits ties. Movie IDs are resolved through `movies.csv`."""
    files = FileSet.from_path(path).select_split()
    votes, weights = require_nonempty(files.parse_files(_parse_votes), path, "tags"), defaultdict(list)
    titles = _read_movie_titles(files) if any(vote.movie for vote in votes) else {}
    for vote in votes:
        if entity := vote.entity or titles.get(vote.movie):  # the survey has movies that a small `movies.csv` lacks
            weights[normalize_name(entity), normalize_name(vote.tag).lower()].append(vote.weight)
    judgments = (TagJudgment(*pair, mean > 0) for pair, values in weights.items() if (mean := fmean(values)))
    return require_nonempty(judgments, path, "tags of movies listed in movies.csv")


def _parse_votes(stream: BinaryIO, name: str) -> Iterator[_Vote]:
    if detect_format(name) == "text":
        for line_number, line in iterate_lines(decode_text(stream, name)):
            if not (match := _SURVEY_LINE.fullmatch(line.strip())) and line.strip():
                raise TomeError(f"{name}, line {line_number}: expected the columns {_SURVEY_COLUMNS}.")
            if match and match[3] != _UNSURE_ANSWER:
                yield _Vote(None, match[1], match[2], int(match[3]) - _NEUTRAL_ANSWER)
        return
    records = list(parse_table_or_json(stream, name, ColumnSpec("tag", ("entity", "title", "movieid"))))
    column = next((key for key in ("applies", "label") if any(key in record for _, record in records)), None)
    for location, record in records:
        entity, movie, tag = (to_optional_string(record.get(key)) for key in ("entity", "movieid", "tag"))
        label = to_optional_string(record.get(column)) if column else "yes"
        entity, label = entity or to_optional_string(record.get("title")), label and label.lower()
        if not tag or not (entity or movie) or label not in _WEIGHTS_BY_LABEL:
            raise TomeError(f'{location}: expected "tag", "entity" or "movieId", and optionally "applies" (yes or no).')
        yield _Vote(entity, None if entity else movie, tag, _WEIGHTS_BY_LABEL[label or ""])


def _read_movie_titles(files: FileSet) -> dict[str | None, str | None]:
    if not (movies := files.find_metadata_file("movies.csv")):
        raise TomeError(f"{files.root} has movie IDs, but MovieLens's movies.csv was not found in its directory.")
    records = movies.parse_files(partial(parse_table_or_json, columns=ColumnSpec("title", ("movieid",))))
    return {to_optional_string(record.get("movieid")): to_optional_string(record.get("title")) for _, record in records}
