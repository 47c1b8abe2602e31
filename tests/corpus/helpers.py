"""Helpers that write small input files and read prepared corpora."""

import json
import re

_LINK = re.compile(r"\[\[(?:([^|\]]*)\|)?([^\]]*)\]\]")


def create_record(markup, **fields):
    """Converts `markup` with `[[anchor]]`, `[[entity|anchor]]` and unlinked `[[|anchor]]` to a JSON document."""
    mentions, removed_count = [], 0
    for link in _LINK.finditer(markup):
        start, entity = link.start() - removed_count, link[2] if link[1] is None else link[1] or None
        mentions.append({"start": start, "end": start + len(link[2]), "entity": entity})
        removed_count += len(link[0]) - len(link[2])
    return {"text": _LINK.sub(r"\2", markup), "mentions": mentions, **fields}


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_dump(path, pages):
    """Writes a MediaWiki XML export to `path`. `pages` maps titles to wikitext."""
    body = "".join(
        f"<page><title>{title}</title><ns>0</ns><revision><text>{text}</text></revision></page>"
        for title, text in pages.items()
    )
    path.write_text(f"<mediawiki>{body}</mediawiki>")
    return path


def read_rows(corpus):
    return corpus.table(0, len(corpus)).to_pylist()


def get_anchor_texts(row):
    return [row["text"][start:end] for start, end in zip(row["char_start"], row["char_end"], strict=True)]


def format_mentions(text, mentions):
    """Returns `text` with each of `mentions` written as «anchor→entity»."""
    for start, end, entity in reversed(mentions):
        text = f"{text[:start]}«{text[start:end]}→{entity}»{text[end:]}"
    return text
