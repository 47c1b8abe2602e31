"""The special tokens of a tokenizer.json: those that it declares, and their conventional names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

type TokenizerConfig = dict[str, Any]  # the parsed content of a tokenizer.json

ROLE_KEY = "tome_role"  # on an entry of `added_tokens`; the `tokenizers` library ignores it
CONVENTIONAL_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "open": ("[unused0]", "[unused1]"),  # cased BERT has no [unused0]
    "close": ("[unused1]", "[unused2]"),
}


@dataclass(frozen=True)
class SpecialTokens:
    pad: int
    cls: int
    sep: int
    mask: int
    open: int  # `open` and `close` enclose a mention
    close: int


def list_candidate_names(config: TokenizerConfig) -> dict[str, tuple[str, ...]]:
    """Returns the token names for each role by descending priority: the recorded one, then the conventional ones."""
    recorded = {token[ROLE_KEY]: (token["content"],) for token in _list_added_tokens(config) if ROLE_KEY in token}
    return {role: recorded.get(role, ()) + names for role, names in CONVENTIONAL_NAMES.items()}


def find_declared_tokens(config: TokenizerConfig) -> dict[str, tuple[str, int]]:
    """Returns the name and ID of each role that the post-processor, the padding or the added tokens of `config` set.

    These override conventional names: MPNet uses `<s>` and `<mask>`, and also has untrained `[CLS]` and `[MASK]`.
    """
    special_ids = {token["content"]: token["id"] for token in _list_added_tokens(config) if token.get("special")}
    declared = {}
    for role in ("pad", "cls", "sep", "mask"):
        names = (*CONVENTIONAL_NAMES[role], *(name for name in special_ids if name.strip("[]<>|").lower() == role))
        if name := next(filter(special_ids.__contains__, names), None):
            declared[role] = name, special_ids[name]
    if (padding := config.get("padding")) and special_ids.get(padding["pad_token"]) == padding["pad_id"]:
        declared["pad"] = padding["pad_token"], padding["pad_id"]
    declared |= _iterate_processor_tokens(config.get("post_processor") or {})
    # Roles need distinct IDs. SEP keeps a shared token, since decoders pad with their end token.
    roles_by_token = {declared[role]: role for role in ("pad", "mask", "cls", "sep") if role in declared}
    return {role: token for token, role in roles_by_token.items()}


def record_roles(config: TokenizerConfig, tokens: dict[str, tuple[str, int]]) -> TokenizerConfig:
    """Returns `config` with `ROLE_KEY` on the added token of each role in `tokens`."""
    added = {token["id"]: token for token in _list_added_tokens(config)}
    for role, (name, token_id) in tokens.items():
        added[token_id] = added.get(token_id, create_added_token(name, token_id)) | {ROLE_KEY: role}
    return config | {"added_tokens": [token for _, token in sorted(added.items())]}


def create_added_token(name: str, token_id: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": name, "special": True, **flags}


def _list_added_tokens(config: TokenizerConfig) -> list[dict[str, Any]]:
    return config.get("added_tokens") or []


def _iterate_processor_tokens(processor: dict[str, Any]) -> Iterator[tuple[str, tuple[str, int]]]:
    """Yields the role, name and ID of the tokens that the post-processor puts around a single sequence."""
    for child in processor.get("processors", ()):
        yield from _iterate_processor_tokens(child)
    yield from ((role, tuple(processor[role])) for role in ("cls", "sep") if role in processor)
    if template := processor.get("single"):
        for role, item in ("cls", template[0]), ("sep", template[-1]):
            if "SpecialToken" in item:
                token = processor["special_tokens"][item["SpecialToken"]["id"]]
                yield role, (token["tokens"][0], token["ids"][0])
