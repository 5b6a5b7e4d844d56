"""The cache's directories: one for each stage, named by its key, with a lock and a marker file beside it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tessera.checkpoint.manifest import MODEL_CARD
from tessera.format.digests import digest_file
from tessera.home import CACHE_DIRECTORY_NAME
from tessera.ledger.storage.receipts import Receipt

LOCK_SUFFIX = ".lock"
IN_PROGRESS_SUFFIX = ".begun"  # while this file exists, the directory holds partial output that a later run resumes


def get_stage_directory(home: Path, key: str | None) -> Path:
    """Return the directory of the stage with the cache key `key`."""
    return home / CACHE_DIRECTORY_NAME / str(key)


@contextmanager
def lock_stage(stage_directory: Path, raise_if_cancelled: Callable[[], None]) -> Iterator[None]:
    """Hold an exclusive file lock on `stage_directory`, calling `raise_if_cancelled` every second while waiting."""
    lock = FileLock(stage_directory.with_suffix(LOCK_SUFFIX))
    while not lock.is_locked:
        raise_if_cancelled()
        with suppress(Timeout):
            lock.acquire(timeout=1)
    try:
        yield
    finally:
        lock.release()


def _digest_files(directory: Path, names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(digest_file, (directory / name for name in names)), strict=True))


def digest_stage_files(stage_directory: Path) -> dict[str, str]:
    """Hash each file in `stage_directory` by its relative path, except hidden files and model cards."""
    paths = (path for path in stage_directory.rglob("*") if not path.name.startswith((".", MODEL_CARD)))
    names = (path.relative_to(stage_directory).as_posix() for path in paths if path.is_file())
    return _digest_files(stage_directory, names)


def has_intact_files(home: Path, receipt: Receipt) -> bool:
    """Whether every file that `receipt` lists is in the cache of `home`, with the recorded digest."""
    directory = get_stage_directory(home, receipt.key)
    if not all((directory / name).is_file() for name in receipt.files):
        return False
    return _digest_files(directory, receipt.files) == receipt.files
