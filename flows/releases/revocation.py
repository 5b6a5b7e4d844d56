"""Revoking a rung, a checkpoint's weights or a verdict. Each revocation and each undo is a receipt."""

import getpass

from tessera.checkpoint.manifest import MANIFEST, read_manifest
from tessera.checkpoint.original import is_original_checkpoint
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import InputError
from tessera.flows.options.base import expand_path
from tessera.flows.options.evidence_commands import RevokeOptions
from tessera.flows.releases.aliases import find_current_release, list_current_releases, parse_stored_rung
from tessera.flows.type_aliases import JsonObject, Report
from tessera.ledger import Ledger
from tessera.ledger.explain import find_revocation, list_revocations
from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.storage.receipts import Receipt

MIN_PREFIX_LENGTH = 6
KNOWN_SUBJECTS = """
    SELECT checkpoint FROM builds UNION SELECT receipt FROM verdicts UNION SELECT subject FROM revocations
"""


def _resolve_subject(ledger: Ledger, text: str) -> tuple[str, JsonObject]:
    """Return the rung, checkpoint digest or verdict id that `text` names, and the result for its receipt."""
    if rung := parse_stored_rung(text):
        return rung, {}
    matches: dict[str, JsonObject] = {}
    if release := find_current_release(ledger, text):
        matches[release.checkpoint_digest] = {}
    directory = expand_path(text)
    if (has_manifest := (directory / MANIFEST).exists()) or is_original_checkpoint(directory):
        manifest = read_manifest(directory) if has_manifest else Checkpoint(directory).manifest
        matches[manifest.digest] = {"weights_digest": manifest.weights_digest}
    if len(text) >= MIN_PREFIX_LENGTH:
        prefix = format_sql_literal(text.lower())
        for row in ledger.sql(f"FROM ({KNOWN_SUBJECTS}) AS known(id) WHERE starts_with(id, {prefix}) LIMIT 2"):
            matches.setdefault(row["id"], {})
    if len(matches) > 1:
        raise InputError(f"{text!r} names {' and '.join(sorted(matches))}. Give one of those.")
    if not matches:
        raise InputError(
            f"{text!r} is no rung, alias of this home or checkpoint's directory, nor the first six or more digits of "
            "one checkpoint's digest or verdict's receipt."
        )
    return matches.popitem()


def revoke_subject(options: RevokeOptions) -> Report:
    """Revoke `options.subject` in every scope, or undo that, and list the aliases that are not attested afterwards."""
    ledger = Ledger(options.home)
    with ledger.lock_decisions():
        subject, result = _resolve_subject(ledger, str(options.subject))
        heads = ledger.sql(f"FROM revocation_heads WHERE subject = {format_sql_literal(subject)} ORDER BY receipt")
        if options.undo and all(head["undo"] for head in heads):
            indirect_revocation = find_revocation(list_revocations(ledger), subject)
            hint = (
                f" A checkpoint with the same weights is. Run: {indirect_revocation[1]}" if indirect_revocation else ""
            )
            raise InputError(f"{subject} is not revoked by that name, so there is nothing to undo.{hint}")
        inputs = {"subject": subject, "who": options.who or getpass.getuser(), "why": options.why, "undo": options.undo}
        receipt = ledger.append(Receipt("revoke", inputs, result, supersedes=[head["receipt"] for head in heads]))
        ledger.publish()
    ledger.validate_journal("That is recorded, but the")
    releases = list_current_releases(ledger)
    unattested_aliases = [release.alias for release in releases if not release.resolve_attestation(ledger).receipt_id]
    return {
        "subject": subject,
        "revoked": not options.undo,
        "refused_aliases": unattested_aliases,
        "receipt": receipt.id,
    }
