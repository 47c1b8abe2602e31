"""Conversion of Markdown, HTML and PDF files to text."""

import pytest

from tome import TomeError
from tome.tasks.readers.html_pages import convert_html
from tome.tasks.readers.markdown import convert_markdown
from tome.tasks.readers.texts import convert_prose, read_prose, read_texts, remove_first_line

PLAN_ROWS = ["Plan: Basic; Price: $5.", "Plan: Pro; Price: $20; Seats: 9."]
ENCRYPTION = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>"


def create_pdf(lines, trailer=""):
    """Returns a one-page PDF with `lines`, and with the entries `trailer` in its trailer dictionary."""
    stream = "BT /F1 9 Tf 12 TL 20 700 Td " + " ".join(f"({line}) '" for line in lines) + " ET"
    resources = "/Resources << /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R {resources} >>",
        f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
        "<< /Title (Lease Terms) >>",
    ]
    body = "".join(f"{index} 0 obj\n{text}\nendobj\n" for index, text in enumerate(objects, start=1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R {trailer} >>\n%%EOF\n".encode()


def create_table(*rows):
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def test_markdown_table_rows_keep_headers():
    table = "| Plan | Price | Seats |\n|-|-|-|\n| Basic | $5 | |\n| | | |\n| **Pro** | $20 | 9 |"
    assert convert_markdown(f"Before\n\n{table}\n\nAfter").text.split("\n") == ["Before", *PLAN_ROWS, "After"]


@pytest.mark.parametrize("tag", ["th", "td"])
def test_html_table_rows_keep_headers(tag):
    table = create_table(f"<{tag}>Plan<{tag}>Price<{tag}>Seats", "<th>Basic<td>$5<td>", "<td>Pro<td><p>$20</p><td>9")
    assert convert_html(table).text.split("\n") == convert_markdown(table).text.split("\n") == PLAN_ROWS


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["<th>Founded<td>1999", "<td>Staff<td>12"], "Founded: 1999.\nStaff: 12."),
        (
            ["<th rowspan=2>Site<th colspan=2>Staff", "<th>2020<th>2021", "<td rowspan=2>Oslo<td>1<td>2", "<td>3<td>4"],
            "Site: Oslo; Staff 2020: 1; Staff 2021: 2.\nSite: Oslo; Staff 2020: 3; Staff 2021: 4.",
        ),
        (["<th>Site<th>Staff", "<td>Oslo<td>1", "<th>Total<th>1"], "Site: Oslo; Staff: 1.\nSite: Total; Staff: 1."),
        (["<td>Left<td>" + create_table("<th>Key<th>Value", "<td>a<td>b")], "Left\nKey: a; Value: b."),
    ],
)
def test_html_table_layouts(rows, expected):
    assert convert_html(create_table(*rows)).text == expected


def test_html_drops_scripts_styles_and_navigation():
    page = """<meta charset="windows-1252"><title>Site</title><style>p {}</style><nav><button>Home</button></nav>
        <h1>Café <b>hours</b></h1><script>run()</script><p>Open <i>dai</i>ly<br>from\n9.<!-- note --><footer>Legal"""
    assert convert_html(page.encode("cp1252"))[:3] == ("Café hours\nOpen daily\nfrom 9.", "Café hours", True)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("---\ntitle: 'It''s here'\n---\n# Heading", "It's here"),
        ("---\ntitle: Step 1: setup\n---\nText", "Step 1: setup"),
        ("---\ntitle: 1.10\n---\nText", "1.10"),
        ("---\nauthor: Ada\n---\n## Heading\nText", "Heading"),
        ("Text\n\n# Heading", "Heading"),
        ("Text\n\n## Details", ""),
    ],
)
def test_markdown_title(content, expected):
    assert convert_markdown(content, keeps_verbatim=True).title == expected


def test_pdf_joins_wrapped_lines(tmp_path):
    lines = ["Rent", "The tenant pays a monthly rent of 900 euros to the landlord,", "Ada Quill, in ad-", "vance."]
    (path := tmp_path / "lease.pdf").write_bytes(create_pdf(lines, "/Info 5 0 R"))
    assert read_prose(str(path))[:2] == (f"Rent\n{lines[1]} Ada Quill, in advance.", "Lease Terms")


