"""ReadTwice: question answering over long documents, with a memory of each document's mentions."""

from tome.options import SPLIT, Option, parse_positive_int

OPTIONS = (
    Option("document", "ReadTwice: the text or Markdown file to answer from", ("ask",), metavar="FILE"),
    Option("segments", "ReadTwice: read only the N most relevant segments", metavar="N", parse=parse_positive_int),
    SPLIT,
)
