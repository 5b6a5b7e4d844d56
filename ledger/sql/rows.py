"""Query results: lists of dicts, which a notebook renders as tables."""

from typing import Any

from tessera.ledger.storage.receipts import DIGEST_PATTERN

type Row = dict[str, Any]

MAX_DISPLAYED_ROWS = 60


def _abbreviate_row(row: Row) -> Row:
    """Drop the nested and null values of `row`, and truncate its digests."""
    scalars = {name: value for name, value in row.items() if not isinstance(value, dict | list | None)}
    return {name: value[:12] if DIGEST_PATTERN.fullmatch(str(value)) else value for name, value in scalars.items()}


class Rows(list[Row]):
    """A list of rows with an HTML representation for Jupyter."""

    def _repr_html_(self) -> str:
        import pandas

        return pandas.DataFrame(list(map(_abbreviate_row, self))).to_html(max_rows=MAX_DISPLAYED_ROWS, na_rep="")
