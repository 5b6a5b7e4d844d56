"""Attestation lookup, over the rows of the ledger's `standings` view or over a contract, which is a copy of them."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tessera.contracts.runtime import load_runtime_contract
from tessera.errors import InputError
from tessera.format.documents import read_json_object
from tessera.format.plans import Assignment, get_uniform_rung
from tessera.home import resolve_home

SCHEMA = "tessera.contract"
VERSION = 2
# `digest_code` excludes this directory, so adding evidence changes no scope.
EVIDENCE_DIRECTORY = Path(__file__).parent / "evidence"
PACKAGED_CONTRACT_PATH = EVIDENCE_DIRECTORY / "attested.json"
HOME_CONTRACT_FILENAME = "contract.json"
# Environment variables that `tessera serve` sets for the vLLM plugin.
POLICY_VARIABLE = "TESSERA_POLICY_SETTINGS"  # the settings of the alias's policy, as JSON
UNATTESTED_VARIABLE = "TESSERA_UNATTESTED_OPTIONS"  # the vLLM options that may change the outputs

MAX_SCOPE_VALUE_LENGTH = 16  # characters of a scope's value in a message
REVOKED_REASON = "it has been revoked"

type ContractDocument = dict[str, Any]  # as ledger/contract.schema.json specifies
type Entry = dict[str, Any]  # the standing of one checkpoint or rung, in one scope and under one policy


class EntrySelection(NamedTuple):
    """The result of an attestation lookup.

    Attributes:
        entry: The entry that decides the status, or None if there is none in the scope.
        reason: A clause that explains the status.
    """

    entry: Entry | None
    reason: str

    @property
    def is_attested(self) -> bool:
        """Whether the deciding entry has the status `attested`."""
        return self.entry is not None and self.entry["status"] == "attested"


def build_contract(attestations: Mapping[str, Any]) -> ContractDocument:
    """Combine the engines and routes with `attestations`, the result of `Ledger.build_attestations`."""
    return {"schema": SCHEMA, "version": VERSION, **load_runtime_contract(), **attestations}


def load_packaged_contract() -> ContractDocument:
    """Load the contract that is distributed with Tessera."""
    return build_contract(json.loads(PACKAGED_CONTRACT_PATH.read_bytes()))


def read_contract(path: Path) -> ContractDocument:
    """Read the contract at `path`, checking only its `schema` and `version` keys.

    Raises:
        InputError: The file is unreadable, or is not a contract of a supported version.
    """
    document = read_json_object(path)
    if document.get("schema") != SCHEMA or document.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{path} is not a {SCHEMA} of version 1 to {VERSION}. Run `tessera contract export`.")
    return document


def _flatten_scope(scope: Mapping[str, Any]) -> dict[str, Any]:
    """Move the keys of the scope's `runtime` to the top level."""
    return {**scope, **scope.get("runtime", {}), "runtime": None}


def _describe_nearest_scope(scope: Mapping[str, Any], other_scopes: Sequence[Mapping[str, Any]]) -> str:
    """Name the values in which the most similar of `other_scopes` differs from `scope`, such as `mode resident`."""
    expected = _flatten_scope(scope)

    def list_differences(other_scope: Mapping[str, Any]) -> list[str]:
        return [
            f"{name} {str(value)[:MAX_SCOPE_VALUE_LENGTH]}"
            for name, value in _flatten_scope(other_scope).items()
            if expected.get(name) != value
        ]

    differences = min(map(list_differences, other_scopes), key=len)
    return ", ".join(differences) or "other settings"


def _get_precedence(entry: Entry) -> tuple[bool, ...]:
    """Return a sort key: conclusive entries first, then the default policy's, then those that are not attested."""
    return entry["status"] == "unmeasured", not entry.get("is_default_policy"), entry["status"] == "attested"


def _describe_entry(entry: Entry) -> str:
    """Return a clause that explains the status of `entry`."""
    reason: str = entry.get("reason", "its contract gives no reason")  # version 1 has no `reason`
    if entry["status"] == "attested":
        return reason
    if entry["status"] == "revoked":
        return REVOKED_REASON
    verdict = "fail" if entry["status"] == "failed" else "inconclusive"
    return f"its verdict is {verdict} under the policy {entry['policy']} ({entry['receipt'][:12]}): {reason}"


