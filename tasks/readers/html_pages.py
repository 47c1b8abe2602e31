"""Conversion of HTML to text."""

from selectolax.lexbor import LexborHTMLParser, LexborNode

from tome.tasks.readers.prose import Prose, collapse_whitespace, format_table_rows

_NON_CONTENT_SELECTOR = """script, style, noscript, template, svg, iframe, nav, button, select, [hidden], .headerlink,
    [role=navigation], [role=search], [role=banner], [role=contentinfo], body > footer"""
_HEADING_TAGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
_BLOCK_TAGS = _HEADING_TAGS | set(
    """address article aside blockquote br caption dd details div dl dt fieldset figcaption figure footer form header hr
    legend li main ol p pre section summary table td th tr ul""".split()  # noqa: SIM905
)
_MAX_CELL_SPAN = 100  # rows or columns


def convert_html(markup: str | bytes) -> Prose:
    """Returns the content of a page, without scripts, styles and navigation. Bytes use the declared encoding."""
    page = LexborHTMLParser(markup, encoding=True)
    remove_elements(page, _NON_CONTENT_SELECTOR)
    lines = extract_lines(page.body, formats_tables=True) if page.body else []
    heading, page_title, first_heading = (
        _extract_text(node) if (node := page.css_first(selector)) else ""
        for selector in ("h1", "title", ", ".join(_HEADING_TAGS))
    )
    title = heading or page_title or (first_heading if lines[:1] == [first_heading] else "")
    return Prose("\n".join(lines), title, lines[:1] == [heading])


def remove_elements(page: LexborHTMLParser, selector: str) -> None:
    elements = {element.mem_id: element for element in page.css(selector)}  # several selectors may match one element
    for element in reversed(elements.values()):  # descendants first, as removal frees them
        element.decompose()


def _extract_text(node: LexborNode) -> str:
    return " ".join(extract_lines(node))


def extract_lines(root: LexborNode, formats_tables: bool = False) -> list[str]:
    fragments: list[str] = []
    stack: list[LexborNode | None] = [root]  # None ends a block
    while stack:
        if (node := stack.pop()) is None:
            fragments.append("\n")
        elif node.is_text_node:
            fragments.append((node.text_content or "").replace("\n", " "))
        elif node.tag == "pre":
            fragments.append(f"\n{node.text()}\n")
        elif formats_tables and node.tag == "table" and (lines := _convert_table(node)):
            fragments.append("\n".join(["", *lines, ""]))
        elif node.is_element_node:
            boundary = [None] * (node.tag in _BLOCK_TAGS)
            stack += [*boundary, *reversed([*node.iter(include_text=True)]), *boundary]
    return [*filter(None, map(collapse_whitespace, "".join(fragments).split("\n")))]


def _convert_table(table: LexborNode) -> list[str]:
    """Returns the caption and one line per row; no lines if `table` only lays out other content."""
    if table.attributes.get("role") == "presentation" or len(table.css("table")) > 1 or table.css_first("h1"):
        return []
    rows = [cells for row in table.css("tr") if (cells := row.css("th, td"))]
    grid = _expand_spans(rows)
    width = max(map(len, grid), default=0)
    if width < 2 or len(rows) < 2:
        return []
    is_header = [all(map(_is_header_cell, cells)) and len(cells) > 1 for cells in rows]
    first_index = next((index for index, cells in enumerate(rows) if len(cells) > 1), 0)
    if width > 2 and not any(is_header) and rows[first_index][0].tag == "td":  # as word processors export a header
        is_header[first_index] = True

    lines, headers = [*map(_extract_text, table.css("caption"))], list[str]()
    for index, (cells, values) in enumerate(zip(rows, grid, strict=True)):
        if is_header[index] and not all(is_header[index:]):
            previous = headers if index and is_header[index - 1] else []  # the upper row of a multi-row header
            columns = zip([*previous, *[""] * width], values, strict=False)
            headers = [" ".join(filter(None, dict.fromkeys(column))) for column in columns]
        elif len(cells) == 1 and len(set(values)) == 1:
            lines.append(values[0])
        elif not headers and len(values) == 2 and values[1]:
            lines += format_table_rows(values[:1], [values[1:]])
        else:
            lines += format_table_rows(headers, [values]) if any(values) else []
    return lines


def _is_header_cell(cell: LexborNode) -> bool:
    section = cell.parent and cell.parent.parent
    return cell.tag == "th" or (section is not None and section.tag == "thead") or not cell.text().strip()


def _expand_spans(rows: list[list[LexborNode]]) -> list[list[str]]:
    """Returns the text at each row and column, repeating a cell over its `rowspan` and `colspan`."""
    grid: list[dict[int, str]] = [{} for _ in rows]
    for index, cells in enumerate(rows):
        column = 0
        for cell in cells:
            while column in grid[index]:
                column += 1
            values = dict.fromkeys(range(column, column + _parse_span(cell, "colspan")), _extract_text(cell))
            for row in grid[index : index + _parse_span(cell, "rowspan")]:
                row |= values
    return [[row.get(column, "") for column in range(max(row) + 1)] for row in grid]


def _parse_span(cell: LexborNode, attribute: str) -> int:
    value = (cell.attributes.get(attribute) or "").strip()[:4]
    return min(max(int(value), 1), _MAX_CELL_SPAN) if value.isdecimal() else 1
