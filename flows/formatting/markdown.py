"""The Markdown summary that --summary writes. GitHub and GitLab render it."""

from collections.abc import Iterable, Mapping, Sequence

from tessera.flows.formatting.text import Section, format_value, list_columns
from tessera.ledger.reports.templates import escape_markdown

SUMMARY_HEADER = "<!-- tessera summary -->"
LEADING_FIELDS = ("verdict", "reason")  # the document starts with these


def _format_text(value: object) -> str:
    return escape_markdown(format_value(value))


def _format_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(_format_text, cells))} |"


def _format_section(section: Section) -> str:
    """Format fields as a list, and rows as a table."""
    if isinstance(section, Mapping):
        names = (name for name, value in section.items() if value is not None and name not in LEADING_FIELDS)
        return "\n".join(f"- **{_format_text(name)}**: {_format_text(section[name])}" for name in names)
    columns = list_columns(section)
    rows = (_format_row(map(row.get, columns)) for row in section)
    return "\n".join([_format_row(columns), "|---" * len(columns) + "|", *rows])


def format_markdown_summary(title: str, outcome: str, reason: str | None, sections: Sequence[Section]) -> str:
    """Return a document with a heading of `title` and `outcome`, then `reason` if given, and then `sections`."""
    heading = f"{SUMMARY_HEADER}\n### {_format_text(title)}: {outcome}"
    paragraph = reason and f"**Reason**: {_format_text(reason)}"
    return "\n\n".join(filter(None, [heading, paragraph, *map(_format_section, filter(None, sections))])) + "\n\n"