@pytest.mark.parametrize(
    ("content", "message"),
    [(create_pdf([]), "has no text layer"), (create_pdf(["Text"], ENCRYPTION), "is an encrypted"), (b"", "is corrupt")],
    ids=["scanned", "encrypted", "corrupt"],
)
def test_unreadable_pdf_error_names_file(tmp_path, content, message):
    (path := tmp_path / "lease.pdf").write_bytes(content)
    with pytest.raises(TomeError, match=f"lease.pdf {message}"):
        read_prose(str(path))


def test_html_in_undeclared_encoding_is_rejected(tmp_path):
    (path := tmp_path / "menu.html").write_bytes("<p>Café".encode("cp1252"))
    with pytest.raises(TomeError, match=r"menu\.html is not valid"):
        read_prose(str(path))


def get_links(prose):
    return [(prose.text[start:end], entity) for start, end, entity in prose.mentions]


def test_markdown_wiki_links_become_mentions():
    prose = convert_markdown(
        "> [!nota]- Ojo\n\nNació en [[Lugares/Cádiz.md#Historia|la *ciudad*]], ==junto== a [[Jerez#Vino]]. ^a1b2c3\n\n"
        "![[mapa.png|300]]![[Otra nota]] %% [[Borrador]] %%\n\nVer [[#Notas]], [[plan.pdf]] y `[[código]]`.\n\n"
        "| [[Río]] | Mar |\n|-|-|\n| [[Tajo\\|el Tajo]] | Sí |\n| Ebro | No |"
    )
    assert prose.text.split("\n") == [
        "Ojo",
        "Nació en la ciudad, junto a Jerez.",
        "Ver Notas, plan.pdf y [[código]].",
        "Río: el Tajo; Mar: Sí.",
        "Río: Ebro; Mar: No.",
    ]
    rivers = [("Río", "Río"), ("el Tajo", "Tajo"), ("Río", "Río")]
    assert get_links(prose) == [("la ciudad", "Cádiz"), ("Jerez", "Jerez"), *rivers]


@pytest.mark.parametrize(
    "front_matter", ['\n---\ntitle: Tajo\nen: "[[Toledo]]"\n---', '+++\ntitle = "Tajo"\nen = "[[Toledo]]"\n+++']
)
def test_markdown_front_matter_gives_title_and_links(tmp_path, front_matter):
    (path := tmp_path / "a.md").write_text(f"{front_matter}\nUn río.")
    assert [record for _, record, _ in read_texts(str(path), "a")] == [{"id": "a", "title": "Tajo", "text": "Un río."}]
    assert get_links(read_prose(str(path), keeps_verbatim=True)) == [("Toledo", "Toledo")]


def test_remove_first_line_shifts_mentions():
    record = remove_first_line(convert_prose(convert_markdown("# [[Tajo]]\n\nEn [[Toledo]].")))
    assert record == {"text": "En Toledo.", "mentions": [{"start": 3, "end": 9, "entity": "Toledo"}]}


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("See [[1]](https://example.org/a) and [[2]][b].\n\n[b]: b.html", "See [1] and [2]."),
        ("Multiply [[1, 2], [3, 4]] if [[ -f x ]].", "Multiply [[1, 2], [3, 4]] if [[ -f x ]]."),
        ("Use `%%time` or `%%bash` on `a ==b== c` and `x ^mask`", "Use %%time or %%bash on a ==b== c and x ^mask"),
        ("Up 5%% in May and 7%% in June.", "Up 5%% in May and 7%% in June."),
        ("[[_TOC_]]\n\n```\nx = [[1], [2]]\n```", "x = [[1], [2]]"),
    ],
)
def test_standard_markdown_is_not_parsed_as_wiki_syntax(markdown, expected):
    prose = convert_markdown(markdown, keeps_verbatim=True)
    assert (prose.text, prose.mentions) == (expected, ())


def test_wiki_link_may_precede_parenthesis_or_link():
    prose = convert_markdown("[[東京]](首都)、[[大阪]][[京都]]")
    assert [mention.entity for mention in prose.mentions] == ["東京", "大阪", "京都"]
