"""Whether a checkpoint is readable, servable or attested for a target runtime, and why."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tessera.checkpoint.ranks import validate_rank_count
from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.attested import select_entry
from tessera.contracts.runtime import Target, is_compiled_by_default, validate_servable
from tessera.contracts.scope import Scope, ServingScope, get_device_type
from tessera.errors import CheckError, InputError
from tessera.flows.options.base import expand_path
from tessera.flows.options.evidence_commands import AdmissionOptions, Level
from tessera.flows.type_aliases import JsonObject, Report
from tessera.gates.policy import Policy
from tessera.ledger import Ledger
from tessera.ledger.explain import (
    find_revocation,
    format_promote_command,
    get_model_argument,
    list_revocations,
)
from tessera.ledger.sql.index import format_sql_literal
from tessera.serving.identity import build_scope, build_serving_scope, select_default_engine


class Attestation(NamedTuple):
    """Whether the ledger attests a checkpoint.

    Attributes:
        receipt_id: The pass that attests it, or None.
        remedy: The command that would attest it, where that is not `tessera promote`.
        is_stale: Whether it is attested in another scope, and has no verdict in this one.
    """

    receipt_id: str | None
    reason: str
    remedy: str | None = None
    is_stale: bool = False


@dataclass(frozen=True)
class Admission:
    """The level that a checkpoint reaches in a scope.

    Attributes:
        receipt_id: The pass that attests it, if `level` is `attested`.
        command: The command that would supply the missing evidence, if there is one.
    """

    level: Level
    scope: Scope
    reason: str
    receipt_id: str | None = None
    command: str | None = None

    def to_dict(self) -> Report:
        """Serialize with the keys of the report of `admit`."""
        evidence = {"why": self.reason, "receipt": self.receipt_id, "command": self.command}
        return {"level": self.level, "scope": self.scope.to_dict(), **evidence}


def resolve_attestation(
    ledger: Ledger, digest: str, scope: JsonObject, policy_settings: JsonObject | None
) -> Attestation:
    """Look a checkpoint up in the ledger's `standings`. Call `ledger.validate_journal` first.

    Args:
        ledger: The evidence.
        digest: The checkpoint's digest.
        scope: The scope as the ledger stores it.
        policy_settings: The policy that it must have passed under, or None to let the default policy decide.
    """
    entries = ledger.get_standings(f"subject = {format_sql_literal(digest)}")
    entry, reason = select_entry(entries, scope, policy_settings)
    if entry and entry["status"] == "attested":
        return Attestation(entry["receipt"], reason)
    subjects = [digest]
    if entry:
        verdict = ledger.store.read(entry["receipt"])
        subjects += [verdict.id, verdict.inputs["rung"], *verdict.inputs["sliced_from"]]
    if revocation := find_revocation(list_revocations(ledger), *subjects):
        return Attestation(None, *revocation)
    if entry and entry["status"] == "failed":
        reason += ". That applies until a pass covers its text, or it is revoked"
    has_other_pass = any(other["status"] == "attested" and other["scope"] == scope for other in entries)
    if policy_settings is None and has_other_pass:
        reason += ". It has passed under another policy, which --policy selects"
    is_stale = entry is None and any(other["status"] == "attested" for other in entries)
    return Attestation(None, reason, is_stale=is_stale)


def build_promote_command(ledger: Ledger, checkpoint: Checkpoint, scope: Scope, arguments: Sequence[str]) -> str:
    """Return the shell command that takes evidence on `checkpoint` in `scope`, with the further `arguments`."""
    builds = ledger.sql(f"FROM builds WHERE checkpoint = {format_sql_literal(checkpoint.digest)}")
    model = get_model_argument(ledger, builds[0]) if builds else None
    return format_promote_command(model, ["--checkpoint", str(checkpoint.directory), *arguments], scope.to_dict())


def build_reattest_command(alias: str, recorded_scope: JsonObject, scope: Scope) -> str:
    """Return the shell command that repeats, in `scope`, the evaluation that attests `alias` in `recorded_scope`."""
    engine = scope.serving.runtime["engine"]
    engine_arguments = [] if engine == recorded_scope["runtime"]["engine"] else ["--engine", engine]
    return shlex.join(["tessera", "reattest", alias, *engine_arguments, "--device", get_device_type(scope.to_dict())])


def _find_reattest_command(
    ledger: Ledger, digest: str, target: Target, scope: Scope, policy: Policy | None
) -> str | None:
    """Return the `reattest` command for an alias of the checkpoint `digest` that has the settings of `target`."""
    for row in ledger.sql(f"FROM aliases WHERE checkpoint = {format_sql_literal(digest)} ORDER BY alias"):
        recorded = ServingScope.from_dict(row["scope"])
        settings = (recorded.mode, recorded.select_compiled(target.engine, target.device), recorded.rank_count)
        has_settings = settings == (target.mode, target.compiled, target.ranks)
        if has_settings and (policy is None or policy.settings == row["policy_settings"]):
            return build_reattest_command(row["alias"], row["scope"], scope)
    return None


def _resolve_local_target(options: AdmissionOptions, policy: Policy | None) -> tuple[Target, ServingScope]:
    from tessera.models.devices import choose_device  # imports torch

    device_type = choose_device(options.device).type
    engine = options.engine or (policy and policy.engine) or select_default_engine(device_type)
    rank_count = 1 if options.ranks is None else options.ranks
    compiled = is_compiled_by_default(engine, device_type) if options.compiled is None else options.compiled
    target = Target(engine, options.mode or "streamed", device_type, compiled, rank_count)
    return target, build_serving_scope(target)


def _resolve_recorded_target(ledger: Ledger, receipt_id: str, options: AdmissionOptions) -> tuple[Target, ServingScope]:
    has_runtime_options = {"engine", "mode", "device", "compiled", "ranks"} & options.get_changed_values().keys()
    if has_runtime_options or (verdict := ledger.get_receipt(receipt_id)).kind not in ("verdict", "rung_verdict"):
        raise InputError("--target takes a verdict's receipt, which gives the engine, the mode and the rest.")
    scope = ServingScope.from_dict(verdict.inputs["scope"])
    return scope.build_target(scope.runtime["engine"], get_device_type(scope.to_dict())), scope


def assess_checkpoint(ledger: Ledger, checkpoint: Checkpoint, options: AdmissionOptions) -> Admission:
    """Return the level of `checkpoint` by the evidence in `ledger`, for the runtime and policy in `options`."""
    policy = Policy.read(expand_path(options.policy)) if options.policy else None
    if options.target is None:
        target, serving_scope = _resolve_local_target(options, policy)
    else:
        target, serving_scope = _resolve_recorded_target(ledger, options.target, options)
    scope = build_scope(checkpoint.manifest, serving_scope)
    try:
        validate_servable(checkpoint.manifest.rungs, target)
        validate_rank_count(checkpoint, target.ranks)
    except (CheckError, InputError) as error:
        return Admission("readable", scope, str(error))
    if not checkpoint.manifest.provenance.source:
        return Admission("servable", scope, "it cannot be attested, as it does not record its source")

    ledger.validate_journal()
    attestation = resolve_attestation(ledger, checkpoint.digest, scope.to_dict(), policy.settings if policy else None)
    if attestation.receipt_id:
        return Admission("attested", scope, attestation.reason, attestation.receipt_id)
    policy_arguments = ["--policy", str(options.policy)] if policy else []
    command = _find_reattest_command(ledger, checkpoint.digest, target, scope, policy) if attestation.is_stale else None
    command = command or attestation.remedy or build_promote_command(ledger, checkpoint, scope, policy_arguments)
    return Admission("servable", scope, f"it is not attested: {attestation.reason}", command=command)
