"""Tests duplicate grouping and the clustering of related documents."""

import itertools
import json
import random
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

from tests.corpus.helpers import create_record, read_rows
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.corpus.preparation import clustering
from tome.corpus.preparation.clustering import order_passages_by_cluster
from tome.ragged import Ragged


def test_groups_merge_exact_and_near_duplicates(create_corpus):
    rng = random.Random(0)
    originals = [[f"w{rng.randrange(500)}" for _ in range(80)] for _ in range(100)]
    edited = [[*words[:40], "new", *words[41:]] for words in originals]
    halves = [words[:40] + other[40:] for words, other in pairwise(originals)]
    texts = [*originals, *originals, *edited, *halves]
    corpus = create_corpus(*({"title": f"Title {'x ' * (n % 7)}{n}", "text": " ".join(t)} for n, t in enumerate(texts)))
    assert corpus.groups.tolist() == [*range(100)] * 3 + [*range(300, 399)]


def test_groups_merge_copies_split_at_different_sentences(create_corpus):
    rng = random.Random(0)
    sentences = [f"Then {' '.join(f'w{rng.randrange(500)}' for _ in range(14))}." for _ in range(8)]
    texts = [sentences[:4], sentences[1:5], sentences[5:]]
    corpus = create_corpus(*({"text": " ".join(text)} for text in texts), sentences_per_passage=2)
    assert corpus.groups.tolist() == [0, 0, 0, 0, 4, 5]


def test_groups_separate_sentences_sharing_only_a_template(create_corpus):
    template = "For many long years it was said that {} Vale had been born in the old town of Ash {}"
    texts = [template.format(f"p{person}", f"t{town}") for person in range(20) for town in range(20)]
    corpus = create_corpus(*({"id": index, "text": text} for index, text in enumerate([*texts, texts[7]])))
    assert corpus.groups.tolist() == [*range(400), 7]


def test_cased_tokenizer_groups_copies_that_differ_in_case(create_corpus, tmp_path):
    sentence = "Then Ada Vale left the old town of Ash for the new town of Elm."
    texts = ["Ada left.", "ADA  LEFT.", "Ada wept.", f"{sentence} So it was told.", f"Nobody knew. {sentence.upper()}"]
    words = sorted(
        {"[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "a", "A", *" ".join(texts).replace(".", " .").split()}
    )
    config = json.loads((SAMPLE_RUN_DIRECTORY / "qa/tokenizer.json").read_text()) | {
        "normalizer": None,
        "added_tokens": [],
    }
    config["model"]["vocab"] = {word: index for index, word in enumerate(words)}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(config))
    assert create_corpus(*({"text": text} for text in texts), tokenizer=str(path)).groups.tolist() == [0, 0, 2, 3, 3]


def compute_reference_order(passages, entities, size):
    queues = [list(ids) for ids in np.split(np.arange(sum(passages)), np.cumsum(passages)[:-1])]
    full, partial = [], []
    for document in sorted(range(len(passages)), key=lambda document: -passages[document]):
        while queues[document]:
            cluster, seen = [], set()
            while True:
                while queues[document] and len(cluster) < size:
                    cluster.append(queues[document].pop(0))
                seen |= entities[document]
                candidates = [d for d, queue in enumerate(queues) if queue and entities[d] & seen]
                if len(cluster) == size or not candidates:
                    break
                document = max(candidates, key=lambda d: len(entities[d] & seen) / len(entities[d] | seen))
            (full if len(cluster) == size else partial).append(cluster)
    return [id_ for cluster in full + sorted(partial, key=min) for id_ in cluster]


def test_order_by_relatedness_matches_greedy_reference():
    rng = random.Random(0)
    for size in 1, 7, 32, 1_000:
        passages = [rng.choice([1, 2, 3, 5, 40]) for _ in range(100)]
        entities = [set(rng.sample(range(1, 150), rng.randrange(6))) for _ in passages]
        lists = Ragged.from_lengths(np.array([e for row in entities for e in row]), [len(row) for row in entities])
        assert order_passages_by_cluster(np.array(passages), lists, size).tolist() == compute_reference_order(
            passages, entities, size
        )


def test_order_by_relatedness_splits_posting_list_of_frequent_entity(monkeypatch):
    monkeypatch.setattr(clustering, "_MAX_POSTING_LIST_LENGTH", 4)
    rng = random.Random(0)
    passages = [rng.randint(1, 3) for _ in range(90)]
    rows = [sorted({1, *rng.sample(range(2, 40), 2)}) for _ in passages]
    counters = defaultdict(itertools.count)
    split_entities = [{(entity, next(counters[entity]) // 4) for entity in row} for row in rows]
    actual = order_passages_by_cluster(np.array(passages), Ragged.from_rows(list(map(np.array, rows))), 16)
    assert actual.tolist() == compute_reference_order(passages, split_entities, 16)


def test_clusters_match_connected_components(create_corpus):
    rng = random.Random(0)
    documents = []
    for region in range(30):
        names = [f"R{region} N{index}" for index in range(16)]
        for name, following, sentences in zip(names, names[1:] + names[:1], [1, 7, 3, 5] * 4, strict=True):
            others = [following, *rng.choices(names, k=sentences - 1)]
            documents.append(create_record(" ".join(f"It knows [[{other}]]." for other in others), title=name))
    rng.shuffle(documents)
    corpus = create_corpus(*documents, sentences_per_passage=1, cluster_size=64)
    regions = np.array([row["title"].split()[0] for row in read_rows(corpus)])[corpus.related].reshape(30, 64)
    assert (regions == regions[:, :1]).all()


@pytest.mark.slow
def test_clusters_increase_entity_cooccurrence_on_wikipedia(wikipedia):
    table = wikipedia.table(0, len(wikipedia))
    documents, entities = table["document"].to_pylist(), table["entity"].to_pylist()

    def compute_cooccurrence_rate(order):
        documents_by_key = defaultdict(list)
        for position, passage in enumerate(order.tolist()):
            for entity in entities[passage]:
                documents_by_key[position // 256, entity].append(documents[passage])
        return sum(len(ids) for ids in documents_by_key.values() if len(set(ids)) > 1) / sum(map(len, entities))

    assert np.array_equal(np.sort(wikipedia.related), np.arange(len(wikipedia)))
    shuffled = np.random.default_rng(0).permutation(len(wikipedia))
    assert compute_cooccurrence_rate(wikipedia.related) > 1.5 * compute_cooccurrence_rate(shuffled)
