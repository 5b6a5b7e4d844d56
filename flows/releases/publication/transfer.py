"""Copying files in parallel and in constant memory, and hashing them in the same pass."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import IO

from tessera.errors import Cancelled
from tessera.flows.releases.publication.index import FileRecord
from tessera.flows.type_aliases import ProgressCallback

CHUNK_BYTES = 2**20  # fits in a core's cache, from which it is both hashed and written
MAX_CONCURRENT_FILES = 8

type ByteCallback = Callable[[int], None]


class StreamHasher:
    """Hashes the concatenation of the streams that it consumes, and calls `report_bytes` with each chunk's size."""

    def __init__(self, report_bytes: ByteCallback) -> None:
        self.size = 0
        self._hash = hashlib.sha256()
        self._report_bytes = report_bytes

    @property
    def record(self) -> FileRecord:
        return FileRecord(self._hash.hexdigest(), self.size)

    def consume_stream(self, source: IO[bytes], target: IO[bytes] | None = None, max_size: int | None = None) -> None:
        """Read `source` to its end or until `size` exceeds `max_size`, and write it to `target` if that is given."""
        while (max_size is None or self.size <= max_size) and (chunk := source.read(CHUNK_BYTES)):
            self._hash.update(chunk)
            if target is not None:
                target.write(chunk)
            self.size += len(chunk)
            self._report_bytes(len(chunk))


def transfer_files[Result](
    sizes: Mapping[str, int], transfer_file: Callable[[str, ByteCallback], Result], report_progress: ProgressCallback
) -> dict[str, Result]:
    """Transfer files concurrently, the largest first. An error or an interrupt stops the others at their next chunk.

    Args:
        sizes: The size of each file in bytes, by name.
        transfer_file: Takes a name, and a callback for each number of bytes that it has processed.
        report_progress: Takes each completed fraction of the total size.

    Returns:
        The result of `transfer_file` for each name.
    """
    total_bytes = max(sum(sizes.values()), 1)
    stop_event = Event()

    def report_bytes(byte_count: int) -> None:
        if stop_event.is_set():
            raise Cancelled("The transfer was stopped.")
        report_progress(byte_count / total_bytes)

    executor = ThreadPoolExecutor(MAX_CONCURRENT_FILES)
    try:
        names = sorted(sizes, key=sizes.__getitem__, reverse=True)
        futures = {executor.submit(transfer_file, name, report_bytes): name for name in names}
        return {futures[future]: future.result() for future in as_completed(futures)}
    finally:
        stop_event.set()
        executor.shutdown(cancel_futures=True)
