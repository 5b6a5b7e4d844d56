"""Attribution of a checkpoint's KL to its units, by the encoder's second-order prediction for each."""

from typing import TYPE_CHECKING

from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.sql.rows import Row
from tessera.ledger.storage.receipts import Receipt

if TYPE_CHECKING:
    from tessera.ledger.ledger import Ledger

MAX_UNIT_COUNT = 5


def fetch_units(ledger: "Ledger", checkpoint_digest: str | None) -> dict[str, Row]:
    """Return each unit's `rung` and `predicted_kl` by its name. It is empty unless `ledger` records the encoding."""
    quoted_digest = format_sql_literal(checkpoint_digest or "")
    rows = ledger.sql(f"SELECT receipt FROM encodes WHERE checkpoint = {quoted_digest}")
    return dict(ledger.store.read(rows[0]["receipt"]).result["units"]) if rows else {}


def list_costliest_units(ledger: "Ledger", verdict: Receipt) -> list[Row]:
    """Return the units that cost the checkpoint of `verdict` the most KL, or no unit if the verdict is a pass.

    If the checkpoint's KL is above its control's, they are ranked by `excess_kl`, and otherwise by `predicted_kl`.

    Returns:
        Up to MAX_UNIT_COUNT rows: `unit`, `rung`, `predicted_kl`, and its `share` of the sum over all units. With a
        control, also `control_rung` and `excess_kl`, the unit's predicted KL minus that in the control.
    """
    if verdict.result["verdict"] == "pass":
        return []
    units = fetch_units(ledger, verdict.inputs["checkpoint"])
    baseline = ledger.store.read(verdict.inputs["evaluations"][1])
    control_units = fetch_units(ledger, baseline.inputs.get("checkpoint"))  # round-to-nearest has no checkpoint
    has_control = units.keys() == control_units.keys()
    total_kl = sum(unit["predicted_kl"] for unit in units.values())
    rows = []
    for name, unit in units.items():
        predicted_kl = unit["predicted_kl"]
        row = {
            "unit": name,
            "rung": unit["rung"],
            "predicted_kl": predicted_kl,
            "share": predicted_kl / (total_kl or 1),
        }
        if has_control:
            control_unit = control_units[name]
            row |= {"control_rung": control_unit["rung"], "excess_kl": predicted_kl - control_unit["predicted_kl"]}
        rows.append(row)
    sort_key = "excess_kl" if has_control and verdict.result["ratio"] > 1 else "predicted_kl"
    costly_rows = (row for row in rows if row[sort_key] > 0)
    return sorted(costly_rows, key=lambda row: -row[sort_key])[:MAX_UNIT_COUNT]
