"""Explanations of standings: the reason for a status, and the command that would change it."""

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tessera.contracts.runtime import is_compiled_by_default
from tessera.contracts.scope import ServingScope, get_device_type
from tessera.format.rungs import Rung
from tessera.gates.policy import Policy
from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.sql.rows import Row
from tessera.ledger.storage.receipts import Receipt

if TYPE_CHECKING:
    from tessera.ledger.ledger import Ledger

MAX_EXPLAINED_ROWS = 20
# The keys of a receipt's result that its summary in `chain` includes.
SUMMARY_KEYS = ("verdict", "ratio", "kl_mean", "kl_lower", "kl_upper", "level", "faults", "encoded_bytes", "tokens")
TEXT_OPTIONS = ("calibration", "calibration_tokens", "context_length", "eval_text", "eval_tokens")


class Explanation(NamedTuple):
    """The reason for a status, and the shell command that would supply evidence or undo a revocation, if any."""

    reason: str
    command: str | None


def format_promote_command(model: str | None, options: list[str], scope: Mapping[str, Any] | None = None) -> str:
    """Format a shell-quoted `tessera promote` command.

    Args:
        model: The model argument. None gives the placeholder MODEL.
        options: The options that select the subject and the policy, such as `["--rung", "fp8@4"]`.
        scope: A stored scope. The command gets the serving options that reproduce it.
    """
    arguments = ["tessera", "promote", model or "MODEL", *options]
    if scope and scope["mode"]:  # the scope of an endpoint has no mode
        serving = ServingScope.from_dict(scope)
        arguments += ["--engine", serving.runtime["engine"], "--mode", serving.mode, "--device", get_device_type(scope)]
        if serving.execution == "compiled":
            arguments.append("--compiled")
        elif is_compiled_by_default(serving.runtime["engine"], get_device_type(scope)):
            arguments.append("--eager")
        if serving.rank_count != 1:
            arguments += ["--ranks", str(serving.rank_count)]
    return shlex.join(arguments)


def _get_run_inputs(ledger: "Ledger", row: Row) -> dict[str, Any]:
    """Return the inputs of the run that produced `row`, or an empty dict if `ledger` lacks that run.

    Only `run` receipts record paths. Evidence receipts do not.
    """
    if row["run"] and ledger.store.get_path(row["run"]).exists():
        return ledger.store.read(row["run"]).inputs
    return {}


def get_model_argument(ledger: "Ledger", row: Row) -> str | None:
    """Return the model argument of the run that produced `row`, or the row's `model` if `ledger` lacks that run."""
    return (_get_run_inputs(ledger, row) or row).get("model")


def get_policy_options(ledger: "Ledger", row: Row) -> list[str]:
    """Return the command-line options that select the policy of a verdict's `row`. The default policy needs none."""
    if row["policy_settings"] in (None, Policy().settings):
        return []
    run_inputs = _get_run_inputs(ledger, row)
    options = ["--policy", run_inputs.get("policy", f"{row['policy']}.toml")]
    if "against_ceiling" in row["policy_settings"]:
        options += ["--against", run_inputs.get("against", "ALIAS")]
    return options


def _get_text_options(ledger: "Ledger", row: Row, eval_token_count: int | None) -> list[str]:
    """Return the options that select the texts of the run that produced `row`, with `eval_token_count` if given."""
    values: dict[str, Any] = _get_run_inputs(ledger, row) | (
        {"eval_tokens": eval_token_count} if eval_token_count else {}
    )
    options = []
    for name in filter(values.get, TEXT_OPTIONS):
        for value in values[name] if isinstance(values[name], list) else [values[name]]:
            options += [f"--{name.replace('_', '-')}", str(value)]
    return options


def list_revocations(ledger: "Ledger") -> list[Row]:
    """Return a row for each revoked subject: `revoked`, and the columns of the revocation that covers it.

    `revoked` differs from `subject` for a checkpoint that has the same weights as a revoked one.
    """
    return ledger.sql("""
        SELECT covered.subject AS revoked, revocations.*
        FROM revoked_subjects AS covered JOIN revocations ON revocations.subject = cause ORDER BY ALL
    """)


def find_revocation(revocations: list[Row], *subjects: str | None) -> Explanation | None:
    """Explain the first revocation that covers any of `subjects`.

    Args:
        revocations: The result of `list_revocations`.
        subjects: Rungs, checkpoint digests and ids of verdicts. None matches nothing.

    Returns:
        The reason and the command that undoes the revocation, or None if no subject is revoked.
    """
    for row in revocations:
        if row["revoked"] in subjects:
            reason = f"{row['who']} revoked {row['subject']} on {row['created_at']:%Y-%m-%d}: {row['why']}"
            return Explanation(reason, shlex.join(["tessera", "revoke", row["subject"], "--undo", "--why", "REASON"]))
    return None


def _get_subject_options(rung: str, *encoding_options: str) -> list[str]:
    """Return the `promote` options that select `rung`. A ladder's terminal is promoted as the output of `truncate`."""
    return ["--checkpoint", "DIR"] if Rung.parse_stored(rung).ladder else ["--rung", rung, *encoding_options]


