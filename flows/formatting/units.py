"""The units that cost a checkpoint the most KL, as rows for display."""

from collections.abc import Sequence

from tessera.flows.formatting.text import Row


def list_unit_rows(units: Sequence[Row]) -> list[Row]:
    """Return a row for each of `units`, the `costliest_units` of a report or of an explanation."""
    rows: list[Row] = []
    for unit in units:
        row = {
            "costliest unit": unit["unit"],
            "rung": unit["rung"],
            "predicted KL": f"{unit['predicted_kl']:#.3g}",
            "share": f"{unit['share']:.1%}",
        }
        if "control_rung" in unit:
            row |= {"control's rung": unit["control_rung"], "KL above the control's": f"{unit['excess_kl']:+#.3g}"}
        rows.append(row)
    return rows
