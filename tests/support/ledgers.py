"""Helpers that populate and inspect a ledger."""

from pathlib import Path

import duckdb

from tessera.checkpoint.manifest import read_manifest
from tessera.contracts.attested import describe_attestation
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt

SAMPLE_DIGEST = "ab" * 32


def append_notes(ledger, count=3):
    """Append `count` receipts that no view interprets to `ledger`, update its index, and return their ids."""
    receipt_ids = [ledger.append(Receipt("note", {"number": number})).id for number in range(count)]
    ledger.publish()
    return receipt_ids


def query_receipt_ids(ledger):
    """Return the sorted ids that a query on `ledger` sees."""
    return sorted(row["id"] for row in ledger.sql("SELECT id FROM receipts"))


def read_indexed_ids(ledger):
    """Return the sorted ids that a notebook sees in the DuckDB file of `ledger`."""
    with duckdb.connect(ledger.index.path, read_only=True) as connection:
        return sorted(row[0] for row in connection.execute("SELECT id FROM receipts").fetchall())


def list_rung_standings(rung="fp8@3"):
    """Return (status, grade) for each standing of `rung` in the current home."""
    return [(row["status"], row["grade"]) for row in Ledger().rungs() if row["rung"] == rung]


def describe_promoted_checkpoint(report, **scope_overrides):
    """Return the sentence that the vLLM plugin logs for the checkpoint of a promotion's `report`."""
    rungs = read_manifest(Path(report["checkpoint"])).rungs
    return describe_attestation(report["digest"], rungs, report["scope"] | scope_overrides)
