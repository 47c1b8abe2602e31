"""A synthetic encyclopedia with questions for each of its facts.

Entities are generated in regions of 8 people, 4 towns and 4 guilds. A name is two words from small pools, and most
names share a word with another in their region, so a model must encode both words to identify an entity.
"""

import itertools
import random
import re
from collections import defaultdict
from typing import Any, NamedTuple

Record = dict[str, Any]


def _combine_affixes(prefixes: str, suffixes: str) -> list[str]:
    return ["".join(parts) for parts in itertools.product(prefixes.split(), suffixes.split())]


NAME_POOLS = {
    "person": (
        _combine_affixes("Al Bren Cor Dar El Fen Hal Is", "a en ia o ric win"),
        _combine_affixes("Ash Black Crom Dun Fair Hol Mar Wend", "by ley man more son well"),
    ),
    "town": (
        _combine_affixes("Kel Lor Mir Nor Os Pel Ros Tar", "an eth im ol und yr"),
        _combine_affixes("East High Low New Old South Stone West", "bridge field ford gate haven port"),
    ),
    "guild": (
        _combine_affixes("Amber Crimson Golden Grey Iron Ivory Silver Umber", "bell crest hand leaf moon star"),
        _combine_affixes("Boat Book Clock Glass Lamp Rope Salt Wool", "dealers keepers makers menders smiths wrights"),
    ),
}
ENTITIES_PER_REGION = {"person": 8, "town": 4, "guild": 4}


class Relation(NamedTuple):
    subject: str
    object: str
    sentences: str  # six templates separated by "|"; S and O are placeholders for the subject and the object
    questions: str


RELATIONS = (
    Relation(
        "person",
        "town",
        "S was born in O.|S is a native of O.|S comes from O.|"
        "O is the birthplace of S.|O is the hometown of S.|O saw the birth of S.",
        "Where was S born?|What is the birthplace of S?",
    ),
    Relation(
        "person",
        "guild",
        "S works for O.|S is employed by O.|S earns a wage at O.|O employs S.|O hired S.|O is the employer of S.",
        "Who employs S?|Which guild does S work for?",
    ),
    Relation(
        "person",
        "person",
        "S studied under O.|S was taught by O.|S was a pupil of O.|O taught S.|O was the teacher of S.|O tutored S.",
        "Who taught S?|Who was the teacher of S?",
    ),
    Relation(
        "guild",
        "town",
        "S is based in O.|S has its seat in O.|S meets in O.|O is the seat of S.|O hosts S.|O houses S.",
        "Where is S based?|What is the seat of S?",
    ),
    Relation(
        "guild",
        "person",
        "S was founded by O.|S was started by O.|S owes its charter to O.|"
        "O founded S.|O is the founder of S.|O established S.",
        "Who founded S?|Who is the founder of S?",
    ),
)


class SyntheticBatch(NamedTuple):
    articles: list[Record]  # in the JSONL form that `tome prepare` reads
    questions: list[Record]


class SyntheticCorpus:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._names: dict[str, list[str]] = {entity_type: [] for entity_type in ENTITIES_PER_REGION}

    def generate_batch(self, region_count: int) -> SyntheticBatch:
        """Generates articles and questions for `region_count` regions of new entities.

        The first batch states each fact in the articles of both entities, so a masked mention has a memory row to
        retrieve. Later batches state it once, so a single edit changes it, and half their answers are earlier entities.
        """
        earlier_names = {entity_type: list(names) for entity_type, names in self._names.items()}
        is_first = not any(earlier_names.values())
        sentences: dict[str, list[tuple[str, dict[str, str]]]] = defaultdict(list)
        questions = []
        for _ in range(region_count):
            region = {entity_type: self._generate_names(entity_type) for entity_type in ENTITIES_PER_REGION}
            for relation in RELATIONS:
                for subject in region[relation.subject]:
                    is_earlier = not is_first and self._random.random() < 0.5
                    choices = (earlier_names if is_earlier else region)[relation.object]
                    answer = self._random.choice([name for name in choices if name != subject])
                    templates = self._random.sample(relation.sentences.split("|"), 2)
                    for title, template in zip([subject, answer] if is_first else [subject], templates, strict=False):
                        sentences[title].append((template, {"S": subject, "O": answer}))
                    for template in relation.questions.split("|"):
                        questions.append({"question": re.sub(r"\bS\b", subject, template), "answers": [answer]})
        return SyntheticBatch([_build_article(title, facts) for title, facts in sentences.items()], questions)

    def _generate_names(self, entity_type: str) -> list[str]:
        names: list[str] = []
        while len(names) < ENTITIES_PER_REGION[entity_type]:
            words = [self._random.choice(pool) for pool in NAME_POOLS[entity_type]]
            if names and self._random.random() < 0.8:
                shared_index = self._random.randrange(2)
                words[shared_index] = self._random.choice(names).split()[shared_index]
            if (name := " ".join(words)) not in self._names[entity_type]:
                names.append(name)
                self._names[entity_type].append(name)
        return names


def _build_article(title: str, facts: list[tuple[str, dict[str, str]]]) -> Record:
    text, mentions = "", []
    for template, names in facts:
        for piece in re.split(r"\b([SO])\b", f"{template} "):
            if piece in names:
                mentions.append({"start": len(text), "end": len(text) + len(names[piece]), "entity": names[piece]})
            text += names.get(piece, piece)
    return {"title": title, "text": text.rstrip(), "mentions": mentions}
