"""Writing a publication, so that an interrupted one is never taken for a complete one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

import fsspec

from tessera.checkpoint.manifest import MODEL_CARD
from tessera.checkpoint.output_directory import stage_output_directory
from tessera.errors import InputError, summarize_error
from tessera.flows.releases.publication.index import (
    IGNORED_ENTRIES,
    PUBLICATION_INDEX,
    SIGNATURE_FILE,
    FileRecord,
    is_allowed_file_name,
)
from tessera.flows.releases.publication.locations import HubRepository, Location
from tessera.flows.releases.publication.transfer import ByteCallback, StreamHasher

INCOMPLETE_MARKER = ".tessera-incomplete"

# Takes a file's name in the publication, its local path and a progress callback. The path must outlive the context.
type FileWriter = Callable[[str, Path, ByteCallback], FileRecord]


def _is_publication_file(name: str) -> bool:
    return name in (PUBLICATION_INDEX, SIGNATURE_FILE) or is_allowed_file_name(name)


def _copy_file(
    file_system: fsspec.AbstractFileSystem, root: str, name: str, path: Path, report_bytes: ByteCallback
) -> FileRecord:
    if "/" in name:
        file_system.makedirs(f"{root}/{PurePosixPath(name).parent}", exist_ok=True)
    hasher = StreamHasher(report_bytes)
    with path.open("rb") as source, file_system.open(f"{root}/{name}", "wb") as target:
        hasher.consume_stream(source, target)
    return hasher.record


@contextmanager
def _write_directory(directory: Path, size_bytes: int) -> Iterator[FileWriter]:
    with stage_output_directory(directory, size_bytes, argument_name="destination") as staging_directory:
        yield partial(_copy_file, fsspec.filesystem("file"), str(staging_directory))


@contextmanager
def _write_remote_directory(location: Location) -> Iterator[FileWriter]:
    """Object stores cannot rename, so a marker file identifies an interrupted publication, which is replaced."""
    file_system, root = location.open_file_system()
    marker_path = f"{root}/{INCOMPLETE_MARKER}"
    paths = file_system.find(root) if file_system.exists(root) else []
    names = {path.removeprefix(root).lstrip("/") for path in paths}
    if names and not (INCOMPLETE_MARKER in names and all(map(_is_publication_file, names - {INCOMPLETE_MARKER}))):
        raise InputError(f"{location} is not empty. Choose a new or empty destination.")
    for name in names - {INCOMPLETE_MARKER}:
        file_system.rm_file(f"{root}/{name}")
    file_system.makedirs(root, exist_ok=True)
    file_system.pipe_file(marker_path, b"")
    yield partial(_copy_file, file_system, root)
    file_system.rm_file(marker_path)


@contextmanager
def _write_hub_repository(repository: HubRepository, commit_message: str) -> Iterator[FileWriter]:
    """One commit replaces any earlier publication, which stays in the history. A new repository is private."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    api = HfApi()
    parent_commit = None
    existing_names: set[str] = set()
    try:
        parent_commit = api.model_info(repository.name, revision=repository.revision).sha
        existing_names = set(api.list_repo_files(repository.name, revision=parent_commit))
    except RepositoryNotFoundError:
        if repository.revision:
            raise
    existing_names = {name for name in existing_names if name.partition("/")[0] not in IGNORED_ENTRIES}
    is_publication = PUBLICATION_INDEX in existing_names and all(map(_is_publication_file, existing_names))
    if existing_names - {MODEL_CARD} and not is_publication:
        raise InputError(f"hf://{repository.name} has files that are not part of a publication. Choose another name.")

    additions: dict[str, CommitOperationAdd] = {}

    def add_file(name: str, path: Path, report_bytes: ByteCallback) -> FileRecord:
        additions[name] = CommitOperationAdd(name, path)
        upload_info = additions[name].upload_info
        record = FileRecord(upload_info.sha256.hex(), upload_info.size)
        report_bytes(record.size)
        return record

    yield add_file
    if parent_commit is None:
        api.create_repo(repository.name, private=True)
    deletions = [CommitOperationDelete(name) for name in sorted(existing_names - additions.keys())]
    try:
        api.create_commit(
            repository.name,
            [*additions.values(), *deletions],
            commit_message=commit_message,
            revision=repository.revision,
            parent_commit=parent_commit,
        )
    except ValueError as error:
        if MODEL_CARD not in str(error):
            raise
        raise InputError(
            f"The hub refused the card ({summarize_error(error)}). "
            f"Correct {MODEL_CARD} in the directory that `tessera resolve` prints."
        ) from error


def open_destination(location: Location, size_bytes: int, commit_message: str) -> AbstractContextManager[FileWriter]:
    """Return a context that checks a destination on entry, yields its writer, and completes it on success.

    Args:
        location: The destination.
        size_bytes: The disk space that a local directory needs.
        commit_message: For a hub repository.

    Raises:
        InputError: The destination is read-only, or has files that would be overwritten.
    """
    if location.is_http:
        raise InputError(f"{location} is read-only. Publish to a directory and upload it, or give hf://OWNER/NAME.")
    if location.directory:
        return _write_directory(location.directory, size_bytes)
    if location.repository:
        return _write_hub_repository(location.repository, commit_message)
    return _write_remote_directory(location)
