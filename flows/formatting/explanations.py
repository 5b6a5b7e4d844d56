"""The terminal's form of the results of `ledger why` and `ledger diff`."""

from collections.abc import Sequence
from itertools import groupby

from tessera.flows.formatting.reports import format_scope
from tessera.flows.formatting.text import Row, format_sections, format_table, format_value, join_sections
from tessera.flows.formatting.units import list_unit_rows

MAX_UNIT_ROWS = 10
# The headers of the first and the `change` column, for each section of a diff.
DIFF_HEADERS = {
    "runs": ("", "change"),
    "settings": ("settings", "change"),
    "versions": ("versions", "change"),
    "rates": ("mean rates", "change"),
    "units": ("units", "predicted KL"),
    "results": ("results", "change"),
}


def _describe_release(row: Row) -> str:
    origin = ", in another home" if row["imported"] else ""
    reason = f": {row['why']}" if row["why"] else ""
    return f"{row['action']} by {row['who']} on {row['released_at']:%Y-%m-%d}{origin}{reason}"


def _format_chain_row(item: Row) -> Row:
    result = ", ".join(f"{name} {format_value(value)}" for name, value in item["result"].items())
    return {**item, "created_at": item["created_at"][:19].replace("T", " "), "result": result}


def _format_explanation(row: Row) -> str:
    kind = row["kind"]
    values = {
        format_value(row[kind] if kind == "rung" else f"{kind} {row[kind]}"): row["status"],
        "started": f"{row['request']['command']} on {row['started_at']:%Y-%m-%d %H:%M} UTC" if kind == "run" else None,
        "decision": _describe_release(row) if kind == "alias" else None,
        "checkpoint": row["checkpoint"] if kind in ("alias", "run") else None,
        "aliases": ", ".join(row.get("aliases", [])) or None,
        "model": row.get("model"),
        "scope": format_scope(row["scope"]) if row.get("scope") else None,
        "policy": row.get("policy"),
        "grade": row.get("grade"),
        "because": row["because"],
        "run": row["command"],
    }
    chain = list(map(_format_chain_row, row["chain"]))
    return format_sections([values, list_unit_rows(row.get("costliest_units", [])), chain])


def format_explanations(rows: Sequence[Row]) -> str:
    """Format the `rows` of `ledger why`."""
    if not rows:
        return "No rung has any evidence. `tessera promote` takes some."
    hidden_count = rows[0].get("scopes", 0) - len(rows)
    remedy = "--model narrows them" if rows[0]["kind"] == "rung" else "The `checkpoints` view lists them"
    note = f"{hidden_count:,} more scopes are not shown. {remedy}." if hidden_count > 0 else ""
    return join_sections(*map(_format_explanation, rows), note)


def _format_diff_section(section: str, rows: list[Row]) -> str:
    name_header, change_header = DIFF_HEADERS[section]
    shown_rows = rows[:MAX_UNIT_ROWS] if section == "units" else rows
    table_rows = []
    for row in shown_rows:
        table_row = {name_header: row["name"], "A": format_value(row["a"]) or "-", "B": format_value(row["b"]) or "-"}
        if (change := row["change"]) is not None:
            table_row[change_header] = f"{change:+,}" if type(change) is int else f"{change:+.3g}"
        table_rows.append(table_row)
    notes = [f"{row['name']}: {row['note']}" for row in rows if row["note"]]
    if hidden_count := len(rows) - len(shown_rows):
        notes.append(f"{hidden_count:,} more units differ. --json lists them all.")
    return "\n".join([format_table(table_rows), *notes])


def format_differences(rows: Sequence[Row]) -> str:
    """Format the `rows` of `ledger diff`, with a table for each section."""
    sections = groupby(rows, lambda row: row["section"])
    return join_sections(*(_format_diff_section(name, list(group)) for name, group in sections)) or "Both are one run."
