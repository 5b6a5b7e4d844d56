"""`publish`: writing a release, its card and its evidence to a destination."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tessera.checkpoint.manifest import MODEL_CARD
from tessera.checkpoint.reader import Checkpoint
from tessera.flows.cache.directories import get_stage_directory
from tessera.flows.cache.progress import Progress
from tessera.flows.options.base import expand_path
from tessera.flows.options.release_commands import PublishOptions
from tessera.flows.releases.aliases import (
    get_attested_release,
    get_release_directory,
    open_release_checkpoint,
    render_release_card,
)
from tessera.flows.releases.publication.destinations import open_destination
from tessera.flows.releases.publication.evidence import select_evidence
from tessera.flows.releases.publication.index import (
    PUBLICATION_INDEX,
    RECEIPTS_FILE,
    SIGNATURE_FILE,
    PublicationIndex,
    format_default_text_name,
    list_required_files,
)
from tessera.flows.releases.publication.locations import Location
from tessera.flows.releases.publication.privacy import remove_card_paths, validate_publishable
from tessera.flows.releases.publication.transfer import transfer_files
from tessera.flows.type_aliases import Report
from tessera.format.digests import digest_file
from tessera.ledger import Ledger
from tessera.ledger.storage.exchange import write_export
from tessera.ledger.storage.receipts import Receipt


def _find_default_text(
    ledger: Ledger, checkpoint: Checkpoint, verdict: Receipt, evidence: list[Receipt]
) -> Path | None:
    """Return the tokens that `verdict` was measured on, if they are default text and this home has them.

    Sampling on another device gives other tokens, so `reattest` needs these. A user's tokens are never returned.
    """
    for receipt in evidence:
        if receipt.kind == "text" and receipt.result["sampled"] and receipt.result["text"] == verdict.inputs["text"]:
            ((name, expected_digest),) = receipt.files.items()
            cached_path = get_stage_directory(ledger.home, receipt.key) / name
            for path in (cached_path, checkpoint.directory / format_default_text_name(verdict)):
                if path.is_file() and digest_file(path) == expected_digest:
                    return path
    return None


def _collect_files(
    ledger: Ledger, checkpoint: Checkpoint, verdict: Receipt, evidence: list[Receipt], scratch_directory: Path
) -> dict[str, Path]:
    """Return the local path of each file to publish. The card and the receipts are written to `scratch_directory`."""
    paths = {name: checkpoint.directory / name for name in list_required_files(checkpoint.manifest)}
    paths |= {name: scratch_directory / name for name in (MODEL_CARD, RECEIPTS_FILE)}
    card = remove_card_paths(render_release_card(ledger, verdict, checkpoint.side_files.get(MODEL_CARD)))
    paths[MODEL_CARD].write_bytes(card.encode(errors="replace"))
    write_export(ledger.store, sorted(receipt.id for receipt in evidence), paths[RECEIPTS_FILE])
    if text_path := _find_default_text(ledger, checkpoint, verdict, evidence):
        paths[format_default_text_name(verdict)] = text_path
    return paths


def publish_release(options: PublishOptions) -> Report:
    """Write the release of `options.alias` to `options.destination`, signed if `options.key` is given."""
    location = Location.parse(str(options.destination))
    signer = None
    if options.key is not None:
        from tessera.flows.releases.publication.signing import Signer

        signer = Signer(expand_path(options.key))
    ledger = Ledger(options.home)
    release, verdict = get_attested_release(ledger, options.alias)
    digest = release.checkpoint_digest
    evidence = select_evidence(ledger, digest)
    release_bytes = sum(path.stat().st_size for path in get_release_directory(ledger, digest).rglob("*"))
    with (
        TemporaryDirectory() as scratch_name,
        location.translate_errors("Run the same command again."),
        open_destination(location, release_bytes, f"Publish checkpoint {digest[:12]}") as write_file,
        Progress(options.progress, ledger.home, []).track_stage("publish") as report_progress,
    ):
        scratch_directory = Path(scratch_name)
        checkpoint = open_release_checkpoint(ledger, release)
        validate_publishable(checkpoint)
        paths = _collect_files(ledger, checkpoint, verdict, evidence, scratch_directory)
        sizes = {name: path.stat().st_size for name, path in paths.items()}
        records = transfer_files(sizes, lambda name, callback: write_file(name, paths[name], callback), report_progress)
        index = PublicationIndex(digest, verdict.id, records)
        (scratch_directory / PUBLICATION_INDEX).write_bytes(index.to_bytes())
        if signer:
            signer.write_signature(index, scratch_directory / SIGNATURE_FILE)
        for name in [SIGNATURE_FILE, PUBLICATION_INDEX] if signer else [PUBLICATION_INDEX]:
            write_file(name, scratch_directory / name, lambda _: None)
    return {
        "alias": options.alias,
        "destination": str(location),
        "digest": digest,
        "bytes": index.total_bytes,
        "files": len(index.files),
        "receipts": len(evidence),
        "signed": signer is not None,
    }
