"""Splitting an English two-hop question at the phrase that describes an unnamed entity, the bridge.

In "Where was the director of Alien born?", the first hop is "Who is the director of Alien?", and the second is
"Where was {bridge} born?".
"""

import re
from typing import NamedTuple

_SIDE = r"(?:(?:pa|ma)ternal )?"
_OF_PHRASE = re.compile(
    r"(?:\bthe |(?<=\bof )(?!the ))(?P<relation>(?!of )(?:[\w-]+ )??(?!of )[\w-]+)"
    r" of (?P<modifier>(?:the )?(?:[a-z]+ )?)$",
    re.IGNORECASE,
)
_RELATIVE_CLAUSE = re.compile(
    r"\bthe (?P<noun>[\w-]+) (?P<pronoun>that|which|who) (?P<verb>[a-z]+(?: [a-z]+){0,2}) $", re.IGNORECASE
)
_POSSESSIVE = re.compile(rf"['’]s? (?P<relation>{_SIDE}[\w-]+)", re.IGNORECASE)
# Asks for the described entity itself, as in "Who was the president of Acme in 1990?".
_IDENTITY_QUESTION = re.compile(
    r"(?i)(?:who|what|which)(?:'s| is| was| are| were| .*\b(?:be|became|become))(?: the name of)? \{bridge\}"
    r"(?!['’]|.* (?:married to|known for))\W*(?P<rest>.*)"
)
# The relations whose value is a named entity. Others, as in "the first season of", rarely describe a bridge.
_PERSON_RELATION = re.compile(
    r"(?i)(?:.*\W)?(?:\w{2,}[eo]r|\w{3,}ist|president|parent|wife|husband|spouse|child|son|sibling|head|chair|ceo|lead|star)"
)
_ADJECTIVE = re.compile(r"(?i)(?:inn|out|upp|low|form|lat|earli|old|young|oth)er|(?:maj|min|seni|juni|interi)or")
_PLACE_RELATION = re.compile(r"(?i)(?:.*\W)?(?:capital|birthplace|headquarters?)")
_OTHER_RELATION = re.compile(r"(?i)(?:.*\W)?(?:company|subsidiary|label|studio)")
# With a place as its bridge, this also asks for the bridge itself.
_LOCATION_QUESTION = re.compile(r"(?i)where (?:is|was|are|were) \{bridge\}(?: located| based| situated)?\W*")
# The bridge is the last argument of the question, followed at most by a verb and its particle.
_TEMPLATE = re.compile(r"(?i).*\{bridge\}(?:['’]s(?: [\w-]+){1,3}|(?: [\w-]+){0,2})\W*")
# A kinship term that is the composition of two others.
_COMPOSITE_RELATIONS = {
    "paternal grandfather": ("father", "father"),
    "paternal grandmother": ("father", "mother"),
    "maternal grandfather": ("mother", "father"),
    "maternal grandmother": ("mother", "mother"),
    "grandfather": ("father", "father"),
    "grandmother": ("father", "mother"),
    "grandchild": ("child", "child"),
    "grandson": ("child", "son"),
    "granddaughter": ("child", "daughter"),
    "uncle": ("father", "brother"),
    "aunt": ("father", "sister"),
    "father-in-law": ("spouse", "father"),
    "mother-in-law": ("spouse", "mother"),
    "sibling-in-law": ("spouse", "sibling"),
    "brother-in-law": ("spouse", "brother"),
    "sister-in-law": ("spouse", "sister"),
    "child-in-law": ("child", "spouse"),
    "son-in-law": ("daughter", "husband"),
    "daughter-in-law": ("son", "wife"),
    "stepfather": ("mother", "husband"),
    "stepmother": ("father", "wife"),
    "stepchild": ("spouse", "child"),
}


class Decomposition(NamedTuple):
    first_question: str
    second_template: str  # contains `{bridge}`

    def format_second_question(self, bridge: str) -> str:
        return self.second_template.replace("{bridge}", bridge)


def decompose_question(question: str, start: int, end: int, name: str) -> Decomposition | None:
    """Splits `question` around its mention `question[start:end]` of the entity `name`; None if it has one hop."""
    if match := _RELATIVE_CLAUSE.search(question, 0, start):
        template = question[: match.start()] + "{bridge}" + question[end:]
        if _IDENTITY_QUESTION.match(template.strip()) or not _TEMPLATE.fullmatch(template):
            return None
        wh_phrase = "Who" if match["pronoun"].lower() == "who" else f"Which {match['noun']}"
        return Decomposition(f"{wh_phrase} {match['verb']} {name}?", template)
    if match := _POSSESSIVE.match(question, end):  # binds more tightly than "of"
        template = re.sub(r"(?i)\bthe $", "", question[:start]) + "{bridge}" + question[match.end() :]
    elif match := _OF_PHRASE.search(question, 0, start):
        template = question[: match.start()] + "{bridge}" + question[end:].removeprefix(".")
        name = match["modifier"] + name
    else:
        return None
    if _ADJECTIVE.fullmatch(relation := match["relation"]):
        return None
    if identity := _IDENTITY_QUESTION.match(template.strip()):
        if identity["rest"] or relation.lower() not in _COMPOSITE_RELATIONS:
            return None
        relation, second_relation = _COMPOSITE_RELATIONS[relation.lower()]
        template = f"Who is the {second_relation} of {{bridge}}?"
    is_place = _PLACE_RELATION.fullmatch(relation)
    is_person = not is_place and _PERSON_RELATION.fullmatch(relation)
    if not _TEMPLATE.fullmatch(template) or not (is_place or is_person or _OTHER_RELATION.fullmatch(relation)):
        return None
    if is_place and _LOCATION_QUESTION.fullmatch(template.strip()):
        return None
    return Decomposition(f"{'Who' if is_person else 'What'} is the {relation} of {name}?", template)
