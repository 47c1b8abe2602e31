import re

from tests.commands import run_tome

ARTICLES = {
    "Paris": "[[Paris]] is the capital of [[France]]. It lies on the [[Seine]].",
    "Seine": "The [[Seine]] flows through [[Paris]], in [[France]], and past a city or two.",
    "Texas": "[[Texas]] has a [[Paris, Texas|Paris]]. It borders [[New Mexico]] and the [[United States|U.S.]]",
    "Ada Lovelace": "[[Ada Lovelace]] visited [[Paris]] and wrote on the [[Analytical Engine]], in a [[city]].",
    "Mercury (planet)": "[[Mercury (planet)|Mercury]] has no city. Nor is it like [[Newport]], a city.",
    "Mexico": " ".join(["[[Mexico]] lies south of [[Texas]]."] * 12),
}
TINY_MODEL_FLAGS = [
    *(f"--gin.Backbone.{size}" for size in ("layers=1", "width=32", "heads=2", "mlp_width=32")),
    *(f"--gin.{setting}" for setting in ("WARM_START=None", "BATCH_SIZE=8", "Loop.eval_batches=0")),
    "--gin.Optimizer.factors={}",
]


def parse_markup(markup, **fields):
    text, mentions = "", []
    for index, piece in enumerate(re.split(r"\[\[|\]\]", markup)):
        anchor = piece.rpartition("|")[2]
        mentions += [{"start": len(text), "end": len(text + anchor), "entity": piece.partition("|")[0]}] * (index % 2)
        text += anchor
    return fields | {"text": text, "mentions": mentions}


def format_markup(text, links):
    """Returns `text` with each of `links` written as `[[entity|anchor]]`."""
    for start, end, entity, *_ in sorted((link for link in links if link[2]), reverse=True):
        text = f"{text[:start]}[[{'' if entity == text[start:end] else entity + '|'}{text[start:end]}]]{text[end:]}"
    return text


def train_linker(model_type, corpus, output_directory, *settings):
    flags = [
        f"--gin.{setting}" for setting in (f"CORPUS={corpus.directory}", f"MODEL_DIR={output_directory}", *settings)
    ]
    run_tome("train", f"--gin_file=linkers/{model_type}_cpu.gin", *TINY_MODEL_FLAGS, *flags)
    return output_directory
