"""The differences between two runs: in settings, library versions, rates and results."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tessera.errors import InputError
from tessera.format.rungs import Rung
from tessera.ledger.analysis.runs import RecordedRun
from tessera.ledger.analysis.subjects import resolve_subject
from tessera.ledger.analysis.units import fetch_units
from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.sql.rows import Row
from tessera.ledger.storage.receipts import Receipt

if TYPE_CHECKING:
    from tessera.ledger.ledger import Ledger

type Values = dict[str, Any]

# The recorded values that are compared, as {name in the result: key in the receipt}, by the kind of receipt.
BUILD_SETTINGS = {
    "source digest": "source",
    "calibration digest": "calibration",
    **{key: key for key in ("recipe", "effort", "seed")},
}
SERVING_SETTINGS = {
    "evaluation text digest": "text",
    **{key: key for key in ("mode", "execution", "ranks", "architecture")},
}
BUILD_RESULTS = ("bits_per_weight", "encoded_bytes", "file_bytes")
EVALUATION_RESULTS = (
    "kl_mean", "kl_median", "kl_p99", "kl_max", "kl_lower", "kl_upper", "perplexity_ratio", "top_agreement", "tokens"
)  # fmt: skip
VERDICT_RESULTS = ("ratio", "predicted_ratio", "against_ratio")


def _load_run(ledger: "Ledger", argument: str) -> RecordedRun:
    """Load the run that `argument` names, the run that attested an alias, or a checkpoint's latest run."""
    kind, identifier = resolve_subject(ledger, argument)
    quoted = format_sql_literal(identifier)
    conditions = {
        "run": f"id = {quoted}",
        "checkpoint": f"checkpoint = {quoted}",
        "alias": f"""id IN (
            SELECT run FROM indexed WHERE id IN (
                SELECT parents[1] FROM indexed WHERE id IN (SELECT receipt FROM aliases WHERE alias = {quoted})
            )
        )""",
    }
    if kind not in conditions:
        raise InputError(f"{argument} is a rung. Give a run, an alias or a checkpoint.")
    rows = ledger.sql(f"SELECT id FROM runs WHERE {conditions[kind]} ORDER BY verdict ISNULL, started_at DESC LIMIT 1")
    if not rows:
        raise InputError(f"The ledger has no run of the {kind} {argument}. `tessera ledger runs` lists the runs.")
    return RecordedRun.load(ledger, rows[0]["id"])


def _add_prefix(prefix: str, values: Mapping[str, Any]) -> Values:
    return {f"{prefix} {name}": value for name, value in values.items()}


def _collect_settings(run: RecordedRun) -> Values:
    """The options that the run was given, overridden by the values that its stages recorded, defaults included."""
    settings = dict(run.row["request"])
    if build := run.find_receipt("verify"):
        settings |= {name: build.result.get(key) for name, key in BUILD_SETTINGS.items()}
        settings["revision"] = build.inputs.get("revision")
    if evaluation := run.find_receipt("evaluate", "bound"):
        settings |= {name: evaluation.inputs.get(key) for name, key in SERVING_SETTINGS.items()}
        settings["engine"] = evaluation.inputs.get("runtime", {}).get("engine")
    if verdict := run.find_receipt("verdict"):
        settings |= _add_prefix("policy", verdict.inputs["policy"])
    return settings


def _collect_versions(run: RecordedRun) -> Values:
    """The versions in the run's own process, and then those in the engine's, which may be another environment."""
    versions = dict(run.receipts[0].result.get("versions", {}))
    versions["code digest"] = next((receipt.inputs.get("software") for receipt in run.receipts if receipt.key), None)
    if build := run.find_receipt("verify"):
        versions["encoder digest"] = build.result["encoder"]
    if evaluation := run.find_receipt("evaluate"):
        runtime = evaluation.inputs["runtime"]
        versions |= _add_prefix("serving", {name: value for name, value in runtime.items() if name != "engine"})
    return versions


def _collect_results(run: RecordedRun) -> Values:
    row = run.row
    results = {name: row[name] for name in ("status", "verdict", "error", "checkpoint")} | {"reason": run.reason}
    sources = [
        (run.find_receipt("verify", "external"), BUILD_RESULTS),
        (evaluation := run.find_receipt("evaluate", "bound"), EVALUATION_RESULTS),
        (run.find_receipt("verdict"), VERDICT_RESULTS),
    ]
    for receipt, keys in sources:
        results |= {key: receipt.result.get(key) for key in keys} if receipt else {}
    for domain in evaluation.result.get("domains", []) if evaluation else []:
        results[f"kl_mean on {domain['domain']}"] = domain.get("kl_mean")
    if tasks := run.find_receipt("tasks"):
        scores = (score for score in tasks.result["scores"] if not score["is_subtask"])
        results |= {f"{score['task']} {score['metric']},{score['filter']}": score["score"] for score in scores}
    if row["finished_at"]:
        results["seconds"] = round((row["finished_at"] - row["started_at"]).total_seconds(), 1)
    return results


