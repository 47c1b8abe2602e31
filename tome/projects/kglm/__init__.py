"""KGLM: a language model that copies names, dates and numbers from a knowledge graph."""

from tome.options import SPLIT
from tome.projects.reasoning import FACTS_OPTION

OPTIONS = (FACTS_OPTION, SPLIT)
