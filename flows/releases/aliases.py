"""Aliases for attested checkpoints. Each release and each rollback is a receipt."""

import getpass
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tessera.checkpoint.manifest import MANIFEST, MODEL_CARD, read_manifest
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import CheckError, FormatError, InputError
from tessera.flows.options.base import expand_path
from tessera.flows.options.evidence_commands import ReleaseOptions, RollbackOptions
from tessera.flows.options.release_commands import PullOptions, ReattestOptions
from tessera.flows.releases.admission import Attestation, assess_checkpoint, resolve_attestation
from tessera.flows.releases.directories import has_intact_checkpoint, replace_directory
from tessera.flows.type_aliases import JsonObject, Report, StrPath
from tessera.format.rungs import Rung
from tessera.home import RELEASES_DIRECTORY_NAME
from tessera.ledger import Ledger
from tessera.ledger.reports.benchmarks import list_benchmark_ids
from tessera.ledger.reports.card import render_model_card
from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.storage.receipts import DIGEST_PATTERN, Receipt, write_durably

ALIAS_PATTERN = re.compile(r"\w[\w./@-]{0,99}")


@dataclass(frozen=True)
class Release:
    """A row of the ledger's `releases` view.

    Attributes:
        previous_id: The release that a rollback from this one returns to.
        number: The position in the alias's history. Receipts of version 1 have none.
    """

    alias: str
    checkpoint_digest: str
    scope: JsonObject
    policy_settings: JsonObject | None
    receipt_id: str
    previous_id: str | None
    number: int | None

    @classmethod
    def from_row(cls, row: JsonObject) -> Self:
        """Convert a `row` of `releases` or `aliases`."""
        columns = ("alias", "checkpoint", "scope", "policy_settings", "receipt", "previous", "number")
        return cls(*(row[column] for column in columns))

    def resolve_attestation(self, ledger: Ledger) -> Attestation:
        """Look the checkpoint up in `ledger`, in the scope and under the policy that it was released with."""
        return resolve_attestation(ledger, self.checkpoint_digest, self.scope, self.policy_settings)


def parse_stored_rung(text: str) -> str | None:
    """Return the canonical form of the rung `text`, or None if it is not a rung."""
    try:
        return str(Rung.parse_stored(text))
    except InputError:
        return None


def get_release_directory(ledger: Ledger, digest: str) -> Path:
    """Return the directory for the checkpoint `digest` in the home of `ledger`, whether or not it exists."""
    if not DIGEST_PATTERN.fullmatch(digest):
        raise FormatError(f"A release names {digest[:80]!r}, which is no checkpoint's digest.")
    return ledger.home / RELEASES_DIRECTORY_NAME / digest


def list_current_releases(ledger: Ledger) -> list[Release]:
    """Return the release that each alias of the home of `ledger` points at."""
    return list(map(Release.from_row, ledger.sql("FROM aliases ORDER BY alias")))


def find_current_release(ledger: Ledger, alias: str) -> Release | None:
    """Return the release that `alias` points at in the home of `ledger`, if it exists."""
    return next(map(Release.from_row, ledger.sql(f"FROM aliases WHERE alias = {format_sql_literal(alias)}")), None)


def _get_current_release(ledger: Ledger, alias: str) -> Release:
    ledger.validate_journal()
    if release := find_current_release(ledger, alias):
        return release
    if ledger.aliases(alias):
        raise InputError(
            f"The alias {alias!r} was imported, and belongs to another home. To use it here, copy its checkpoint "
            f"and run `tessera release DIR --alias {alias}`."
        )
    raise InputError(f"There is no alias {alias!r}. `tessera ledger aliases` lists them.")


def open_release_checkpoint(ledger: Ledger, release: Release) -> Checkpoint:
    """Open the copy of `release` in the home of `ledger`, which verifies every byte."""
    digest = release.checkpoint_digest
    directory = get_release_directory(ledger, digest)
    manifest = read_manifest(directory) if (directory / MANIFEST).exists() else None
    if manifest and manifest.digest != digest:
        raise FormatError(f"{directory / MANIFEST} is not that of checkpoint {digest[:12]}. Release it again.")
    for name in [*manifest.headers, *manifest.files] if manifest else [MANIFEST]:
        if not (path := directory / name).is_file():
            raise CheckError(f"{path} of the release {release.alias} is missing. Release it again from a copy.")
    return Checkpoint(directory)