def select_entry(
    entries: Sequence[Entry], scope: Mapping[str, Any], policy_settings: Mapping[str, Any] | None
) -> EntrySelection:
    """Select the entry that decides whether a checkpoint or a rung is attested.

    Args:
        entries: All entries of one checkpoint or one rung.
        scope: The result of `Scope.to_dict`. Only an entry with an equal scope can decide.
        policy_settings: The `Policy.settings` that the entry must have. With None, the default policy decides. If
            that policy has no pass or fail, the worst entry of the other policies decides.
    """
    candidates = [entry for entry in entries if policy_settings in (None, entry.get("policy_settings"))]
    if candidates_in_scope := [entry for entry in candidates if entry["scope"] == scope]:
        selected_entry = min(candidates_in_scope, key=_get_precedence)
        return EntrySelection(selected_entry, _describe_entry(selected_entry))
    if attested_scopes := [entry["scope"] for entry in candidates if entry["status"] == "attested"]:
        return EntrySelection(None, f"its evidence is for {_describe_nearest_scope(scope, attested_scopes)}")
    if len(candidates) < len(entries):
        return EntrySelection(None, "it has not passed under the settings of that policy")
    return EntrySelection(None, "these bytes have no passing verdict")


def _describe_status(
    contracts: Sequence[ContractDocument], checkpoint_digest: str, rung: str | None, scope: Mapping[str, Any]
) -> str:
    """Return the predicate of the sentence that `describe_attestation` builds.

    `contracts` are in order of precedence: a later one is consulted only if no earlier one has an entry in `scope`.
    A revocation in any of them applies.
    """
    policy_settings = json.loads(os.environ.get(POLICY_VARIABLE) or "null")
    revoked_subjects = {subject for contract in contracts for subject in contract["revoked"]}

    def look_up_subject(subject_key: str, subject: str | None) -> EntrySelection:
        entries: list[Entry] = []
        for contract in contracts:
            if not any(entry["scope"] == scope for entry in entries):
                entries += [entry for entry in contract[f"{subject_key}s"] if entry[subject_key] == subject]
        selection = select_entry(entries, scope, policy_settings)
        dependencies = {checkpoint_digest}
        if selection.entry:
            dependencies.update(selection.entry[key] for key in ("checkpoint", "rung", "receipt"))
        return EntrySelection(None, REVOKED_REASON) if dependencies & revoked_subjects else selection

    entry, reason = look_up_subject("checkpoint", checkpoint_digest)
    if entry and entry["status"] == "attested":
        return f"is attested in this scope, under the policy {entry['policy']} (receipt {entry['receipt'][:12]})"
    if not entry and look_up_subject("rung", rung).is_attested:
        reason += f"; its rung {rung} is attested in this scope, but on other bytes"
    return f"is NOT attested: {reason}"


def describe_attestation(checkpoint_digest: str, rungs: Assignment, scope: Mapping[str, Any]) -> str:
    """Return one sentence, for the serving log, that says whether a checkpoint is attested.

    The user's contract takes precedence over the packaged one. It is the file that TESSERA_CONTRACT names, or else
    the home's contract. An unusable contract is reported in the sentence, and raises nothing.

    Args:
        checkpoint_digest: The digest of the checkpoint's manifest.
        rungs: The rung of each of the checkpoint's units.
        scope: The result of `Scope.to_dict`.
    """
    configured_path = os.environ.get("TESSERA_CONTRACT")
    path = Path(configured_path).expanduser() if configured_path else resolve_home() / HOME_CONTRACT_FILENAME
    rung = get_uniform_rung(rungs)
    try:
        contracts = [read_contract(path)] if configured_path or path.exists() else []
        contracts.append(load_packaged_contract())
        status = _describe_status(contracts, checkpoint_digest, str(rung) if rung else None, scope)
    except (InputError, OSError, LookupError, TypeError) as error:
        status = f"is NOT attested: the contract {path} cannot be used ({error})"
    return f"Checkpoint {checkpoint_digest[:12]} {status}."