def summarize_receipt(receipt: Receipt) -> Row:
    """Return the item of a `chain` for `receipt`."""
    result = {key: receipt.result[key] for key in SUMMARY_KEYS if key in receipt.result}
    return {"receipt": receipt.id, "kind": receipt.kind, "created_at": receipt.created_at, "result": result}


def _describe_staleness(ledger: "Ledger", row: Row) -> str:
    """Say whether the encoder or the runtime of a stale `row` differs from the installed one, and in which versions."""
    recorded = row["scope"]["runtime"]
    identities = ledger.sql("SELECT identity::JSON AS runtime FROM here WHERE starts_with(identity, '{')")
    installed_runtimes = [identity["runtime"] for identity in identities]
    component = "encoder" if recorded in installed_runtimes else "runtime"
    reason = f"its {row['verdict']} was given with another {component} than is installed here"
    if component == "encoder":
        return reason
    for installed in installed_runtimes:
        if installed.keys() == recorded.keys():  # the keys name the engine and the device's kernel compiler
            changes = [
                "Tessera's serving code has changed" if name == "code" else f"{name} {value} is now {installed[name]}"
                for name, value in recorded.items()
                if installed[name] != value
            ]
            return f"{reason}: {', '.join(changes)}"
    return f"{reason}: {recorded['engine']} is not available for {get_device_type(row['scope'])}"


def explain_standing(
    ledger: "Ledger", row: Row, chain: list[Receipt], subject_options: list[str], revocations: list[Row]
) -> Explanation:
    """Explain a `row` of the `rungs` or the `checkpoints` view.

    Args:
        ledger: The ledger that `row` is from.
        row: The standing.
        chain: The receipt of `row`, and its ancestors.
        subject_options: The options of `tessera promote` that select the rung or the checkpoint.
        revocations: The result of `list_revocations`. It may be empty unless `row` is revoked.
    """
    receipt = next(receipt for receipt in chain if receipt.id == row["receipt"])
    subjects = [receipt.id, row["checkpoint"], row["rung"], *receipt.inputs.get("sliced_from", [])]
    if revocation := find_revocation(revocations, *subjects):
        return revocation
    result = receipt.result
    eval_token_count = result["tokens"] + result["more_tokens"] if result.get("more_tokens") else None
    options = subject_options + get_policy_options(ledger, row) + _get_text_options(ledger, row, eval_token_count)
    command = format_promote_command(get_model_argument(ledger, row), options, row["scope"])
    if row["status"] == "stale":
        return Explanation(_describe_staleness(ledger, row), command)
    if row["verdict"] is None:
        reason = "it has been served, but not judged" if row["grade"] else "it has never been served"
        return Explanation(reason, command)
    return Explanation(f"{row['verdict']}: {result['reason']}", command if row["status"] == "unmeasured" else None)


def _build_row_without_evidence(ledger: "Ledger", rung: str, model: str | None) -> Row:
    """Build the result row for a `rung` that the `rungs` view does not list."""
    revocation = find_revocation(list_revocations(ledger), rung)
    promote_command = format_promote_command(model, _get_subject_options(rung))
    explanation = revocation or Explanation("no receipt speaks of it", promote_command)
    return {
        "rung": rung,
        "status": "revoked" if revocation else "unmeasured",
        "because": explanation.reason,
        "command": explanation.command,
        "chain": [],
        "scopes": 0,
        "kind": "rung",
    }


def explain_rungs(ledger: "Ledger", rung: str | None, model: str | None) -> list[Row]:
    """Return the rows of `Ledger.why` for rungs. `rung`, in canonical form, and `model` are optional filters."""
    filters = {"rung": rung, "model": model}
    conditions = [f"{column} = {format_sql_literal(value)}" for column, value in filters.items() if value is not None]
    rows = ledger.sql(f"""
        SELECT *, count(*) OVER () AS scopes FROM rungs WHERE {" AND ".join(conditions) or "true"}
        ORDER BY status <> 'attested', status = 'stale', created_at DESC LIMIT {MAX_EXPLAINED_ROWS}
    """)
    if rung is not None and not rows:
        return [_build_row_without_evidence(ledger, rung, model)]

    revocations = list_revocations(ledger) if any(row["status"] == "revoked" for row in rows) else []
    explained_rows = []
    for row in rows:
        chain = ledger.store.read_with_ancestors([row["receipt"]])
        provenance = next(
            receipt.result
            for receipt in chain
            if receipt.kind == "verify" and receipt.inputs["checkpoint"] == row["checkpoint"]
        )
        options = _get_subject_options(row["rung"], "--recipe", provenance["recipe"], "--effort", provenance["effort"])
        explanation = explain_standing(ledger, row, chain, options, revocations)
        leading_columns = {"rung": row["rung"], "status": row["status"], "because": explanation.reason}
        summaries = list(map(summarize_receipt, chain)) if rung else []
        explained_rows.append(
            leading_columns | row | {"command": explanation.command, "chain": summaries, "kind": "rung"}
        )
    return explained_rows
