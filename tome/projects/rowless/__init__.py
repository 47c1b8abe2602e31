"""Row-less Universal Schema: predicts new facts about an entity or entity pair from its observed facts."""

from tome.options import MEMORY, SPLIT
from tome.projects.reasoning import CORPUS_OPTION, FACTS_OPTION

OPTIONS = (FACTS_OPTION, CORPUS_OPTION, SPLIT, MEMORY)
