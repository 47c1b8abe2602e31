"""Sentinel characters, HTML entities and whitespace normalization."""

import functools
import html
import re

# These control characters are illegal in XML and `html.unescape` never returns them, so they are safe sentinels.
ANCHOR_START = "\x01"
ANCHOR_END = "\x02"
PLACEHOLDER = "\x03"  # replaces removed markup; separates adjacent markup and marks punctuation to fix
GAP = "\x04"  # replaces markup that displays unknown text; followed by its index in `GAP_DIGITS`
GAP_DIGITS = "\x0e\x0f\x10\x11\x12\x13\x14\x15"
PIPE = "\x05"  # a "|" that does not separate template arguments
SENTINELS = ANCHOR_START + ANCHOR_END + PLACEHOLDER + GAP + GAP_DIGITS + PIPE

_SPACES = (*"\t\v\f\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000", *map(chr, range(0x2000, 0x200B)))
_INVISIBLE = "\r\xad\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff" + SENTINELS
_REPLACEMENTS = dict.fromkeys(_SPACES, " ") | dict.fromkeys(_INVISIBLE, "")
_ESCAPES = {ord(character): f"&#{ord(character)};" for character in "[]{}<>|'=*#:;!_"} | {ord("\n"): " "}
_SUPERSCRIPTS = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_ENTITY = re.compile(r"&#?[0-9A-Za-z]{1,32};")


def normalize_whitespace(text: str) -> str:
    """Replaces Unicode spaces in `text` with ASCII spaces, and removes carriage returns and invisible characters."""
    for character, replacement in _REPLACEMENTS.items():  # each search is a memchr: faster than `str.translate`
        if character in text:
            text = text.replace(character, replacement)
    return text


def escape_markup(text: str) -> str:
    """Encodes markup characters in `text` as HTML entities, so later passes ignore them until `decode_entities`."""
    return text.translate(_ESCAPES)


def decode_entities(text: str) -> str:
    return _ENTITY.sub(lambda match: _decode_entity(match[0]), text) if "&" in text else text


@functools.lru_cache(maxsize=4096)
def _decode_entity(entity: str) -> str:
    decoded = html.unescape(entity)
    if len(decoded) > 2:  # an unknown entity whose prefix was decoded: "&notes;" is not "¬es;"
        return entity
    return normalize_whitespace(decoded).replace("\n", " ")


def to_superscript(number: str) -> str:
    return number.translate(_SUPERSCRIPTS)
