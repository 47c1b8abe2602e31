"""Extraction of the text layer of a PDF."""

import re

import pypdfium2

from tome.errors import TomeError
from tome.tasks.readers.prose import SOFT_LINE_BREAK, Prose, collapse_whitespace

_HYPHENATION = re.compile("[\x02\ufffe]\n?")  # PDFium's marker for a hyphen at the end of a line
_BREAK_BEFORE_LOWERCASE = re.compile(r"\n(?=[a-z])")  # word wrapping in a narrow column
_GENERATED_TITLE = re.compile(r"^(untitled|microsoft \w+ - |powerpoint presentation)|\.[a-z]{3,4}$", re.IGNORECASE)


def convert_pdf(content: bytes, path: str) -> Prose:
    """Returns the text and the metadata title of the PDF `content`. `path` identifies the file in errors."""
    try:
        with pypdfium2.PdfDocument(content) as document:
            pages = [page.get_textpage().get_text_range() for page in document]
            title = collapse_whitespace(document.get_metadata_value("Title"))
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise TomeError(f"{path} is an encrypted PDF; save a copy without the password.") from None
        raise TomeError(f"{path} is corrupt or not a PDF: {error}") from None
    lines = filter(None, map(collapse_whitespace, "\n".join(pages).replace("\0", "").splitlines()))
    if not (text := _HYPHENATION.sub("", "\n".join(lines))):
        raise TomeError(f"{path} has no text layer, as in a scan; run OCR on it first, for example with ocrmypdf.")
    text = _BREAK_BEFORE_LOWERCASE.sub(" ", SOFT_LINE_BREAK.sub(" ", text))
    return Prose(text, "" if _GENERATED_TITLE.search(title) else title)
