"""A run as the ledger records it, and the explanation of its outcome."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tessera.ledger.analysis.units import list_costliest_units
from tessera.ledger.explain import summarize_receipt
from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.sql.rows import Row
from tessera.ledger.storage.receipts import Receipt

if TYPE_CHECKING:
    from tessera.ledger.ledger import Ledger


@dataclass(frozen=True)
class RecordedRun:
    """A run's row of the `runs` view, and its receipts as `Ledger.show` orders them, its `run` receipt first."""

    row: Row
    receipts: list[Receipt]

    @classmethod
    def load(cls, ledger: "Ledger", run_id: str) -> Self:
        """Read the run with the full id `run_id` from `ledger`."""
        quoted_id = format_sql_literal(run_id)
        (row,) = ledger.sql(f"FROM runs WHERE id = {quoted_id} ORDER BY finished_at LIMIT 1")
        return cls(row, ledger.read_receipts(f"{quoted_id} IN (id, run)"))

    def find_receipt(self, *kinds: str) -> Receipt | None:
        """Return the latest receipt of one of `kinds` that is on the run's own checkpoint, not on a baseline."""
        digest = self.row["checkpoint"]
        receipts = (receipt for receipt in reversed(self.receipts) if digest and receipt.kind in kinds)
        return next((receipt for receipt in receipts if receipt.inputs.get("checkpoint") == digest), None)

    @property
    def reason(self) -> str | None:
        """The reason of the verdict that decided the run, if there is one."""
        verdicts = filter(None, map(self.find_receipt, ("target_verdict", "verdict")))
        results = (verdict.result for verdict in verdicts)
        return next((result["reason"] for result in results if result["verdict"] == self.row["verdict"]), None)


def _describe_outcome(run: RecordedRun) -> str:
    row = run.row
    if run.reason:
        return f"{row['verdict']}: {run.reason}"
    if row["error"]:
        return str(row["error"])
    if row["status"] != "done":
        stages = [receipt.kind for receipt in run.receipts if receipt.key]
        progress = f"its last recorded stage is {stages[-1]}" if stages else "it has recorded no stage"
        return f"it {'is' if row['status'] == 'running' else 'was'} {row['status']}, and {progress}"
    if evaluation := run.find_receipt("evaluate"):
        return f"it measured a KL of {evaluation.result['kl_mean']:.4g}, which attests nothing without a verdict"
    return "each of its arms has a verdict" if row["command"] == "sweep" else f"{row['command']} records no verdict"


def _suggest_command(run: RecordedRun, verdict: Receipt | None) -> str | None:
    short_id = run.row["id"][:12]
    if run.row["status"] != "done":
        return f"tessera logs {short_id}"
    return f"tessera gate --extend {short_id}" if verdict and verdict.result["more_tokens"] else None


def _explain_run(ledger: "Ledger", run: RecordedRun, has_chain: bool) -> Row:
    row = run.row
    verdict = run.find_receipt("verdict")
    stages = (receipt for receipt in run.receipts if receipt.key and has_chain)
    return {
        "kind": "run",
        "run": row["id"],
        "status": row["status"],
        "because": _describe_outcome(run),
        **{name: row[name] for name in ("verdict", "model", "checkpoint", "started_at", "finished_at", "request")},
        "policy": verdict and verdict.inputs["policy"]["name"],
        "scope": verdict and verdict.inputs["scope"],
        "command": _suggest_command(run, run.find_receipt("target_verdict") or verdict),
        "costliest_units": list_costliest_units(ledger, verdict) if verdict else [],
        "chain": [summarize_receipt(receipt) | {"reused": receipt.run != row["id"]} for receipt in stages],
    }


def explain_run(ledger: "Ledger", run_id: str) -> list[Row]:
    """Return the row of `Ledger.why` for the run `run_id` and then, without their chains, those of a sweep's arms."""
    arms = ledger.sql(f"SELECT id FROM runs WHERE sweep = {format_sql_literal(run_id)} ORDER BY started_at")
    run_ids = [run_id, *(arm["id"] for arm in arms)]
    return [_explain_run(ledger, RecordedRun.load(ledger, item), has_chain=item == run_id) for item in run_ids]