def _require_attested(ledger: Ledger, release: Release) -> str:
    """Return the id of the pass that attests `release`."""
    attestation = release.resolve_attestation(ledger)
    if attestation.receipt_id is None:
        name = f"Checkpoint {release.checkpoint_digest[:12]} of {release.alias}"
        raise CheckError(f"{name} is no longer attested: {attestation.reason}.")
    return attestation.receipt_id


def get_attested_release(ledger: Ledger, alias: str) -> tuple[Release, Receipt]:
    """Return the release of `alias` in `ledger` and the pass that attests it, or raise CheckError if none does."""
    release = _get_current_release(ledger, alias)
    return release, ledger.store.read(_require_attested(ledger, release))


def open_attested_release(ledger: Ledger, alias: str) -> tuple[Release, Checkpoint]:
    """Return the release of `alias` and its checkpoint. Raise CheckError if that is damaged or no longer attested."""
    release, _ = get_attested_release(ledger, alias)
    return release, open_release_checkpoint(ledger, release)


def open_release(alias: str, home: StrPath | None) -> Checkpoint:
    """Open the checkpoint of `alias` in `home` for a comparison, whether or not it is attested.

    Raises:
        InputError: It is missing or damaged. CheckError's exit status would read as a failed gate.
    """
    ledger = Ledger(home)
    try:
        return open_release_checkpoint(ledger, _get_current_release(ledger, alias))
    except CheckError as error:
        raise InputError(str(error)) from error


def find_rollback_target(ledger: Ledger, release: Release) -> Release | None:
    """Return the latest release before `release` whose checkpoint `ledger` still attests."""
    history = {row["receipt"]: Release.from_row(row) for row in ledger.aliases(release.alias)}
    while release.previous_id in history:
        release = history[release.previous_id]
        if release.resolve_attestation(ledger).receipt_id:
            return release
    return None


def _copy_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    """Copy `checkpoint` unless `directory` already holds it, so that no change to the original affects serving."""
    if has_intact_checkpoint(directory, checkpoint.digest):
        return
    partial_directory = directory.with_suffix(".partial")
    shutil.rmtree(partial_directory, ignore_errors=True)
    for name in (MANIFEST, *checkpoint.manifest.files, *checkpoint.manifest.headers):
        (partial_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.directory / name, partial_directory / name)
    if Checkpoint(partial_directory).digest != checkpoint.digest:
        raise CheckError(f"{checkpoint.directory} changed while it was being copied. Release it again.")
    replace_directory(partial_directory, directory)


def read_release_evidence(ledger: Ledger, digest: str, verdict_ids: Sequence[str]) -> list[Receipt]:
    """Return the receipts that a card and a publication give for `verdict_ids` on the checkpoint `digest`."""
    return ledger.store.read_with_ancestors([*verdict_ids, *list_benchmark_ids(ledger, digest)])


def render_release_card(ledger: Ledger, verdict: Receipt, existing_card_path: Path | None) -> str:
    """Return the card for `verdict`: the evidence and speed in `ledger`, then the text at `existing_card_path`."""
    existing_card = existing_card_path.read_text(errors="replace") if existing_card_path else ""
    chain = read_release_evidence(ledger, verdict.inputs["checkpoint"], [verdict.id])
    return render_model_card(chain, verdict.id, existing_card)


def _write_card(ledger: Ledger, verdict: Receipt, existing_card_path: Path | None) -> None:
    card = render_release_card(ledger, verdict, existing_card_path)
    directory = get_release_directory(ledger, verdict.inputs["checkpoint"])
    write_durably(directory / MODEL_CARD, card.encode(errors="replace"))


def _move_alias(
    ledger: Ledger,
    options: ReleaseOptions | RollbackOptions | PullOptions | ReattestOptions,
    verdict: Receipt,
    current: Release | None,
    previous_id: str | None,
) -> Report:
    """Append the release of the checkpoint that `verdict` attests, superseding `current`."""
    digest = verdict.inputs["checkpoint"]
    inputs = {
        "alias": options.alias,
        "action": options.command,
        "why": options.why,
        "who": options.who or getpass.getuser(),
        "previous": previous_id,
        "checkpoint": digest,
        "model": verdict.result["model"],
        "scope": verdict.inputs["scope"],
        "number": 1 + ((current and current.number) or 0),
    }
    parents = [verdict.id, *filter(None, [previous_id])]
    supersedes = [current.receipt_id] if current else []
    receipt = ledger.append(Receipt("release", inputs, parents=parents, supersedes=supersedes))
    ledger.publish()
    directory = get_release_directory(ledger, digest)
    return {"alias": options.alias, "checkpoint": str(directory), "digest": digest, "receipt": receipt.id}


