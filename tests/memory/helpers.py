"""A deterministic encoder and the assertions that the memory tests share."""

import numpy as np

from tome.linking.dictionary import DictionaryLinker
from tome.memory import MemoryBuildConfig, RowEncoder
from tome.text.phrases import hash_names, hash_phrases


def encode_passages(passages):
    """Returns vectors that identify their mention: keys are (entity, first token), values the start position."""
    passage, mention = np.nonzero(passages.entity)
    first_token = passages.tokens[passage, passages.start[passage, mention]]
    keys = np.stack([passages.entity[passage, mention], first_token], axis=1).astype(np.float32)
    return keys, np.tile(passages.start[passage, mention, None], 3).astype(np.float32)


ENCODER = RowEncoder(encode_passages, key_width=2, value_width=3, serialized=b"an encoder")

BUILD_CONFIG = MemoryBuildConfig(precision="float32", shard_size=40)


def find_files_containing(directory, *texts):
    """Returns the names of the files under `directory` that contain one of `texts` or its hash."""
    hashes = (*hash_names(texts), *hash_phrases(texts))
    patterns = [*(text.encode() for text in texts), *(value.tobytes() for value in hashes)]
    contents = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return [path.name for path, content in contents.items() if any(pattern in content for pattern in patterns)]


def describe_catalog(catalog, texts):
    """Returns the results of all lookups in `catalog`, with entity names instead of IDs."""

    def list_names(entities):
        return [catalog.get_name(entity) if entity else None for entity in entities]

    surface_forms, entities = catalog.list_surface_forms(), catalog.list_most_linked(len(catalog))
    phrases = [*texts, *surface_forms["text"].to_pylist()]
    senses = catalog.look_up_senses(hash_phrases(phrases))
    return {
        "surface_forms": (list_names(surface_forms["entity"].to_pylist()), surface_forms["text"].to_pylist()),
        "entities": [(catalog.get_name(e), catalog.count_links(e), catalog.list_aliases(e)) for e in entities],
        "exact": list_names(catalog.get_entities(phrases)),
        "senses": [list(column) for column in senses._replace(entity=list_names(senses.entity))],
        "candidates": [list_names(catalog.candidates(text)) for text in texts],
        "mentions": [[(*span, catalog.get_name(entity)) for *span, entity in catalog.find(text)] for text in texts],
        "links": list(DictionaryLinker(catalog).link(texts)),
    }
