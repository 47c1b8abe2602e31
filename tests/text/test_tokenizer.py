import json
import random
import unicodedata
from dataclasses import astuple

import numpy as np
import pytest
import tokenizers

from tome.corpus import Preparation, prepare
from tome.errors import TomeError
from tome.ragged import Ragged
from tome.storage import compute_fingerprint
from tome.text import backend
from tome.text.coverage import count_lost_characters
from tome.text.detokenization import detokenize_passages
from tome.text.subwords import train_subword_tokenizer
from tome.text.tokenizer import SpecialTokens, Tokenizer

UNKNOWN_ID = 3
FIRST_WORD = {"start": 0, "end": 4, "entity": "Tarn"}
MINIMAL_PAIRS = [("má", "mà"), ("かき", "かぎ"), ("ข้าว", "ข่าว"), ("कल", "कुल"), ("мой", "мои"), ("schon", "schön")]
LAO_SENTENCE = "ບ້ານນ້ອຍແຫ່ງນີ້ຕັ້ງຢູ່ແຄມແມ່ນ້ຳແລະມີຄົນອາໄສຢູ່ຫຼາຍຄອບຄົວ" * 3
HUB_MODELS = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]


def load_hub_tokenizer(name):
    try:
        return Tokenizer.from_pretrained(name)
    except TomeError as error:
        if "Hub failed" not in str(error):
            raise
        pytest.skip(f"the Hugging Face Hub is unreachable: {error}")


@pytest.fixture(scope="module", params=HUB_MODELS)
def hub_tokenizer(request):
    return load_hub_tokenizer(request.param)


def write_documents(path, texts):
    path.write_text("".join(json.dumps({"title": "", "text": text, "mentions": [FIRST_WORD]}) + "\n" for text in texts))
    return path


def encode_with_backend(tokenizer, text):
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_bytes().decode())
    backend = backend.compile() if hasattr(backend, "compile") else backend
    return backend.encode(" " + text, add_special_tokens=False).ids


def generate_words(count):
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdklmnrst" for vowel in "aeiou"]
    return sorted({"".join(rng.choices(syllables, k=rng.randint(2, 5))) for _ in range(count)})


def test_encode_with_word_aligned_spans_matches_backend(hub_tokenizer):
    text = "Paris, unlike Zürich (Switzerland), was Victor Hugo's home."
    names = ["Paris", "Zürich", "Switzerland", "Victor Hugo"]
    ids, spans = hub_tokenizer.encode(text, [(text.index(name), text.index(name) + len(name)) for name in names])
    assert ids == encode_with_backend(hub_tokenizer, text)
    decoded = [hub_tokenizer.decode(ids[start : end + 1]).lower().replace("ü", "u") for start, end in spans]
    assert decoded == ["paris", "zurich", "switzerland", "victor hugo"]


def test_encode_splits_words_at_span_boundaries(hub_tokenizer):
    ids, spans = hub_tokenizer.encode("Parisian 北京大学", [(0, 5), (9, 11), (8, 9)])
    assert [hub_tokenizer.decode(ids[a : b + 1]).lower().replace(" ", "") for a, b in spans[:2]] == ["paris", "北京"]
    assert spans[2] is None


def test_special_tokens_are_distinct_and_never_encoded_from_text(hub_tokenizer):
    special = set(astuple(hub_tokenizer.special))
    assert len(special) == 6 and max(special) < hub_tokenizer.vocab_size
    ids, _ = hub_tokenizer.encode("[MASK] [SEP][CLS] [unused0] <mask> a<s></s> <pad>", [])
    assert special.isdisjoint(ids)
    assert "[mask]" in hub_tokenizer.decode(ids).lower().replace(" ", "")


def test_mention_markers_use_unused_or_appended_ids(hub_tokenizer):
    expected = {30_522: (0, 101, 102, 103, 1, 2), 50_267: (1, 0, 2, 50_264, 50_265, 50_266)}
    expected[250_004] = (1, 0, 2, 250_001, 250_002, 250_003)
    assert hub_tokenizer.special == SpecialTokens(*expected[hub_tokenizer.vocab_size])
    assert hub_tokenizer.decode([hub_tokenizer.special.open]) in ("[unused0]", "<open>")


