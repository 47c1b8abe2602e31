"""Path RNN: predicts whether a relation holds between two entities from the paths that connect them."""

from tome.options import SPLIT
from tome.projects.reasoning import CORPUS_OPTION, FACTS_OPTION

OPTIONS = (FACTS_OPTION, CORPUS_OPTION, SPLIT)
