"""A wrapper for Hugging Face tokenizers that adds mention markers and exact token spans."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from itertools import accumulate, chain, count, groupby, pairwise
from pathlib import Path

import msgspec
import xxhash

from tome.errors import TomeError
from tome.io.hub import download_hub_file
from tome.io.paths import Location
from tome.text import special_tokens
from tome.text.backend import TokenizerBackend
from tome.text.special_tokens import SpecialTokens, TokenizerConfig

_FILE_NAME = "tokenizer.json"
_HUB_NAME = re.compile(r"hf://.+|\w[\w.-]*(/\w[\w.-]*(@[\w.-]+)?)?(?<!\.json)")


class Tokenizer:
    """Encodes text with exact token spans, by splitting it at span boundaries and encoding each segment separately.

    Text is encoded as if preceded by a space, so a name has the same tokens at any position in a text.
    """

    def __init__(self, config: TokenizerConfig) -> None:
        config = config | {"truncation": None, "padding": None}
        self._bytes = msgspec.json.encode(config, order="sorted")
        self.fingerprint = xxhash.xxh3_64_hexdigest(self._bytes)
        self._backend = TokenizerBackend(config)

        ids: dict[str, int] = {}
        extra_ids = count(self._backend.vocab_size)
        names_by_role = special_tokens.list_candidate_names(config)
        for role, names in names_by_role.items():
            token_ids = map(self._backend.get_token_id, names)
            matches = [id_ for id_ in token_ids if id_ is not None and id_ not in ids.values()]
            ids[role] = matches[0] if matches else next(extra_ids)
        self.special = SpecialTokens(**ids)
        self.vocab_size = next(extra_ids)
        unknown_name = config["model"].get("unk_token")
        self.unknown_id: int | None = (
            self._backend.get_token_id(unknown_name) if unknown_name else config["model"].get("unk_id")
        )
        special_names = chain.from_iterable(names_by_role.values())
        self._special_token_pattern = re.compile("|".join(map(re.escape, special_names)))

        # SentencePiece starts a new word at every input, so a word-internal segment is encoded after a dummy prefix.
        joint_ids, word_ids, comma_ids, prefix_ids = self._backend.encode_texts([" a,", " a", ",", "|"])
        self._prefix, self._prefix_ids = ("", []) if joint_ids == word_ids + comma_ids else ("|", prefix_ids)
        self.is_cased = self._backend.encode_texts([" A"]) != [word_ids]

    @classmethod
    def from_pretrained(cls, name_or_path: Location) -> "Tokenizer":
        """Loads `name_or_path`: a tokenizer.json, a directory containing one, or a Hugging Face Hub model."""
        path = Path(name_or_path).expanduser()
        if path.is_dir():
            path /= _FILE_NAME
        elif not path.exists() and isinstance(name_or_path, str) and _HUB_NAME.fullmatch(name_or_path):
            path = download_hub_file(name_or_path, _FILE_NAME)
        if not path.is_file():
            raise TomeError(f"No tokenizer at {path}: expected a {_FILE_NAME}, its directory, or a Hub model name.")
        try:
            tokenizer = cls.from_bytes(data := path.read_bytes())
        except TomeError as error:
            raise TomeError(f"{path}: {error}") from None
        if data == tokenizer.to_bytes():  # written by tome, so stored tokens and weights depend on its special IDs
            return tokenizer
        # Only differing roles are recorded, which keeps the fingerprint of every other tokenizer.
        declared = special_tokens.find_declared_tokens(config := msgspec.json.decode(data))
        if all(getattr(tokenizer.special, role) == token_id for role, (_, token_id) in declared.items()):
            return tokenizer
        return cls(special_tokens.record_roles(config, declared))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Tokenizer":
        """Loads a stored tokenizer: the result of `to_bytes`."""
        try:
            return cls(msgspec.json.decode(data, type=dict))
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise TomeError(f"Invalid Hugging Face {_FILE_NAME}: {error}.") from None

    def to_bytes(self) -> bytes:
        """Serializes the tokenizer in the tokenizer.json format."""
        return self._bytes

    def encode(
        self, text: str, spans: Sequence[tuple[int, int]] = ()
    ) -> tuple[list[int], list[tuple[int, int] | None]]:
        """Returns the token IDs of `text` without CLS and SEP, and an inclusive token span for each of `spans`.

        `spans` are character offsets with exclusive ends. A span that contains no token maps to None.
        """
        ids, offsets = self.encode_segments(text, {0, len(text), *chain.from_iterable(spans)})
        return ids, [(offsets[a], offsets[b] - 1) if offsets[a] < offsets[b] else None for a, b in spans]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the token IDs of each of `texts`, as `encode` does, but faster."""
        boundaries = list(accumulate((len(text) + 1 for text in texts), initial=0))
        ids, token_offsets = self.encode_segments("".join(f"{text} " for text in texts), set(boundaries))
        return [ids[token_offsets[start] : token_offsets[end]] for start, end in pairwise(boundaries)]

    def encode_segments(self, text: str, boundaries: set[int]) -> tuple[list[int], dict[int, int]]:
        """Encodes `text[min(boundaries) : max(boundaries)]` so that no token crosses a boundary.

        Returns the token IDs and a mapping from each boundary's character offset to its token offset.
        """
        # A boundary inside "<s>" keeps it literal text even if the vocabulary has it as an ordinary piece.
        matches = self._special_token_pattern.finditer(text, min(boundaries), max(boundaries))
        char_offsets = sorted(boundaries.union(match.start() + 1 for match in matches))
        pieces = []
        for start, end in pairwise(char_offsets):
            piece = text[start:end].strip().replace("\n", " ")
            starts_word = start == 0 or text[start - 1].isspace() or text[start].isspace()
            pieces.append(piece and (" " if starts_word else self._prefix) + unicodedata.normalize("NFC", piece))
        encoded = self._backend.encode_texts(pieces)
        if self._prefix:
            encoded = [self._strip_prefix_ids(piece, ids) for piece, ids in zip(pieces, encoded, strict=True)]
        token_offsets = accumulate(map(len, encoded), initial=0)
        return list(chain.from_iterable(encoded)), dict(zip(char_offsets, token_offsets, strict=True))

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`, with spaces around special tokens."""
        roles = dict(zip(astuple(self.special), special_tokens.CONVENTIONAL_NAMES, strict=True))
        parts = []
        for is_text, run in groupby(map(int, ids), key=lambda id_: id_ < self._backend.vocab_size and id_ not in roles):
            if is_text:
                parts.append(self._backend.decode_ids(list(run)))
            else:
                parts += [
                    self._backend.decode_ids([id_]) if id_ < self._backend.vocab_size else f"<{roles.get(id_, id_)}>"
                    for id_ in run
                ]
        return " ".join(parts)

    def _strip_prefix_ids(self, piece: str, ids: list[int]) -> list[int]:
        if not piece.startswith(self._prefix):
            return ids
        if ids[: len(self._prefix_ids)] == self._prefix_ids:
            return ids[len(self._prefix_ids) :]
        return self._backend.encode_texts([piece.removeprefix(self._prefix)])[0]
