"""The commands that monitor and cancel runs."""

import sys
import time
from datetime import UTC, datetime

from tessera.errors import InputError
from tessera.flows.cache.progress import get_cancellation_path, get_log_path
from tessera.flows.formatting.text import escape_control_characters
from tessera.flows.options.evidence_commands import CancelOptions, LogsOptions, StatusOptions
from tessera.flows.options.signatures import bind_options
from tessera.flows.type_aliases import JsonObject, Report
from tessera.ledger import Ledger
from tessera.ledger.sql.index import format_sql_literal

POLL_INTERVAL_SECONDS = 0.5
CANCEL_TIMEOUT_SECONDS = 60


def _read_log_lines(ledger: Ledger, run_id: str) -> list[str]:
    """A last line that is still being written is omitted."""
    path = get_log_path(ledger.home, run_id)
    return path.read_text(errors="replace").split("\n")[:-1] if path.exists() else []


def _describe_run(ledger: Ledger, row: JsonObject) -> Report:
    end_time = row["finished_at"] or datetime.now(UTC).replace(tzinfo=None)
    activity = None
    if row["status"] == "running":
        last_line = "".join(_read_log_lines(ledger, row["id"])[-1:])
        activity = " ".join(last_line.split()[1:])  # without its timestamp
    return {
        "run": row["id"],
        **{name: row[name] for name in ("command", "model", "status", "verdict", "error")},
        "seconds": round((end_time - row["started_at"]).total_seconds()),
        "doing": activity,
    }


def _list_statuses(ledger: Ledger, run_id: str | None) -> list[Report]:
    if run_id is None:
        condition = "status = 'running' OR started_at = (SELECT max(started_at) FROM runs)"
    else:
        condition = f"{format_sql_literal(ledger.get_receipt(run_id).id)} IN (id, sweep)"
    rows = ledger.sql(f"FROM runs WHERE {condition} ORDER BY started_at")
    if run_id is not None and not rows:
        raise InputError(f"{run_id} is a receipt, but not a run. `tessera ledger runs` lists the runs.")
    return [_describe_run(ledger, row) for row in rows]


@bind_options(StatusOptions)
def status(options: StatusOptions) -> list[Report]:
    """Return the status of a run, and of its arms if it is a sweep."""
    return _list_statuses(Ledger(options.home), options.run)


@bind_options(LogsOptions)
def logs(options: LogsOptions) -> list[str]:
    """Return the lines of a run's log. With `follow`, print them as they are written and return none."""
    ledger = Ledger(options.home)
    printed_count = 0
    while True:
        run = _list_statuses(ledger, options.run)[0]
        lines = _read_log_lines(ledger, run["run"])
        if not options.follow:
            return lines
        sys.stdout.writelines(f"{escape_control_characters(line)}\n" for line in lines[printed_count:])
        sys.stdout.flush()
        printed_count = len(lines)
        if run["status"] != "running":
            return []
        time.sleep(POLL_INTERVAL_SECONDS)


@bind_options(CancelOptions)
def cancel(options: CancelOptions) -> list[Report]:
    """Ask a run to stop at its next step, and wait up to a minute for that. Its finished work stays in the cache."""
    ledger = Ledger(options.home)
    run = _list_statuses(ledger, options.run)[0]
    if run["status"] != "running":
        raise InputError(f"The run {options.run} is not active: its status is {run['status']}.")
    get_cancellation_path(ledger.home, run["run"]).touch()
    deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
    while (statuses := _list_statuses(ledger, options.run))[0]["status"] == "running" and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
    return statuses
