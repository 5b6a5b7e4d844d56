"""`tessera ledger` and `tessera contract`, which call the methods of `Ledger` and `Contract`.

cyclopts generates their arguments and help from these functions. They need no option model, and so start quickly.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Literal

from cyclopts import Parameter

import tessera
from tessera.cli.commands import CommandOutput
from tessera.errors import InputError
from tessera.flows.formatting import evidence, explanations
from tessera.flows.formatting.reports import format_summary
from tessera.flows.formatting.text import format_csv, format_json, format_table

SHORT_DIGEST_COMPARISON = re.compile(r"=\s*('[0-9a-f]{12}')")


def _build_table_output(rows: object, *hidden_columns: str) -> CommandOutput:
    return CommandOutput(rows, partial(format_table, hidden_columns=hidden_columns))


def list_runs() -> CommandOutput:
    """List the runs, latest first."""
    return _build_table_output(tessera.Ledger().runs(), "sweep", "finished_at", "request")


def show_receipts(identifier: str, /) -> CommandOutput:
    """Print a receipt, or the receipts of a run or a checkpoint.

    Args:
        identifier: A run's or a receipt's id, or a checkpoint's digest, or a prefix of one.
    """
    return CommandOutput(tessera.Ledger().show(identifier), evidence.format_receipts)


def list_rungs() -> CommandOutput:
    """List each rung's status, by scope and policy."""
    return _build_table_output(tessera.Ledger().rungs(), "policy_settings", "scope", "run", "checkpoint", "created_at")


def explain_subject(subject: str | None = None, /, *, model: str | None = None) -> CommandOutput:
    """Explain the status of a rung, an alias, a checkpoint or a run, and what evidence is missing.

    Args:
        subject: A rung such as fp8@4, an alias, a checkpoint's directory or digest, or a run. Default: every rung.
        model: Only this model's rungs, named as in `tessera ledger rungs`.
    """
    return CommandOutput(tessera.Ledger().why(subject, model), explanations.format_explanations)


def diff_runs(a: str, b: str, /) -> CommandOutput:
    """Show what differs between two runs: settings, library versions, rates and results.

    Args:
        a: A run, or an alias or a checkpoint, which stands for its run.
        b: The other run, likewise.
    """
    return CommandOutput(tessera.Ledger().diff(a, b), explanations.format_differences)


def list_aliases(name: str | None = None, /) -> CommandOutput:
    """List the aliases, or the history of one.

    Args:
        name: The alias whose history to list.
    """
    return _build_table_output(tessera.Ledger().aliases(name), "scope", "previous", "number", "policy_settings")


def list_conflicts() -> CommandOutput:
    """List the decisions that disagree, and which of them takes precedence."""
    return _build_table_output(tessera.Ledger().conflicts())


def run_query(
    query: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    format: Literal["table", "csv", "json", "parquet"] = "table",
) -> CommandOutput:
    """Run a read-only query.

    Args:
        query: One SELECT statement in DuckDB's SQL.
        format: The output format. Default: table.
    """
    ledger = tessera.Ledger()
    if format == "parquet":
        if sys.stdout.isatty():
            raise InputError("Parquet is not for a terminal. Send it to a file, with > rows.parquet.")
        return _build_table_output(ledger.fetch_parquet(query))
    if format == "csv":
        return _build_table_output(format_csv(*ledger.fetch_columns_and_rows(query)).encode())
    rows = ledger.sql(query)
    if not rows and (match := SHORT_DIGEST_COMPARISON.search(query)):
        print(f"tessera: the views hold whole digests. To match a prefix, write ^@ {match[1]}.", file=sys.stderr)
    return _build_table_output(rows if format == "table" else f"{format_json(rows)}\n".encode())


def verify_receipts() -> CommandOutput:
    """Find any altered or missing receipt."""
    return CommandOutput(tessera.Ledger().verify(), evidence.format_verification)


def export_receipts(*, out: str, evidence: bool = False) -> CommandOutput:
    """Write the receipts into one compressed file.

    Args:
        out: The file to write. An existing file is not overwritten.
        evidence: Omit runs and releases, and with them this machine's paths.
    """
    return CommandOutput(tessera.Ledger().export(out, evidence), format_summary)


def import_receipts(file: str, /, *more_files: str) -> CommandOutput:
    """Add the receipts of other ledgers.

    Args:
        file: A file that `tessera ledger export` wrote.
        more_files: Further such files.
    """
    return CommandOutput(tessera.Ledger().merge(file, *more_files), evidence.format_import)


def rebuild_index() -> CommandOutput:
    """Rebuild the DuckDB file from the receipts."""
    return CommandOutput(tessera.Ledger().rebuild(), format_summary)


def record_tests(file: str, /, *, commit: str | None = None, device: str | None = None) -> CommandOutput:
    """Record a test run.

    Args:
        file: JUnit XML, as `pytest --junitxml` writes it.
        commit: Default: the Git commit of the working directory.
        device: Default: this machine's architecture, such as sm_90.
    """
    if device is None:
        from tessera.models.devices import choose_device  # imports torch
        from tessera.serving.identity import get_architecture

        device = get_architecture(choose_device(None).type)
    return CommandOutput(tessera.Ledger().record_tests(file, device, commit), format_summary)


PackagedFlag = Annotated[bool, Parameter(help="Use the contract that comes with Tessera instead of the home's.")]


def show_contract(*, packaged: PackagedFlag = False) -> CommandOutput:
    """Print what is servable and what is attested."""
    return CommandOutput(tessera.Contract(packaged=packaged).show(), evidence.format_contract)


def export_contract(*, out: str | None = None, packaged: PackagedFlag = False) -> CommandOutput:
    """Write the contract as JSON.

    Args:
        out: The file to write. With --packaged and without this, the packaged contract is regenerated in place.
    """
    return CommandOutput(tessera.Contract(packaged=packaged).export(out), format_summary)


def check_contract(file: str | None = None, /, *, packaged: PackagedFlag = False) -> CommandOutput:
    """Check a contract against the schema and its receipts.

    Args:
        file: Default: the packaged contract.
    """
    return CommandOutput(tessera.Contract(packaged=packaged).check(file), format_summary)


def show_schema() -> CommandOutput:
    """Print the contract's JSON Schema."""
    return CommandOutput(tessera.Contract().schema(), partial(json.dumps, indent=2))


GROUP_SUMMARIES = {
    "ledger": "Query and exchange the evidence under TESSERA_HOME.",
    "contract": "Show, export or check the runtime contract that the ledger gives.",
}
LEDGER_COMMANDS: Mapping[str, Callable[..., CommandOutput]] = {
    "runs": list_runs,
    "show": show_receipts,
    "rungs": list_rungs,
    "why": explain_subject,
    "diff": diff_runs,
    "aliases": list_aliases,
    "conflicts": list_conflicts,
    "sql": run_query,
    "verify": verify_receipts,
    "export": export_receipts,
    "import": import_receipts,
    "rebuild": rebuild_index,
    "tests": record_tests,
}
CONTRACT_COMMANDS: Mapping[str, Callable[..., CommandOutput]] = {
    "show": show_contract,
    "export": export_contract,
    "check": check_contract,
    "schema": show_schema,
}
GROUPS = {"ledger": LEDGER_COMMANDS, "contract": CONTRACT_COMMANDS}