def test_from_pretrained_ignores_truncation_and_preserves_fingerprint(tmp_path):
    tokenizer = train_subword_tokenizer(["one two three"], 320)
    truncation = b'"truncation":{"direction":"Right","max_length":2,"strategy":"LongestFirst","stride":0}'
    (tmp_path / "tokenizer.json").write_bytes(tokenizer.to_bytes().replace(b'"truncation":null', truncation))
    loaded = Tokenizer.from_pretrained(tmp_path)
    assert loaded.fingerprint == tokenizer.fingerprint
    assert loaded.decode(loaded.encode("one two three")[0]) == "one two three"


def test_from_pretrained_rejects_missing_or_invalid_file(tmp_path):
    with pytest.raises(TomeError, match="No tokenizer at"):
        Tokenizer.from_pretrained(str(tmp_path / "absent"))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(TomeError, match=r"tokenizer\.json: Invalid Hugging Face"):
        Tokenizer.from_pretrained(tmp_path)


def test_train_subword_tokenizer_keeps_whole_words_if_they_fit():
    words = generate_words(350)
    tokenizer = train_subword_tokenizer([" ".join(words).title() + "."], 30_522)
    assert len(tokenizer.encode(" ".join(words))[0]) == len(words)
    assert tokenizer.vocab_size == len(words) + 227
    assert astuple(tokenizer.special) == (0, 4, 5, 6, 1, 2)
    assert tokenizer.decode(tokenizer.encode("Quixotic x86")[0]) == "quixotic x86"


def test_train_subword_tokenizer_merges_pairs_up_to_vocab_size():
    words = generate_words(3_000)
    text = " ".join(words + ["Überall", "aaaaaaa", "東京"] * 100)
    tokenizer = train_subword_tokenizer([text], 720)
    ids, _ = tokenizer.encode(text)
    assert tokenizer.vocab_size == 720 and UNKNOWN_ID not in ids
    assert len(ids) < 0.45 * len(text.replace(" ", ""))  # a token for each syllable would give 0.5
    assert len(tokenizer.encode("überall aaaaaaa")[0]) == 2


def test_train_subword_tokenizer_rejects_vocab_size_below_alphabet():
    with pytest.raises(TomeError, match="vocab_size must be at least 227"):
        train_subword_tokenizer(["a"], 100)


@pytest.mark.parametrize("vocab_size", [227, 300, 30_522])
def test_train_subword_tokenizer_preserves_marks_and_unspaced_text(vocab_size):
    text = " ".join([*map(" ".join, MINIMAL_PAIRS), LAO_SENTENCE])
    tokenizer = train_subword_tokenizer([text], vocab_size)
    assert tokenizer.vocab_size <= vocab_size
    assert tokenizer.decode(tokenizer.encode(text)[0]) == text


def test_trained_tokenizer_round_trips_random_unseen_text():
    rng, tokenizer = random.Random(0), train_subword_tokenizer(["one two three"], 320)
    characters = [c for c in map(chr, range(0x20, 0x21000)) if unicodedata.category(c)[0] in "LMNPS" and c == c.lower()]
    characters.remove("\N{LOWER ONE EIGHTH BLOCK}")  # the word start marker
    for _ in range(300):
        text = unicodedata.normalize("NFC", "".join(rng.choices([*rng.sample(characters, 20), *"one <0x>"], k=120)))
        ids, _ = tokenizer.encode(text)
        assert UNKNOWN_ID not in ids
        assert tokenizer.decode(ids).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize("name", ["trained", HUB_MODELS[0]])
