"""Reading a publication: listing its files, and downloading each with verification and resumption."""

from contextlib import suppress
from pathlib import Path
from typing import IO

from tessera.errors import FormatError, InputError
from tessera.flows.releases.publication.index import (
    IGNORED_ENTRIES,
    PUBLICATION_INDEX,
    SIGNATURE_FILE,
    FileRecord,
    PublicationIndex,
)
from tessera.flows.releases.publication.locations import Location, get_http_status
from tessera.flows.releases.publication.transfer import ByteCallback, StreamHasher
from tessera.format.documents import MAX_DOCUMENT_BYTES

RANGE_REQUEST_BYTES = 2**25


class PublicationSource:
    """The files at `location`.

    Raises:
        InputError: There is nothing at `location`.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self._file_system, self._root = location.open_file_system()
        self._sizes = None if location.is_http else self._list_sizes()  # HTTP has no listings
        if not (self._file_system.exists(self._get_path(PUBLICATION_INDEX)) if location.is_http else self._sizes):
            raise InputError(
                f"No publication was found at {location}. Give the directory or URL that `tessera publish` wrote to, "
                "or hf://OWNER/NAME for a hub repository."
            )

    def _get_path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _list_sizes(self) -> dict[str, int]:
        """Return the size of each file by relative name. A pipe, a device or a broken link has the size -1."""
        if directory := self._location.directory:
            if not (directory / PUBLICATION_INDEX).exists():  # do not traverse an arbitrary directory
                return {path.name: -1 for path in directory.glob("*")}
            paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
            return {str(path.relative_to(directory)): path.stat().st_size if path.is_file() else -1 for path in paths}
        with suppress(FileNotFoundError):
            entries = self._file_system.find(self._root, detail=True)
            return {path.removeprefix(self._root).lstrip("/"): entry["size"] for path, entry in entries.items()}
        return {}

    def _open_file(self, name: str, offset: int = 0) -> IO[bytes]:
        if self._sizes is not None and self._sizes.get(name, -1) < 0:
            raise FormatError(f"{name} is missing.")
        is_streamed = not offset and (self._location.is_http or self._location.repository)
        try:
            file: IO[bytes] = self._file_system.open(
                self._get_path(name), "rb", block_size=0 if is_streamed else RANGE_REQUEST_BYTES
            )
        except FileNotFoundError as error:
            # fsspec reports any failure of an HTTP request as FileNotFoundError, with the real error as its cause.
            if self._location.is_http and error.__cause__ and get_http_status(error.__cause__) != 404:
                raise error.__cause__ from None
            raise FormatError(f"{name} is missing.") from error
        if offset:
            file.seek(offset)
        return file

    def download_document(self, name: str, path: Path) -> None:
        """Copy the index or the signature `name` to `path`, and raise FormatError if it is missing or too large."""
        hasher = StreamHasher(lambda _: None)
        with self._open_file(name) as source, path.open("wb") as target:
            hasher.consume_stream(source, target, MAX_DOCUMENT_BYTES)
        if hasher.size > MAX_DOCUMENT_BYTES:
            raise FormatError(f"{name} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB.")

    def validate_listing(self, index: PublicationIndex) -> None:
        """Raise FormatError if the source has a file that `index` does not list, lacks one, or differs in a size."""
        if self._sizes is None:
            return
        for name in sorted(self._sizes.keys() - {PUBLICATION_INDEX, SIGNATURE_FILE, *index.files}):
            if name.partition("/")[0] not in IGNORED_ENTRIES:
                raise FormatError(f"{name[:120]!r} is not listed in {PUBLICATION_INDEX}.")
        for name, record in index.files.items():
            if (size := self._sizes.get(name, -1)) != record.size:
                cause = "is missing" if size < 0 else f"has {size:,} bytes instead of {record.size:,}"
                raise FormatError(f"{name} {cause}.")

    def _complete_file(self, name: str, expected: FileRecord, path: Path, report_bytes: ByteCallback) -> bool:
        """Append to `path` what it lacks of the file `name`, and return whether it then matches `expected`."""
        hasher = StreamHasher(report_bytes)
        with path.open("a+b") as target:
            target.seek(0)
            hasher.consume_stream(target)
            if hasher.size < expected.size:
                with self._open_file(name, hasher.size) as source:
                    hasher.consume_stream(source, target, expected.size)
        return hasher.record == expected

    def download_file(self, name: str, expected: FileRecord, path: Path, report_bytes: ByteCallback) -> None:
        """Download a file, and continue an interrupted download if `path` exists.

        Args:
            name: The file's name in the publication.
            expected: Its record in the index.
            path: The file to write.
            report_bytes: Takes each number of bytes that were processed.

        Raises:
            FormatError: The file is missing, or does not match `expected`.
        """
        path.parent.mkdir(exist_ok=True)
        if path.exists():
            with suppress(ValueError):  # raised by fsspec if an HTTP server does not support ranges
                if self._complete_file(name, expected, path, report_bytes):
                    return
            path.unlink()  # the local part may be what is damaged
        if not self._complete_file(name, expected, path, report_bytes):
            raise FormatError(f"{name} does not match its digest.")
