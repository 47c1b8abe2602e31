"""`tome.prepare`. It does not import JAX."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from tome import corpus
from tome.catalog.catalog import Catalog
from tome.config import suggest_setting_name, validate_config
from tome.corpus import Corpus, Preparation
from tome.errors import TomeError
from tome.io.paths import Location, to_location_list
from tome.jobs.linking.files import CatalogLinking, open_linked_corpus_sources
from tome.linking.dictionary import DictionaryLinker
from tome.linking.linker import LinkingConfig
from tome.storage import Directory


def prepare(
    inputs: Location | Sequence[Location],
    out: Location,
    preparation: Preparation = Preparation(),
    *,
    link: bool | LinkingConfig = False,
    workers: int | None = None,
    beam: Sequence[str] | None = None,
    **settings: Any,
) -> Corpus:
    """Converts `inputs` into a corpus in `out`, like `tome prepare`, or opens the same corpus if it is there already.

    `settings` override fields of `preparation`, as in `tokenizer="google-bert/bert-base-uncased"`. With `link`, the
    mentions of plain text are detected first. `workers` limits the processes, and `beam` are Beam's pipeline options.
    """
    field_names = [field.name for field in dataclasses.fields(Preparation)]
    for name in sorted(settings.keys() - field_names):
        raise TomeError(f"Preparation has no setting '{name}'. {suggest_setting_name(name, field_names)}")
    if link and beam is not None:
        raise TomeError("`beam` cannot be combined with `link`. Run `tome link` first, and prepare its output.")
    settings = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in settings.items()}
    preparation = validate_config(dataclasses.replace(preparation, **settings))
    if link is True:
        link = LinkingConfig(DictionaryLinker(Catalog()), True, preparation.mark_repeats, preparation.mark_subject)
    with contextlib.ExitStack() as stack:
        sources: Any = to_location_list(inputs)
        if link:
            sources = stack.enter_context(open_linked_corpus_sources(CatalogLinking(link), sources, Directory(out), {}))
        return corpus.prepare(sources, out, preparation, workers=workers, beam=beam)