def point_alias(ledger: Ledger, options: ReleaseOptions | PullOptions, verdict: Receipt) -> Report:
    """Point `options.alias` at the checkpoint that `verdict` attests. Hold `ledger.lock_decisions` during the call."""
    previous_id = None
    if current := find_current_release(ledger, options.alias):
        is_same_checkpoint = current.checkpoint_digest == verdict.inputs["checkpoint"]
        previous_id = current.previous_id if is_same_checkpoint else current.receipt_id
    return _move_alias(ledger, options, verdict, current, previous_id)


def renew_release(ledger: Ledger, options: ReattestOptions, checkpoint: Checkpoint, verdict: Receipt) -> None:
    """Make `options.alias` depend on the pass `verdict`, unless it does already or no longer points at `checkpoint`.

    Hold `ledger.lock_decisions` during the call.
    """
    current = _get_current_release(ledger, options.alias)
    if (
        current.checkpoint_digest == checkpoint.digest
        and ledger.store.read(current.receipt_id).parents[0] != verdict.id
    ):
        _write_card(ledger, verdict, checkpoint.side_files.get(MODEL_CARD))
        _move_alias(ledger, options, verdict, current, current.previous_id)


def validate_alias(alias: str) -> None:
    """Raise InputError unless `alias` is a valid name for a new release."""
    if not ALIAS_PATTERN.fullmatch(alias):
        raise InputError(f"{alias[:120]!r} cannot be an alias. Use up to 100 letters, digits and _ . / @ -")
    if parse_stored_rung(alias) or DIGEST_PATTERN.fullmatch(alias.lower()):
        raise InputError(f"{alias!r} cannot be an alias, for `revoke` takes it as a rung or a digest. Choose another.")


def update_release_card(ledger: Ledger, digest: str) -> None:
    """Rewrite the card of the checkpoint `digest` with the current benchmarks, if the home of `ledger` released it."""
    path = get_release_directory(ledger, digest) / MODEL_CARD
    condition = f"checkpoint = {format_sql_literal(digest)} AND NOT imported"
    with ledger.lock_decisions():
        releases = ledger.sql(f"SELECT receipt FROM releases WHERE {condition} ORDER BY created_at DESC LIMIT 1")
        if releases and path.is_file():
            _write_card(ledger, ledger.store.read(ledger.store.read(releases[0]["receipt"]).parents[0]), path)


def release_checkpoint(options: ReleaseOptions) -> Report:
    """Copy `options.checkpoint` into the home with a model card, and point `options.alias` at it."""
    validate_alias(options.alias)
    ledger = Ledger(options.home)
    checkpoint = Checkpoint(expand_path(options.checkpoint))
    if checkpoint.extra_files:
        raise CheckError(
            f"{checkpoint.directory} holds files that no loader needs, and that may be private: "
            f"{', '.join(checkpoint.extra_files[:10])}. Run `tessera repack` on it, and promote and release the copy."
        )
    with ledger.lock_decisions():
        admission = assess_checkpoint(ledger, checkpoint, options)
        if admission.receipt_id is None:
            remedy = f" Run: {admission.command}" if admission.command else ""
            raise CheckError(f"{checkpoint.directory} cannot be released: {admission.reason.rstrip('.')}.{remedy}")
        verdict = ledger.store.read(admission.receipt_id)
        _copy_checkpoint(checkpoint, get_release_directory(ledger, checkpoint.digest))
        _write_card(ledger, verdict, checkpoint.side_files.get(MODEL_CARD))
        return point_alias(ledger, options, verdict)


def roll_back_alias(options: RollbackOptions) -> Report:
    """Point `options.alias` at the latest of its earlier checkpoints that is still attested."""
    ledger = Ledger(options.home)
    with ledger.lock_decisions():
        current = _get_current_release(ledger, options.alias)
        if (target := find_rollback_target(ledger, current)) is None:
            raise CheckError(f"{options.alias} has no earlier checkpoint to go back to that is still attested.")
        open_release_checkpoint(ledger, target)
        verdict = ledger.store.read(_require_attested(ledger, target))
        return _move_alias(ledger, options, verdict, current, target.previous_id)
