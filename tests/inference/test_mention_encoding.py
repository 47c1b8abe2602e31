import dataclasses

import numpy as np

from tests.factories import create_random_weights, create_reader_config
from tome.inference.mention_encoding import EncoderConfig, PassageEncoder, serialize_encoder
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.models.weights import bind_weights
from tome.training.mesh import create_mesh
from tome.types import Mentions


def test_passage_encoder_encodes_excess_mentions_and_partial_last_batch(small_corpus):
    config, special = BatchTomeConfig(create_reader_config(small_corpus)), small_corpus.tokenizer.special
    weights, passages = create_random_weights(config), small_corpus.take(np.arange(11))
    assert (passages.entity > 0).sum(1).max() > 4
    serialized = serialize_encoder(EncoderConfig(config.reader, mentions=3), weights)
    keys, values = PassageEncoder(serialized, special, create_mesh(4), batch_size=2)(passages)

    # The reference encodes one mention at a time, marking the mentions of its pass and then the earliest others.
    model = bind_weights(build_abstract_model(config), weights).get_mention_encoder()
    assert len(keys) == len(values) == (passages.entity > 0).sum()
    for row, (passage, mention) in enumerate(zip(*np.nonzero(passages.entity), strict=True)):
        count = (passages.start[passage] >= 0).sum()
        marked = sorted(sorted(range(count), key=lambda other: other // 3 != mention // 3)[:3])
        tokens = passages.tokens[passage, : passages.length[passage]].tolist()
        for other in reversed(marked):
            start, stop = passages.start[passage, other], passages.end[passage, other] + 1
            tokens[start:stop] = [special.open, *tokens[start:stop], special.close]
        positions = (np.flatnonzero(np.array(tokens) == marker)[[[marked.index(mention)]]] for marker in (1, 2))
        padded = np.array([tokens + [0] * (48 - len(tokens))])
        key, value = model(padded, np.array([len(tokens)]), Mentions(*positions, None, np.ones((1, 1), bool)))
        np.testing.assert_allclose(np.append(keys[row], values[row]), np.append(key, value), atol=1e-4)


def test_passage_encoder_name_filters_are_independent_of_mention_limit(small_corpus):
    reader, special = create_reader_config(small_corpus, name_width=64), small_corpus.tokenizer.special
    config = BatchTomeConfig(dataclasses.replace(reader, backbone=dataclasses.replace(reader.backbone, positions=64)))
    weights, passages = create_random_weights(config), small_corpus.take(np.arange(20))
    max_mention_count = int((passages.start >= 0).sum(1).max())
    encoders = (
        serialize_encoder(EncoderConfig(config.reader, slot_count), weights) for slot_count in (2, max_mention_count)
    )
    actual, expected = (PassageEncoder(encoder, special, create_mesh(1))(passages)[0] for encoder in encoders)
    assert max_mention_count > 2 and (expected[:, -64:] > -1).any()
    np.testing.assert_array_equal(actual[:, -64:], expected[:, -64:])
