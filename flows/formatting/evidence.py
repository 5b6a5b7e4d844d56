"""The terminal's form of the results of commands that read the ledger."""

import json
from collections.abc import Sequence

from tessera.flows.formatting.reports import format_scope
from tessera.flows.formatting.text import Row, format_fields, format_lines, format_table, join_sections

IMPORT_SECTION_TITLES = {
    "differing_aliases": "Imported aliases that differ from this home's, which stay as they were",
    "conflicts": "Conflicts, in which the safe side stands",
}


def format_receipts(receipts: Sequence[Row]) -> str:
    """Format one receipt in full, or a run's `receipts` as a table."""
    if len(receipts) == 1:
        return json.dumps(receipts[0], indent=2, default=str)
    return format_table(receipts, ("run", "key", "inputs", "parents", "files"))


def format_admission(report: Row) -> str:
    """Format the `report` of `admit`."""
    values = {name: report[name] for name in ("level", "why", "checkpoint", "digest", "receipt", "command")}
    return format_fields(values | {"target": format_scope(report["scope"])})


def format_verification(report: Row) -> str:
    """Format the `report` of `ledger verify`."""
    damaged = [f"{kind} {receipt_id}" for kind in ("altered", "missing") for receipt_id in report[kind]]
    return format_lines([*damaged, f"{report['receipts']:,} receipts, and {len(damaged):,} altered or missing"])


def format_import(rows: Sequence[Row]) -> str:
    """Format the `rows` of `ledger import`, with the differences that remain after the last file."""
    sections = [
        f"{title}\n{format_table(rows[-1][key])}" for key, title in IMPORT_SECTION_TITLES.items() if rows[-1][key]
    ]
    return join_sections(format_table(rows, IMPORT_SECTION_TITLES), *sections)


def format_reattestation(report: Row) -> str:
    """Format the `report` of `reattest`."""
    return format_fields(
        {
            "verdict": f"{report['verdict']}: {report['reason']}",
            "alias": report["alias"],
            "target": format_scope(report["scope"]),
            "policy": report["policy"]["name"],
            "KL": report["kl_mean"],
            "recorded KL": report["recorded_kl_mean"],
            "baselines not served again": ", ".join(report["reused_baselines"]) or None,
            "receipt": report["receipt"],
            "run": report["run"],
        }
    )


def format_garbage_collection(report: Row) -> str:
    """Format the `report` of `gc`."""
    paths = format_lines([f"{path}  {content}" for path, content in report["contents"].items()])
    total = f"{'would free' if report['dry_run'] else 'freed'} {report['freed_bytes']:,} bytes"
    return f"{paths}\n{total}".lstrip()


def format_contract(contract: Row) -> str:
    """Format the engines and the attestations of `contract`."""
    tables = {"Engines": [{"engine": name, **capabilities} for name, capabilities in contract["engines"].items()]}
    for key in ("rungs", "checkpoints"):
        tables[key.title()] = [entry | {"scope": format_scope(entry["scope"])} for entry in contract[key]]
    hidden_columns = ("policy_settings", "is_default_policy", "reason")
    return join_sections(*(f"{title}\n{format_table(rows, hidden_columns)}" for title, rows in tables.items()))
