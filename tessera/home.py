"""The home directory, which contains the ledger, the stage cache and the releases."""

import os
import re
import shutil
from pathlib import Path

from tessera.errors import InputError

CACHE_DIRECTORY_NAME = "cache"  # has a subdirectory for each stage, named by its cache key
RELEASES_DIRECTORY_NAME = "releases"  # has a subdirectory for each released checkpoint, named by its digest
MIN_FREE_BYTES = 2**24
# DuckDB and Prefect parse paths as URLs, so a query mark or a percent escape would redirect their files.
URL_SYNTAX_PATTERN = re.compile(r"\?|%[0-9a-fA-F]{2}")


def resolve_home(home: str | os.PathLike[str] | None = None) -> Path:
    """Return the absolute path of `home`, which defaults to $TESSERA_HOME and then to ~/.tessera."""
    return Path(home or os.environ.get("TESSERA_HOME") or "~/.tessera").expanduser().resolve()


def create_home(home: Path, *subdirectories: str | Path) -> None:
    """Create `home` and the `subdirectories` in it, where they do not exist.

    Raises:
        InputError: The path of `home` contains URL syntax, or a directory cannot be created.
    """
    remedy = "Set TESSERA_HOME to another directory."
    if match := URL_SYNTAX_PATTERN.search(str(home)):
        raise InputError(f"DuckDB and Prefect misread the {match[0]!r} in {home}. {remedy}")
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since it will contain users' tokenized text
        for subdirectory in subdirectories:
            (home / subdirectory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {home}: {error.strerror}. {remedy}") from error


def validate_home_disk_space(home: Path) -> None:
    """Create `home`, and raise InputError if its file system has fewer than `MIN_FREE_BYTES` available."""
    create_home(home)
    free_bytes = shutil.disk_usage(home).free
    if free_bytes < MIN_FREE_BYTES:
        raise InputError(
            f"{home} has only {free_bytes:,} bytes free. Free some disk space, for example with `tessera gc`."
        )
