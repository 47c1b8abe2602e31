"""Neural Programmer: table question answering with programs that are learned from answers alone."""

from tome.options import SPLIT, Option

OPTIONS = (
    Option("table", "Neural Programmer: the CSV file that the questions refer to", metavar="FILE"),
    Option("ensemble", "Neural Programmer: another run that votes; repeatable", metavar="RUN", is_repeated=True),
    SPLIT,
)