def _collect_units(ledger: "Ledger", run: RecordedRun) -> dict[str, Row]:
    """The units of the run's checkpoint. A run without one, such as `plan`, has those of its allocation."""
    if run.row["checkpoint"]:
        return fetch_units(ledger, run.row["checkpoint"])
    allocations = [receipt.result["units"] for receipt in run.receipts if receipt.kind == "allocate"]
    return {name: {"rung": rung} for allocation in allocations[-1:] for name, rung in allocation.items()}


def _compute_mean_rates(units: Mapping[str, Row]) -> Values:
    """Return the mean rate of the units whose names differ only in layer and expert indices."""
    rates_by_rung = {rung: Rung.parse_stored(rung).q256 / 256 for rung in {unit["rung"] for unit in units.values()}}
    rates_by_pattern = defaultdict(list)
    for name, unit in units.items():
        rates_by_pattern[re.sub(r"\b\d+\b", "*", name)].append(rates_by_rung[unit["rung"]])
    return {pattern: round(sum(rates) / len(rates), 4) for pattern, rates in rates_by_pattern.items()}


def _compare_values(section: str, first: Values, second: Values) -> list[Row]:
    """Return a row for each name whose value differs. `change` is the difference of two numbers, or else None."""
    rows = []
    for name in first | second:
        a: Any = first.get(name)
        b: Any = second.get(name)
        if a != b:
            change = b - a if type(a) in (int, float) and type(b) in (int, float) else None
            rows.append({"section": section, "name": name, "a": a, "b": b, "change": change, "note": None})
    return rows


def _compare_units(first: dict[str, Row], second: dict[str, Row]) -> list[Row]:
    """Return a row for each unit whose rung differs. `change` is in predicted KL, and the largest comes first."""
    first_rungs, second_rungs = ({name: unit["rung"] for name, unit in units.items()} for units in (first, second))
    rows = _compare_values("units", first_rungs, second_rungs)
    for row in rows:
        first_kl, second_kl = (units.get(row["name"], {}).get("predicted_kl") for units in (first, second))
        row["change"] = None if first_kl is None or second_kl is None else second_kl - first_kl
    return sorted(rows, key=lambda row: -abs(row["change"] or 0))


def _describe_kl_change(first: Receipt, second: Receipt) -> str:
    """Return the paired ratio of the KL of two `evaluate` receipts, if they scored the same sequences."""
    if any(first.inputs[key] != second.inputs[key] for key in ("teacher", "text")):
        return "not comparable: the teacher or the text differs"
    from tessera.gates.intervals import compute_ratio_interval  # imports SciPy

    ratio = compute_ratio_interval(second.result["sequence_kl"], first.result["sequence_kl"])
    return f"{ratio.value:.3f} times (95%: {ratio.low:.3f} to {ratio.high:.3f})"


def diff_runs(ledger: "Ledger", first_argument: str, second_argument: str) -> list[Row]:
    """Implement `Ledger.diff`, which documents the arguments and the result."""
    first = _load_run(ledger, first_argument)
    second = _load_run(ledger, second_argument)
    if first.row["id"] == second.row["id"]:
        return []
    rows = _compare_values("runs", {"run": first.row["id"]}, {"run": second.row["id"]})
    rows += _compare_values("settings", _collect_settings(first), _collect_settings(second))
    rows += _compare_values("versions", _collect_versions(first), _collect_versions(second))
    first_units = _collect_units(ledger, first)
    second_units = _collect_units(ledger, second)
    rows += _compare_values("rates", _compute_mean_rates(first_units), _compute_mean_rates(second_units))
    if first_units and second_units:
        rows += _compare_units(first_units, second_units)
    rows += _compare_values("results", _collect_results(first), _collect_results(second))
    first_evaluation = first.find_receipt("evaluate")
    second_evaluation = second.find_receipt("evaluate")
    for row in rows:
        if row["name"] == "kl_mean" and first_evaluation and second_evaluation:
            row["note"] = _describe_kl_change(first_evaluation, second_evaluation)
    return rows
