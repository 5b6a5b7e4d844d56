"""Keeping private files and local paths out of a publication."""

import os
import re
from pathlib import Path

from tessera.checkpoint.local_paths import list_files_with_local_paths
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import CheckError

# Top-level directories with users' files on other machines, such as the one that trained the model.
COMMON_USER_ROOTS = {"home", "Users", "root", "mnt", "data", "scratch", "workspace", "content"}
SYSTEM_ROOTS = {"bin", "dev", "etc", "lib", "proc", "sbin", "sys", "usr"}


def remove_card_paths(card: str) -> str:
    """Reduce each absolute path of a user's file in `card` to its last component.

    Trainers write the paths of the base model and the data sets into a model's card.
    """
    roots = (COMMON_USER_ROOTS | {path.name for path in Path(os.sep).iterdir()}) - SYSTEM_ROOTS
    root_pattern = "|".join(map(re.escape, sorted(roots)))
    # The lookbehinds exclude the path of a URL, its host, and the middle of a relative path.
    return re.sub(rf"(?<![\w.~-])(?<!:/)/(?:{root_pattern})(?:/[^\s/\"'`<>()\[\]]+)*/(?=[^\s/])", "", card)


def validate_publishable(checkpoint: Checkpoint) -> None:
    """Raise CheckError if a file that the digest of `checkpoint` covers, and so cannot be omitted, may be private."""
    remedy = "Run `tessera repack` on it, and promote and release the copy."
    if checkpoint.extra_files:
        names = ", ".join(checkpoint.extra_files[:10])
        raise CheckError(f"{checkpoint.directory} has files that no loader needs and may be private: {names}. {remedy}")
    if path_files := list_files_with_local_paths(checkpoint.directory, checkpoint.manifest.files):
        raise CheckError(f"{checkpoint.directory} has a local path in {', '.join(path_files)}. {remedy}")
