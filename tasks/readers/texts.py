"""Documents to link, from plain text, Markdown, HTML, PDF, or JSON or Parquet records."""

import re
from collections.abc import Iterator

from tome.corpus.sources.layouts import parse_document_records
from tome.errors import TomeError
from tome.io.formats import PRELINKED_FORMATS, RECORD_FORMATS, infer_format
from tome.io.path_options import strip_options
from tome.io.records import Record
from tome.io.streams import open_binary_file, open_decompressed
from tome.io.text import decode_text, read_bytes
from tome.tasks.readers.html_pages import convert_html
from tome.tasks.readers.markdown import convert_markdown
from tome.tasks.readers.prose import SOFT_LINE_BREAK, Prose

MAX_PROSE_BYTES = 32_000_000  # of a text or Markdown file; ten times a very long novel


def read_texts(location: str, document_id: str) -> Iterator[tuple[str, Record, bool]]:
    """Yields each record's location, its fields, and whether its first line is a level-1 heading.

    A file that is not JSON or Parquet is one record with `document_id`. `location` may have options.
    """
    if (file_format := infer_format(path := strip_options(location))) in PRELINKED_FORMATS:
        raise TomeError(f"{path} is already linked ({file_format}); pass it to `tome prepare`.")
    if file_format not in RECORD_FORMATS:
        prose = read_prose(path)
        title = {"title": prose.title} if prose.has_declared_title else {}
        yield path, {"id": document_id} | title | convert_prose(prose), prose.has_heading and not title
        return
    with open_binary_file(path) as file:
        for record_location, record in parse_document_records(open_decompressed(file, path), location):
            yield record_location, record, False


def convert_prose(prose: Prose) -> Record:
    """Returns the fields `text` and, if `prose` has links, `mentions`."""
    mentions = [mention._asdict() for mention in prose.mentions]
    return {"text": prose.text} | ({"mentions": mentions} if mentions else {})


def remove_first_line(record: Record) -> Record:
    """Returns `record` without the first line of its text and the mentions in that line."""
    first_line, _, body = record["text"].partition("\n")
    shift = len(first_line) + 1
    mentions = [
        mention | {"start": mention["start"] - shift, "end": mention["end"] - shift}
        for mention in record.get("mentions", ())
        if mention["start"] >= shift
    ]
    return record | {"text": body, "mentions": mentions}


def read_prose(path: str, keeps_verbatim: bool = False) -> Prose:
    """Converts the file `path` by its format; an unknown format is plain text. See `convert_markdown`."""
    file_format = infer_format(path)
    with open_binary_file(path) as file:
        stream = open_decompressed(file, path)
        if file_format in ("html", "pdf"):
            from tome.tasks.readers.pdf_files import convert_pdf  # loads PDFium

            data = bytes(read_bytes(stream, path))
            return _convert_html_file(data, path) if file_format == "html" else convert_pdf(data, path)
        content = re.sub(r"\r\n?", "\n", decode_text(stream, path, MAX_PROSE_BYTES))
    if "\0" in content:
        raise TomeError(f"{path} is not UTF-8 text; save it as plain text in UTF-8.")
    if file_format == "markdown":
        return convert_markdown(content, keeps_verbatim)
    return Prose(SOFT_LINE_BREAK.sub(" ", content))


def _convert_html_file(data: bytes, path: str) -> Prose:
    prose = convert_html(data)
    if "\ufffd" in prose.text and "\ufffd".encode() not in data:  # the parser replaces invalid bytes
        raise TomeError(f"{path} is not valid in its declared encoding (default: UTF-8); save it as UTF-8.")
    return prose
