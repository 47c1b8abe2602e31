"""The sample memory: a semantic parser or translator that attends to its training samples."""

from tome.options import SPLIT, Option

_COMMANDS = ("eval", "predict")
_MODES = ("learned", "unchecked", "random", "oracle", "first_pass")
OPTIONS = (
    Option("samples", "sample memory: additional samples to retrieve, without training", _COMMANDS, metavar="FILE"),
    Option("only_samples", "sample memory: exclude the training samples; needs --samples", _COMMANDS, is_flag=True),
    Option("retrieval", "sample memory: how rows are selected; oracle uses the gold target", ("eval",), choices=_MODES),
    SPLIT,
)
