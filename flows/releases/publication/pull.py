"""`pull`: verifying a publication, and releasing it under an alias. The home changes only after every check passed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from tessera.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, MODEL_CARD, read_manifest
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import CheckError, EngineError, FormatError, InputError
from tessera.flows.cache.progress import Progress
from tessera.flows.options.base import expand_path
from tessera.flows.options.release_commands import PullOptions
from tessera.flows.releases.aliases import get_release_directory, point_alias, validate_alias
from tessera.flows.releases.directories import has_intact_checkpoint, lock_directory, replace_directory
from tessera.flows.releases.publication.evidence import read_evidence, validate_against_ledger
from tessera.flows.releases.publication.index import (
    PUBLICATION_INDEX,
    RECEIPTS_FILE,
    SIGNATURE_FILE,
    PublicationIndex,
    format_default_text_name,
    list_required_files,
)
from tessera.flows.releases.publication.locations import Location
from tessera.flows.releases.publication.source import PublicationSource
from tessera.flows.releases.publication.transfer import transfer_files
from tessera.flows.type_aliases import Report
from tessera.format.digests import digest_json
from tessera.home import MIN_FREE_BYTES, create_home
from tessera.ledger import Ledger
from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.storage.exchange import merge_export
from tessera.ledger.storage.receipts import Receipt

if TYPE_CHECKING:
    from tessera.flows.releases.publication.signing import Verifier


@dataclass(frozen=True)
class _Publication:
    """The verified metadata of a publication. `receipts` is by id."""

    index: PublicationIndex
    receipts: dict[str, Receipt]

    @property
    def verdict(self) -> Receipt:
        return self.receipts[self.index.verdict_id]


def _download_metadata(source: PublicationSource, verifier: "Verifier | None", directory: Path) -> _Publication:
    """Download the index, the signature, the manifest and the receipts to `directory`, and check them."""
    source.download_document(PUBLICATION_INDEX, directory / PUBLICATION_INDEX)
    index = PublicationIndex.parse((directory / PUBLICATION_INDEX).read_bytes())
    if verifier:
        source.download_document(SIGNATURE_FILE, directory / SIGNATURE_FILE)
        verifier.validate_signature(index, directory / SIGNATURE_FILE)
    source.validate_listing(index)
    for name in (MANIFEST, RECEIPTS_FILE):
        if index.files[name].size > MAX_MANIFEST_BYTES:
            raise FormatError(f"{name} is larger than {MAX_MANIFEST_BYTES >> 20} MiB.")
        source.download_file(name, index.files[name], directory / name, lambda _: None)
    manifest = read_manifest(directory)
    if manifest.digest != index.checkpoint_digest:
        raise FormatError(f"{MANIFEST} is not that of checkpoint {index.checkpoint_digest[:12]}.")
    publication = _Publication(index, read_evidence(directory / RECEIPTS_FILE, index))
    verdict = publication.verdict
    field_types = {"scope": dict, "policy": dict, "text": str, "sliced_from": list}
    if "model" not in verdict.result or any(type(verdict.inputs.get(key)) is not t for key, t in field_types.items()):
        raise FormatError(f"The verdict {verdict.id[:12]} lacks its model, scope, policy or text.")
    listed_names = index.files.keys() - {format_default_text_name(verdict)}
    if differing_names := listed_names ^ list_required_files(manifest):
        raise FormatError(f"{PUBLICATION_INDEX} and {MANIFEST} disagree about the file {min(differing_names)[:120]!r}.")
    return publication


@contextmanager
def _open_download_directory(ledger: Ledger, digest: str) -> Iterator[Path]:
    """Yield the locked directory for a download of checkpoint `digest`. A failed check removes all that was created.

    After any other error the directory stays, so that the next pull resumes. `gc` removes it.
    """
    directory = get_release_directory(ledger, digest_json(["pull", digest])).with_suffix(".partial")
    new_parents = [parent for parent in directory.parents if not parent.exists()]
    create_home(ledger.home, directory)
    with lock_directory(directory) as is_locked:
        if not is_locked:
            raise InputError(f"Another process is pulling checkpoint {digest[:12]} into {ledger.home}. Wait for it.")
        try:
            yield directory
        except CheckError:
            shutil.rmtree(directory)
            with suppress(OSError):
                for parent in new_parents:
                    parent.rmdir()
            raise


def _download_checkpoint(
    source: PublicationSource, index: PublicationIndex, directory: Path, progress: Progress
) -> None:
    """Complete the files of `index` in `directory`, and verify them against both the index and the manifest."""
    sizes = {name: record.size for name, record in index.files.items() if name != RECEIPTS_FILE}
    required_bytes = MIN_FREE_BYTES + sum(sizes.values())
    for path in [path for path in directory.rglob("*") if path.is_file()]:
        if str(path.relative_to(directory)) in sizes:
            required_bytes -= path.stat().st_size
        else:
            path.unlink()  # from another publication of the same checkpoint
    if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise EngineError(f"{directory} has {free_bytes:,} bytes free, and needs {required_bytes:,}. Free some space.")
    with progress.track_stage("pull") as report_progress:
        transfer_files(
            sizes,
            lambda name, callback: source.download_file(name, index.files[name], directory / name, callback),
            report_progress,
        )
    try:
        Checkpoint(directory)
    except InputError as error:
        raise FormatError(str(error)) from error


def _install_checkpoint(ledger: Ledger, publication: _Publication, download_directory: Path) -> None:
    """Move the download into the releases. An intact copy, which may be in use, only gets the card and the text."""
    digest = publication.index.checkpoint_digest
    release_directory = get_release_directory(ledger, digest)
    if not has_intact_checkpoint(release_directory, digest):
        replace_directory(download_directory, release_directory)
        return
    for name in publication.index.files.keys() & {MODEL_CARD, format_default_text_name(publication.verdict)}:
        (download_directory / name).replace(release_directory / name)
    shutil.rmtree(download_directory)


def pull_release(options: PullOptions) -> Report:
    """Verify the publication at `options.source`, import its evidence, and point `options.alias` at its checkpoint."""
    validate_alias(options.alias)
    location = Location.parse(str(options.source))
    verifier = None
    if options.public_key is not None:
        from tessera.flows.releases.publication.signing import Verifier

        verifier = Verifier(expand_path(options.public_key))
    ledger = Ledger(options.home)

    @contextmanager
    def report_transfer_errors() -> Iterator[None]:
        try:
            with location.translate_errors("Run the same command again to resume."):
                yield
        except FormatError as error:
            raise FormatError(f"The publication at {location} is refused, and nothing was changed: {error}") from error

    with TemporaryDirectory() as scratch_name:
        scratch_directory = Path(scratch_name)
        with report_transfer_errors():
            source = PublicationSource(location)
            publication = _download_metadata(source, verifier, scratch_directory)
        index = publication.index
        checked_ids = ledger.store.list_ids()
        validate_against_ledger(ledger, publication.receipts, index.verdict_id, scratch_directory)
        with _open_download_directory(ledger, index.checkpoint_digest) as directory:
            with report_transfer_errors():
                _download_checkpoint(source, index, directory, Progress(options.progress, ledger.home, []))
            with ledger.lock_decisions():
                if ledger.store.list_ids() != checked_ids:  # a revocation or a fail may be among the new receipts
                    validate_against_ledger(ledger, publication.receipts, index.verdict_id, scratch_directory)
                _install_checkpoint(ledger, publication, directory)
                counts = merge_export(ledger.store, scratch_directory / RECEIPTS_FILE)
                report = point_alias(ledger, options, publication.verdict)
    condition = f"checkpoint = {format_sql_literal(index.checkpoint_digest)} AND status = 'attested'"
    is_stale = not ledger.sql(f"FROM checkpoints WHERE {condition}")
    return report | {
        "bytes": index.total_bytes,
        "receipts_added": counts.added_count,
        "signature_verified": verifier is not None,
        "stale": is_stale,
        "command": f"tessera reattest {options.alias}" if is_stale else None,
    }
