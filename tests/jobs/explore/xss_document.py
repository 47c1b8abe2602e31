"""A document that executes as script, or shifts its mention offsets, if any component mishandles it."""

ENTITY = '<b>Evil</b> & "Co" #1?x=%41+\''
TITLE = "</cite><img src=x onerror=alert(1)>"
BEFORE, MENTION, AFTER = '🙂🙂"<script>', "<i>", "'"  # short, to fit one of the smoke run's passages
DOCUMENT = {
    "id": "hostile",
    "title": TITLE,
    "text": BEFORE + MENTION + AFTER,
    "mentions": [{"start": len(BEFORE), "end": len(BEFORE + MENTION), "entity": ENTITY}],
}
