"""Code shared by the Rowless, Path RNN, KGLM and Neural Programmer projects."""

from tome.options import Option

FACTS_OPTION = Option("facts", "Rowless, Path RNN, KGLM: additional triples to read without retraining", metavar="FILE")
CORPUS_OPTION = Option("corpus", "Rowless, Path RNN: a prepared corpus of additional text", ("eval", "predict"), "DIR")
