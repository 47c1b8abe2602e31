"""Korean particles and copula endings, which follow a noun without a space."""

import re
from collections.abc import Iterator

from tome.text.phrases import DICTIONARY_SCRIPTS, UNSPACED_SCRIPTS

_SYLLABLES = "\uac00-\ud7a3"
_FINAL_COUNT, _FINAL_RIEUL = 28, 8  # Unicode orders syllables by final consonant last; index 0 is none
_OPEN_SYLLABLES, _RIEUL_SYLLABLES = (
    "".join(map(chr, range(0xAC00 + final, 0xD7A4, _FINAL_COUNT))) for final in (0, _FINAL_RIEUL)
)

_AFTER_CONSONANT = "은|이|을|과|으로서?|으로써|이나|이랑|이란"
_AFTER_VOWEL = "는|가|를|와|나|랑|란|라는|라고|며|다|였다|였고|였으며|예요"
_AFTER_VOWEL_OR_RIEUL = "로서?|로써"
_AFTER_ANY = (
    "의|에|에서|에게|에게서|한테|께서?|도|만|만큼|부터|까지|보다|처럼|마다|조차|마저|밖에|뿐"
    "|인|이다|이고|이며|이자|이라는|이라고|이었다|이었고|이었으며|이에요|입니다"
)
# The form depends on the previous syllable. After Latin letters or digits, it depends on their pronunciation.
_PARTICLE = (
    f"(?:(?<![{_OPEN_SYLLABLES}])(?:{_AFTER_CONSONANT})"
    f"|(?:(?<![{_SYLLABLES}])|(?<=[{_OPEN_SYLLABLES}]))(?:{_AFTER_VOWEL}|{_AFTER_VOWEL_OR_RIEUL})"
    f"|(?<=[{_RIEUL_SYLLABLES}])(?:{_AFTER_VOWEL_OR_RIEUL})"
    f"|{_AFTER_ANY})"
)
_SUFFIX = re.compile(rf"(?<=[^\W_{UNSPACED_SCRIPTS}{DICTIONARY_SCRIPTS}]){_PARTICLE}{{1,3}}")
_HANGUL_RUN = re.compile(f"[{_SYLLABLES}]+")
_MAX_SUFFIX_SYLLABLES = 8


def find_particle_offsets(text: str) -> Iterator[int]:
    """Yields each offset inside a word at which only particles remain: 2 and 4 in `서울에서는`."""
    for run in _HANGUL_RUN.finditer(text):
        if text[run.end() : run.end() + 1].isalnum():
            continue
        for offset in range(max(run.start(), run.end() - _MAX_SUFFIX_SYLLABLES), run.end()):
            if _SUFFIX.fullmatch(text, offset, run.end()):
                yield offset
