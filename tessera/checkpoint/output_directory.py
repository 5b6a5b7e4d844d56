"""Writing an output directory so that no existing file is overwritten and no partial output looks complete."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tessera.checkpoint.local_paths import remove_local_paths_from_files
from tessera.checkpoint.manifest import CARD_EVIDENCE, MODEL_CARD
from tessera.errors import InputError
from tessera.format.accountant import Layout
from tessera.models.source import CONFIG_FILE, INDEX_FILE

STAGING_DIRECTORY = ".tessera-partial"
COMMIT_JOURNAL = ".moving"  # in the staging directory: the names being moved out of it, in order, joined by "/"
DISK_MARGIN_BYTES = 2**20


def _find_partially_committed(output_directory: Path) -> set[Path]:
    """Return the files that an interrupted commit moved into `output_directory`. Empty if the commit finished."""
    staging_directory = output_directory / STAGING_DIRECTORY
    journal = staging_directory / COMMIT_JOURNAL
    if not journal.exists():
        return set()
    names = os.fsdecode(journal.read_bytes()).split("/")
    if not (staging_directory / names[-1]).exists():
        return set()
    return {path for path in output_directory.iterdir() if path.name in names}


def _remove_staging(output_directory: Path) -> None:
    """Roll back any interrupted commit in `output_directory`, and delete its staging directory."""
    staging_directory = output_directory / STAGING_DIRECTORY
    for path in _find_partially_committed(output_directory):
        path.rename(staging_directory / path.name)
    shutil.rmtree(staging_directory, ignore_errors=True)


def _commit_staging(output_directory: Path) -> None:
    """Move the staged files into `output_directory`. The config is last, since no loader starts without it."""
    staging_directory = output_directory / STAGING_DIRECTORY
    names = sorted((path.name for path in staging_directory.iterdir()), key=lambda name: name == CONFIG_FILE)
    for name in names:
        if (output_directory / name).exists():
            raise InputError(
                f"{output_directory / name} was created while this command ran. Move it, and run the command again."
            )
    (staging_directory / COMMIT_JOURNAL).write_bytes(os.fsencode("/".join(names)))
    for name in names:
        (staging_directory / name).rename(output_directory / name)


def _acquire_staging(output_directory: Path, descriptor: int, argument_name: str) -> Path:
    """Lock `descriptor`, which is open on `output_directory`, and create and return an empty staging directory."""
    staging_directory = output_directory / STAGING_DIRECTORY
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        user_paths = set(output_directory.iterdir()) - {staging_directory} - _find_partially_committed(output_directory)
        if user_paths or staging_directory.is_symlink():
            raise InputError(f"{output_directory} is not empty. Choose a new or empty directory.")
        _remove_staging(output_directory)  # left by a killed run
        staging_directory.mkdir()
    except BlockingIOError as error:
        raise InputError(f"Another run is writing to {output_directory}. Choose another directory.") from error
    except OSError as error:
        raise InputError(
            f"Cannot write to {output_directory}: {error.strerror}. Choose another {argument_name}."
        ) from error
    return staging_directory


@contextmanager
def stage_output_directory(output_directory: Path, size_bytes: int, argument_name: str = "--out") -> Iterator[Path]:
    """Lock an output directory on entry, and move the files written in the block into it on success.

    Args:
        output_directory: A new or empty directory. If it is new and the block raises, it is removed.
        size_bytes: The disk space that the files will need.
        argument_name: The argument that gave `output_directory`, for error messages.

    Yields:
        The staging directory to write to.

    Raises:
        InputError: `output_directory` is not empty, is locked by another run, is not writable, or lacks the space.
    """
    is_new = not output_directory.exists()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(output_directory, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"Cannot create the directory {output_directory}: {error.strerror}. Choose another {argument_name}."
        ) from error
    try:
        staging_directory = _acquire_staging(output_directory, descriptor, argument_name)
        try:
            free_bytes = shutil.disk_usage(output_directory).free
            required_bytes = size_bytes + DISK_MARGIN_BYTES
            if free_bytes < required_bytes:
                raise InputError(
                    f"{output_directory} has {free_bytes:,} bytes free, and needs {required_bytes:,}. "
                    "Free some disk space."
                )
            yield staging_directory
            _commit_staging(output_directory)
        finally:
            _remove_staging(output_directory)
            if is_new:
                with suppress(OSError):  # it is not empty after a commit
                    output_directory.rmdir()
    finally:
        os.close(descriptor)


def write_side_files(
    directory: Path, config: Mapping[str, Any], shards: Layout, side_files: Mapping[str, Path]
) -> None:
    """Write the files of a model other than its tensors. Local paths are removed from its configuration files.

    Args:
        directory: The model directory.
        config: The contents of config.json.
        shards: The safetensors files to list in the index.
        side_files: The files to copy, by their names in `directory`. The model card loses its evidence section.
    """
    for name, path in side_files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, directory / name)
    if MODEL_CARD in side_files:
        card = side_files[MODEL_CARD].read_bytes().decode("latin-1")  # round-trips any bytes
        (directory / MODEL_CARD).write_bytes(CARD_EVIDENCE.sub("", card).encode("latin-1"))
    index = {
        "metadata": {"total_size": sum(spec.nbytes for specs in shards.values() for spec in specs.values())},
        "weight_map": {tensor: file_name for file_name, specs in shards.items() for tensor in specs},
    }
    for name, document in ((INDEX_FILE, index), (CONFIG_FILE, config)):
        (directory / name).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
    remove_local_paths_from_files(directory, [CONFIG_FILE, *side_files])
