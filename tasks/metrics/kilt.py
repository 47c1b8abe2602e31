"""KILT's page IDs, prediction format and retrieval metrics."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from tome.catalog.catalog import Catalog
from tome.tasks.metrics.scoring import Scores, score_ratios
from tome.tasks.readers.links import Page, Query

_PAGES_PER_LOOKUP = 1 << 16


def resolve_pages(titles: Collection[str], pages: Iterable[Page], catalog: Catalog) -> dict[str, Page]:
    """Maps each of `titles` to the page with that title, or else to a page whose title redirects to it in `catalog`.

    A title without a match in `pages` gets a page without an ID.
    """
    title_by_entity = dict(zip(catalog.get_entities(titles).tolist(), titles, strict=True))
    resolved: dict[str, Page] = {}
    for batch in itertools.batched(pages, _PAGES_PER_LOOKUP, strict=False):
        for page, entity in zip(batch, catalog.get_entities(page.title for page in batch).tolist(), strict=True):
            if entity and (title := title_by_entity.get(entity)):
                options = (resolved.get(title, page), page)
                resolved[title] = max(options, key=lambda option: (bool(option.wikipedia_id), option.title == title))
    return {title: resolved.get(title, Page(title)) for title in titles}


def format_provenance(page: Page, score: float) -> dict[str, str | float]:
    return {"wikipedia_id": page.key, "title": page.title, "score": score}


def score_retrieval(queries: Sequence[Query], rankings: Sequence[Sequence[str]], catalog: Catalog, k: int) -> Scores:
    """Returns KILT's R-precision and recall at `k`. `rankings` holds the titles retrieved for each query."""
    gold_pages = (page for query in queries for evidence in query.pages for page in evidence)
    pages = resolve_pages({title for titles in rankings for title in titles}, gold_pages, catalog)
    rows = [
        (*_score_query(query, titles, pages, k), (catalog.get_entities(query.example.answers) > 0).mean())
        for query, titles in zip(queries, rankings, strict=True)
    ]
    columns = zip(("r_precision", "recall", "coverage"), np.array(rows).T, strict=True)
    return score_ratios({name: (column, np.ones(len(rows))) for name, column in columns}, len(rows))


def _score_query(query: Query, titles: Sequence[str], pages: Mapping[str, Page], k: int) -> tuple[float, float]:
    ranking = list(dict.fromkeys(pages[title].key for title in titles))
    evidence_sets = list(dict.fromkeys(frozenset(page.key for page in evidence) for evidence in query.pages))
    r_precision = max(len(keys.intersection(ranking[: len(keys)])) / len(keys) for keys in evidence_sets)

    # An evidence set occupies one rank, at its last retrieved page, and is a hit if all its pages were retrieved.
    is_hit: list[bool] = []
    for index, key in enumerate(ranking):
        matched = [keys for keys in evidence_sets if key in keys]
        hits = [keys <= {*ranking} for keys in matched if keys.isdisjoint(ranking[index + 1 :])]
        is_hit += hits if matched else [False]
    return r_precision, sum(is_hit[:k]) / len(evidence_sets)
