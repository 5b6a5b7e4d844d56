"""Explanations of the standings of a checkpoint, and of the checkpoint that an alias points at."""

import shlex
from typing import TYPE_CHECKING

from tessera.ledger.analysis.units import list_costliest_units
from tessera.ledger.explain import (
    MAX_EXPLAINED_ROWS,
    Explanation,
    explain_standing,
    find_revocation,
    format_promote_command,
    get_model_argument,
    list_revocations,
    summarize_receipt,
)
from tessera.ledger.sql.index import format_sql_list, format_sql_literal
from tessera.ledger.sql.rows import Row

if TYPE_CHECKING:
    from tessera.ledger.ledger import Ledger

RELEASE_COLUMNS = ("action", "who", "why", "imported")


def _fetch_standings(ledger: "Ledger", digests: list[str]) -> list[Row]:
    """Return the rows of `checkpoints` for `digests`: the attested first, the stale last, and otherwise the latest."""
    return ledger.sql(f"""
        FROM checkpoints WHERE checkpoint IN {format_sql_list(digests)}
        ORDER BY status <> 'attested', status = 'stale', created_at DESC
    """)


def _list_revocations_for(ledger: "Ledger", standings: list[Row]) -> list[Row]:
    return list_revocations(ledger) if any(row["status"] == "revoked" for row in standings) else []


def _explain_standing(ledger: "Ledger", standing: Row, revocations: list[Row]) -> Row:
    """Return the row of `Ledger.why` for a row of the `checkpoints` view."""
    chain = ledger.store.read_with_ancestors([standing["receipt"]])
    explanation = explain_standing(ledger, standing, chain, ["--checkpoint", standing["checkpoint"][:12]], revocations)
    verdict = ledger.store.read(standing["receipt"]) if standing["verdict"] else None
    return {
        "kind": "checkpoint",
        "checkpoint": standing["checkpoint"],
        "status": standing["status"],
        "because": explanation.reason,
        **standing,
        "command": explanation.command,
        "costliest_units": list_costliest_units(ledger, verdict) if verdict else [],
        "chain": list(map(summarize_receipt, chain)),
    }


def _explain_without_standing(ledger: "Ledger", digest: str) -> Row:
    """Return the row of `Ledger.why` for a checkpoint that the `checkpoints` view does not list."""
    quoted_digest = format_sql_literal(digest)
    receipts = ledger.read_receipts(f"(inputs ->> 'checkpoint') = {quoted_digest}")
    builds = ledger.sql(f"FROM builds WHERE checkpoint = {quoted_digest}")
    if revocation := find_revocation(list_revocations(ledger), digest):
        explanation = revocation
    elif any(receipt.kind == "external" for receipt in receipts):
        explanation = Explanation("it is not a Tessera checkpoint, so it can only be a baseline", None)
    else:
        model = get_model_argument(ledger, builds[0]) if builds else None
        reason = "it has never been evaluated against its source" if receipts else "the ledger has no receipt on it"
        explanation = Explanation(reason, format_promote_command(model, ["--checkpoint", "DIR"]))
    return {
        "kind": "checkpoint",
        "checkpoint": digest,
        "status": "revoked" if revocation else "unmeasured",
        "because": explanation.reason,
        "command": explanation.command,
        "costliest_units": [],
        "chain": list(map(summarize_receipt, receipts)),
    }


def explain_checkpoint(ledger: "Ledger", digest: str) -> list[Row]:
    """Return the rows of `Ledger.why` for the checkpoint with the full `digest`, one for each scope and policy."""
    standings = _fetch_standings(ledger, [digest])
    revocations = _list_revocations_for(ledger, standings)
    rows = [_explain_standing(ledger, standing, revocations) for standing in standings[:MAX_EXPLAINED_ROWS]]
    aliases = ledger.sql(f"SELECT alias FROM aliases WHERE checkpoint = {format_sql_literal(digest)} ORDER BY alias")
    shared_columns = {"aliases": [row["alias"] for row in aliases], "scopes": len(standings)}
    return [row | shared_columns for row in rows or [_explain_without_standing(ledger, digest)]]


def explain_releases(ledger: "Ledger", releases: list[Row]) -> list[Row]:
    """Return the row of `Ledger.why` for each of `releases`, which are rows of `aliases` or `imported_aliases`."""
    standings = _fetch_standings(ledger, [release["checkpoint"] for release in releases])
    revocations = _list_revocations_for(ledger, standings)
    rows = []
    for release in releases:
        keys = ("checkpoint", "scope", "policy_settings")
        standing = next((row for row in standings if all(row[key] == release[key] for key in keys)), None)
        if standing:
            row = _explain_standing(ledger, standing, revocations)
        else:  # the ledger lacks the receipt of the verdict
            row = _explain_without_standing(ledger, release["checkpoint"])
        if release["imported"]:
            row["command"] = shlex.join(["tessera", "release", "DIR", "--alias", release["alias"]])
        elif row["status"] == "stale":
            row["command"] = shlex.join(["tessera", "reattest", release["alias"]])
        release_columns = {name: release[name] for name in RELEASE_COLUMNS} | {"released_at": release["created_at"]}
        rows.append({"alias": release["alias"], **row, "kind": "alias", **release_columns})
    return rows


def explain_alias(ledger: "Ledger", alias: str) -> list[Row]:
    """Return the row of `Ledger.why` for this home's `alias`, or else a row for each imported alias of that name."""
    condition = f"alias = {format_sql_literal(alias)}"
    releases = ledger.sql(f"FROM aliases WHERE {condition}") or ledger.sql(f"FROM imported_aliases WHERE {condition}")
    return explain_releases(ledger, releases)
