"""Functions that convert template arguments to wikitext."""

import re
from collections.abc import Callable, Collection, Mapping

from tome.corpus.sources.wikitext.characters import PLACEHOLDER

Arguments = Mapping[str, str]  # keyed by name or 1-based position; empty values are omitted
# Returns wikitext, which may contain links; `PLACEHOLDER` to omit the template; or "" if it cannot be rendered.
Renderer = Callable[[Arguments], str]

ISO_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)")
LANGUAGE_CODE = re.compile(r"[a-z]{2,3}")

_FIELD = re.compile(r"\$(\w+)")


class RuleSet:
    """Renderers by lowercase template name.

    The keys of `renderers` are names separated by "|". The keys of `patterns` and `factories` are regular expressions,
    and a factory creates a renderer from the groups of its match.
    """

    def __init__(
        self,
        renderers: Mapping[str, Renderer],
        patterns: Mapping[str, Renderer] | None = None,
        factories: Mapping[str, Callable[..., Renderer]] | None = None,
    ) -> None:
        self._renderers = {name: renderer for names, renderer in renderers.items() for name in names.split("|")}
        self._patterns, self._factories = patterns or {}, factories or {}

    def find_renderer(self, name: str) -> Renderer | None:
        if name in self._renderers:
            return self._renderers[name]
        for pattern, create_renderer in self._factories.items():
            if match := re.fullmatch(pattern, name):
                return create_renderer(*match.groups())
        return next((renderer for pattern, renderer in self._patterns.items() if re.fullmatch(pattern, name)), None)


def omit_template(_: Arguments) -> str:
    """Renders a template that is not part of its sentence, such as a footnote."""
    return PLACEHOLDER


def index_month_names(names: str) -> dict[str, str]:
    """Maps each of the space-separated `names`, and its month number, to that name."""
    return {key: name for number, name in enumerate(names.split(), start=1) for key in (str(number), name)}


_MONTH_NAMES = index_month_names(
    "January February March April May June July August September October November December"
)


def list_positional(arguments: Arguments) -> list[str]:
    return [value for name, value in arguments.items() if name.isdigit()]


def compile_patterns(*alternatives: str) -> Renderer:
    """Returns a renderer that fills in the first of `alternatives` whose `$name` fields all have arguments."""
    patterns = [(alternative, set(_FIELD.findall(alternative))) for alternative in alternatives]

    def render_pattern(arguments: Arguments) -> str:
        for alternative, names in patterns:
            if names <= arguments.keys():
                return _FIELD.sub(lambda field: arguments[field[1]], alternative)
        return ""

    return render_pattern


def compile_exact_patterns(*alternatives: str, ignored: Collection[str] = ()) -> Renderer:
    """Like `compile_patterns`, but rejects unused arguments other than `ignored`, which could change the value."""
    renderers = {frozenset(_FIELD.findall(alternative)): compile_patterns(alternative) for alternative in alternatives}

    def render_exact_pattern(arguments: Arguments) -> str:
        renderer = renderers.get(frozenset(arguments).difference(ignored))
        return renderer(arguments) if renderer else ""

    return render_exact_pattern


def create_gloss_renderer(*names: str) -> Renderer:
    """Returns a renderer for the arguments `names` that parenthesizes all but the first: "Tokyo (東京, Tōkyō)"."""

    def render_gloss(arguments: Arguments) -> str:
        first, *others = [arguments[name] for name in names if name in arguments] or [""]
        return f"{first} ({', '.join(others)})" if others else first

    return render_gloss


def create_list_renderer(*names: str) -> Renderer:
    return lambda arguments: ", ".join(arguments[name] for name in names if name in arguments)


def render_phonetic_transcription(arguments: Arguments) -> str:
    """Renders `{{IPA}}`, whose first argument is either the transcription or a language code."""
    first = arguments.get("1", "")
    return arguments.get("2", first) if LANGUAGE_CODE.fullmatch(first) else first


def render_date(arguments: Arguments) -> str:
    year, month, day = (arguments.get(name, "") for name in "123")
    if iso := ISO_DATE.fullmatch(year):
        year, month, day = iso.groups()
    month, day = _MONTH_NAMES.get(month.lstrip("0"), month), day.lstrip("0")
    if month not in _MONTH_NAMES.values():
        return year
    if not day:
        return f"{month} {year}"
    is_day_first = arguments.get("df", "no").lower() not in ("no", "n", "us")
    return f"{day} {month} {year}" if is_day_first else f"{month} {day}, {year}"


def render_as_of(arguments: Arguments) -> str:
    prefix = "since" if "since" in arguments else "as of"
    date = render_date({"df": "yes", **arguments})
    return arguments.get("alt") or f"{prefix if 'lc' in arguments else prefix.capitalize()} {date}"


def render_interlanguage_link(arguments: Arguments) -> str:
    """Renders `{{ill}}` as a link to the local title. The legacy syntax has the language code first."""
    title = arguments.get("1", "")
    if LANGUAGE_CODE.fullmatch(title):
        title = arguments.get("2", "")
    return f"[[{title}|{arguments.get('lt', title)}]]"


def render_ship(arguments: Arguments) -> str:
    return _format_ship_link(*(arguments.get(name, "") for name in "1234"))


def create_ship_renderer(prefix: str) -> Renderer:
    return lambda arguments: _format_ship_link(prefix, *(arguments.get(name, "") for name in "123"))


def _format_ship_link(prefix: str, name: str, number: str, style: str) -> str:
    title = f"{prefix} {name} ({number})" if number else f"{prefix} {name}"
    labels = {"1": number, "2": name, "3": f"{name} ({number})" if number else name, "6": f"{prefix} {name}"}
    return f"[[{title}|{labels.get(style) or title}]]"


def render_ship_class(arguments: Arguments) -> str:
    name, ship_type, style = (arguments.get(name, "") for name in "123")
    labels = {"0": f"{name}-class", "4": f"{name} class", "5": name}
    return f"[[{name}-class {ship_type}|{labels.get(style, f'{name}-class {ship_type}')}]]"
