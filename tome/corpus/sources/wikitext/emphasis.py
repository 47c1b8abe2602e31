"""Removal of bold and italic markup, preserving literal apostrophes."""

import re

from tome.corpus.sources.wikitext.characters import PLACEHOLDER

_INTERRUPTED_LINK_TRAIL = re.compile(r"\]\](?=''++\w)")
_APOSTROPHE_RUN = re.compile(r"(''+)")
_ITALIC, _BOLD, _BOLD_ITALIC = 2, 3, 5


def strip_emphasis(line: str) -> str:
    if "''" not in line:
        return line
    line = _INTERRUPTED_LINK_TRAIL.sub("]]" + PLACEHOLDER, line)  # the "s" of ''[[Tiger]]''s is outside the anchor
    if "'''" not in line:
        return line.replace("''", "")
    pieces = _APOSTROPHE_RUN.split(line)
    words, run_lengths = pieces[::2], [len(run) for run in pieces[1::2]]
    markers = [_BOLD if run == _BOLD + 1 else min(run, _BOLD_ITALIC) for run in run_lengths]
    both_count = markers.count(_BOLD_ITALIC)
    if (markers.count(_ITALIC) + both_count) % 2 and (markers.count(_BOLD) + both_count) % 2 and _BOLD in markers:
        # Both styles are unbalanced, so one bold marker is an apostrophe plus an italic marker, as in ''Titanic'''s.
        bold_indices = (index for index, marker in enumerate(markers) if marker == _BOLD)
        markers[min(bold_indices, key=lambda index: _rank_apostrophe_candidate(words[index]))] = _ITALIC
    pieces[1::2] = ["'" * (run - marker) for run, marker in zip(run_lengths, markers, strict=True)]
    return "".join(pieces)


def _rank_apostrophe_candidate(preceding_text: str) -> int:
    """Returns MediaWiki's preference rank: 0 after a one-letter word, 1 after a longer word, 2 after a space."""
    if not preceding_text or preceding_text.endswith(" "):
        return 2
    return 0 if preceding_text[-2:-1] == " " else 1
