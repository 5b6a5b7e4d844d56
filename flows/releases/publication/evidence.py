"""The receipts of a publication: which are published, and which a home accepts."""

from pathlib import Path

from tessera.errors import CheckError, FormatError, InputError
from tessera.flows.releases.aliases import read_release_evidence
from tessera.flows.releases.publication.index import RECEIPTS_FILE, PublicationIndex
from tessera.format.digests import digest_json
from tessera.gates.policy import extract_settings
from tessera.ledger import Ledger
from tessera.ledger.explain import find_revocation, list_revocations
from tessera.ledger.sql.index import Index, format_sql_literal
from tessera.ledger.storage.exchange import IMPORT_KIND, read_export
from tessera.ledger.storage.receipts import Receipt
from tessera.ledger.storage.store import Store

VERDICT_KINDS = ("verdict", "rung_verdict")
# Runs contain paths. The others are a home's own decisions, with authors and reasons.
PRIVATE_KINDS = ("run", "run_end", "release", "revoke", "repack", IMPORT_KIND)
MAX_EVIDENCE_BYTES = 2**29  # after decompression


def select_evidence(ledger: Ledger, digest: str) -> list[Receipt]:
    """Return each pass that attests the checkpoint `digest` in `ledger`, with the receipts that support it."""
    standings = ledger.get_standings(f"subject = {format_sql_literal(digest)} AND status = 'attested'")
    return read_release_evidence(ledger, digest, [standing["receipt"] for standing in standings])


def _is_pass_of(receipt: Receipt, digest: str) -> bool:
    is_pass = receipt.kind in VERDICT_KINDS and receipt.result.get("verdict") == "pass"
    return is_pass and receipt.inputs.get("checkpoint") == digest


def read_evidence(path: Path, index: PublicationIndex) -> dict[str, Receipt]:
    """Read the receipts in the export at `path`, by id.

    Raises:
        FormatError: They are invalid or incomplete, or contain a decision other than a pass of the checkpoint.
    """
    receipts = {}
    total_bytes = 0
    try:
        for receipt in read_export(path):
            receipts[receipt.id] = receipt
            if (total_bytes := total_bytes + len(receipt.data)) > MAX_EVIDENCE_BYTES:
                raise FormatError(f"{RECEIPTS_FILE} expands to more than {MAX_EVIDENCE_BYTES >> 20} MiB.")
    except InputError as error:
        raise FormatError(f"{RECEIPTS_FILE} is not a ledger export that this version reads.") from error
    digest = index.checkpoint_digest
    for receipt in receipts.values():
        if receipt.kind in (*PRIVATE_KINDS, *VERDICT_KINDS) and not _is_pass_of(receipt, digest):
            raise FormatError(f"The {receipt.kind} receipt {receipt.id[:12]} is not evidence for this checkpoint.")
        if missing_ids := set(receipt.parents) - receipts.keys():
            raise FormatError(f"{RECEIPTS_FILE} lacks the receipt {min(missing_ids)[:12]}.")
    verdict = receipts.get(index.verdict_id)
    if not (verdict and _is_pass_of(verdict, digest)):
        raise FormatError(f"{RECEIPTS_FILE} has no pass {index.verdict_id[:12]} of checkpoint {digest[:12]}.")
    return receipts


def _preview_ledger(ledger: Ledger, receipts: list[Receipt], directory: Path) -> Ledger:
    """Return a ledger whose queries also see `receipts`, which are written to `directory` and not to the home."""
    staged_store = Store(directory)
    staged_store.directory.mkdir(exist_ok=True)
    for receipt in receipts:
        staged_store.get_path(receipt.id).write_bytes(receipt.data)
    preview = Ledger(ledger.home)
    preview.index = Index(ledger.index.path.parent, preview.store, staged_store)
    return preview


def _index_standings(ledger: Ledger) -> dict[tuple[str, str], tuple[str, str]]:
    """Return the status and the verdict's id of each standing, by its subject and a digest of its scope and policy."""
    return {
        (row["subject"], digest_json([row["scope"], row["policy_settings"]])): (row["status"], row["receipt"])
        for row in ledger.sql("SELECT subject, scope, policy_settings, status, receipt FROM standings")
    }


def validate_against_ledger(ledger: Ledger, receipts: dict[str, Receipt], verdict_id: str, directory: Path) -> None:
    """Check that adding `receipts` would attest their checkpoint, and would overturn nothing. This adds none.

    Args:
        ledger: The home's ledger.
        receipts: The result of `read_evidence`.
        verdict_id: The pass whose scope and policy the alias will depend on.
        directory: For temporary files.

    Raises:
        CheckError: A revocation or a fail in `ledger` covers the checkpoint, or one of its standings would change.
    """
    ledger.validate_journal()
    inputs = receipts[verdict_id].inputs
    digest = inputs["checkpoint"]
    preview = _preview_ledger(ledger, list(receipts.values()), directory)
    standings = _index_standings(preview)
    key = (digest, digest_json([inputs["scope"], extract_settings(inputs["policy"])]))
    status, deciding_id = standings.get(key, ("unmeasured", verdict_id))
    if status != "attested":
        subjects = [digest, deciding_id, inputs.get("rung"), *inputs["sliced_from"]]
        if revocation := find_revocation(list_revocations(preview), *subjects):
            raise CheckError(f"Checkpoint {digest[:12]} is revoked in this home: {revocation.reason}.")
        raise CheckError(f"Checkpoint {digest[:12]} is {status} in this home, by the verdict {deciding_id[:12]}.")
    for key, (status, deciding_id) in _index_standings(ledger).items():
        if status != "unmeasured" and (key not in standings or standings[key][0] != status):
            raise CheckError(
                f"Its receipts would change the status {status} of {key[0][:12]} in this home (verdict "
                f"{deciding_id[:12]}). To accept that, first run `tessera ledger import` on its {RECEIPTS_FILE}."
            )
