"""The directories of released checkpoints: checking, locking and replacing them."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tessera.checkpoint.reader import Checkpoint
from tessera.errors import FormatError, InputError


def has_intact_checkpoint(directory: Path, digest: str) -> bool:
    """Return whether `directory` holds the checkpoint `digest`. This verifies every byte."""
    try:
        return Checkpoint(directory).digest == digest
    except (InputError, FormatError):
        return False


def replace_directory(source: Path, target: Path) -> None:
    """Rename `source` to `target`, deleting any directory that is there."""
    shutil.rmtree(target, ignore_errors=True)
    source.rename(target)


@contextmanager
def lock_directory(directory: Path) -> Iterator[bool]:
    """Try to lock `directory` without waiting, and yield whether that succeeded. This creates no lock file."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except BlockingIOError:
            is_locked = False
        yield is_locked
    finally:
        os.close(descriptor)
