"""Generic formats: tables and fields for a terminal, JSON and CSV."""

import csv
import io
import json
import re
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

type Row = Mapping[str, Any]
type Section = Row | Sequence[Row]  # fields, or the rows of a table

MAX_CELL_WIDTH = 100
DIGEST_OUTSIDE_PATH = re.compile(r"(?<![/\w])([0-9a-f]{12})[0-9a-f]{52}\b")
FORMULA_PREFIXES = tuple("=+-@\t\r\n")


def format_json(value: object, indent: int | None = 2) -> str:
    """Serialize `value`. Decimals become floats, times strings and NaN null, since a query can return them."""
    text = json.dumps(value, default=lambda item: float(item) if isinstance(item, Decimal) else str(item))
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)


def _format_csv_cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES):
        return f"'{value}"  # a spreadsheet would evaluate it
    return format_json(value, None) if isinstance(value, dict | list) else value


def format_csv(columns: Sequence[str], rows: Sequence[Row]) -> str:
    """Serialize `rows` under the header `columns`. Text that resembles a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    records = [columns, *(row.values() for row in rows)]
    csv.writer(buffer).writerows(map(_format_csv_cell, record) for record in records)
    return buffer.getvalue()


def escape_control_characters(text: str) -> str:
    """Escape what is not printable in `text`. Names from models and plans must not be able to control the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_lines(lines: Sequence[str]) -> str:
    """Join `lines`, escaping control characters."""
    return "\n".join(map(escape_control_characters, lines))


def format_value(value: object) -> str:
    """Format `value` on one line: numbers rounded or grouped, containers as JSON, and digests shortened."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.5g}"
    if type(value) is int:
        return f"{value:,}"
    text = json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
    return DIGEST_OUTSIDE_PATH.sub(r"\1", escape_control_characters(text))


def _format_cell(value: object) -> str:
    text = format_value(value)
    return text if len(text) <= MAX_CELL_WIDTH else text[: MAX_CELL_WIDTH - 3] + "..."


def list_columns(rows: Sequence[Row]) -> list[str]:
    """Return the keys of `rows`, in order of first appearance."""
    return list({name: None for row in rows for name in row})


def format_table(rows: Sequence[Row], hidden_columns: Collection[str] = ()) -> str:
    """Align `rows` in columns, omitting `hidden_columns`."""
    if not rows:
        return "(no rows)"
    columns = [name for name in list_columns(rows) if name not in hidden_columns]
    lines = [list(map(escape_control_characters, columns))]
    lines += ([_format_cell(row.get(name)) for name in columns] for row in rows)
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    aligners = [
        str.rjust if any(type(row.get(name)) in (int, float) for row in rows) else str.ljust for name in columns
    ]
    return "\n".join(
        "  ".join(align(cell, width) for cell, width, align in zip(cells, widths, aligners, strict=True)).rstrip()
        for cells in lines
    )


def format_fields(values: Row) -> str:
    """Format each item of `values` that is not None as a line with its name and its value."""
    width = max(map(len, values))
    return "\n".join(f"{name:<{width}}  {format_value(value)}" for name, value in values.items() if value is not None)


def join_sections(*sections: str) -> str:
    """Join the non-empty `sections` with blank lines."""
    return "\n\n".join(filter(None, sections))


def format_sections(sections: Sequence[Section]) -> str:
    """Format the non-empty `sections` for a terminal."""
    present = filter(None, sections)
    return join_sections(
        *(format_fields(item) if isinstance(item, Mapping) else format_table(item) for item in present)
    )