def test_word_cache_matches_uncached_encoding(name, monkeypatch):
    tokenizer = train_subword_tokenizer(["a b ab é"], 240) if name == "trained" else load_hub_tokenizer(name)
    rng, config = random.Random(0), json.loads(tokenizer.to_bytes())
    pieces = [*"aB  .,)-▁\t\n\xa0\xad\u0301é北$Σ\x1c", "[MASK]", "." * 40]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(1_000)]
    monkeypatch.setattr(backend, "_MAX_CACHED_WORD_COUNT", 50)
    assert backend._encodes_words_independently(config)
    actual = backend.TokenizerBackend(config).encode_texts(texts)
    monkeypatch.setattr(backend, "_encodes_words_independently", lambda _: False)
    assert actual == backend.TokenizerBackend(config).encode_texts(texts)


def test_trained_tokenizer_has_same_fingerprint_and_ids_in_every_library_version():
    """The expected values are those of tokenizers 0.23, which runs the stored configuration unchanged."""
    tokenizer = train_subword_tokenizer(["one two, three"], 300)
    symbols = [c for c in map(chr, range(0x12000)) if unicodedata.ucd_3_2_0.category(c)[0] in "PSZ"]
    new_punctuation = "\u061d\u2e42\u2e43\U000111c9\U0001144b"  # on both sides of Unicode 8
    ids = tokenizer.encode_batch([*(f"one{c}two {c}{c}" for c in (*symbols, *new_punctuation)), "▁", "a ▁b▁▁ .▁"])
    assert (tokenizer.fingerprint, compute_fingerprint(ids)) == ("d626786011148266", "044d519cd398b569")


def test_detokenize_passages_joins_byte_tokens():
    tokenizer, text = train_subword_tokenizer(["one two"], 320), "one 서울 two zürich one"
    ids, spans = tokenizer.encode(text, [(4, 6), (11, 17)])
    rows = (Ragged.from_lengths(np.array(values), [len(values)]) for values in (ids, *zip(*spans, strict=True)))
    texts, start, end = detokenize_passages(tokenizer, *rows)
    assert (texts.to_pylist(), start.values.tolist(), end.values.tolist()) == ([text], [4, 11], [6, 17])


def test_from_pretrained_uses_declared_special_tokens_and_keeps_stored_ones(tmp_path):
    tokenizer = load_hub_tokenizer("sentence-transformers/all-mpnet-base-v2")
    assert astuple(tokenizer.special)[:4] == (1, 0, 2, 30_526)  # <pad>, <s>, </s> and <mask>
    assert Tokenizer.from_bytes(tokenizer.to_bytes()).special == tokenizer.special

    config = json.loads(tokenizer.to_bytes())
    for token in config["added_tokens"]:
        token.pop("tome_role", None)
    (tmp_path / "tokenizer.json").write_bytes(Tokenizer(config).to_bytes())  # as stored before roles were recorded
    assert astuple(Tokenizer.from_pretrained(tmp_path).special)[:4] == (4, 105, 106, 107)


@pytest.mark.parametrize(("text", "expected"), [("Plain text.", 0), ("Zürich", 1), ("かぎ", 1), ("ສະບາຍດີ", 7)])
def test_count_lost_characters_counts_unknown_words_and_stripped_marks(text, expected):
    assert count_lost_characters(load_hub_tokenizer(HUB_MODELS[0]), text) == expected
    assert count_lost_characters(load_hub_tokenizer(HUB_MODELS[1]), text) == 0


def test_prepare_rejects_tokenizer_that_cannot_spell_corpus(tmp_path):
    load_hub_tokenizer(HUB_MODELS[0])
    preparation = Preparation(tokenizer=HUB_MODELS[0])
    with pytest.raises(TomeError, match="bert-base-uncased cannot spell this text"):
        prepare([write_documents(tmp_path / "lo.jsonl", [f"Tarn {LAO_SENTENCE}"])], tmp_path / "lo", preparation)
    corpus = prepare([write_documents(tmp_path / "en.jsonl", ["Tarn is near Zürich."])], tmp_path / "en", preparation)
    assert corpus.manifest.report.dropped["characters_unknown_to_the_tokenizer"] == 1
