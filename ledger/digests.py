"""Resolution of short digests. Tessera prints the first 12 hexadecimal digits of a digest, and accepts 6 or more."""

from pathlib import Path
from typing import TYPE_CHECKING

from tessera.errors import InputError
from tessera.format.digests import parse_digest_prefix
from tessera.home import CACHE_DIRECTORY_NAME, RELEASES_DIRECTORY_NAME
from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.storage.receipts import DIGEST_PATTERN

if TYPE_CHECKING:
    from tessera.ledger.ledger import Ledger


def find_checkpoint_digest(ledger: "Ledger", text: str) -> str | None:
    """Return the digest that starts with `text` among the checkpoints that `ledger` has a receipt on, or None.

    Raises:
        InputError: Several digests start with `text`.
    """
    if (prefix := parse_digest_prefix(text)) is None:
        return None
    rows = ledger.sql(f"""
        SELECT DISTINCT inputs ->> 'checkpoint' AS digest
        FROM (FROM indexed WHERE contains(inputs, '"checkpoint":"{prefix}')) WHERE starts_with(digest, '{prefix}')
        ORDER BY digest LIMIT 2
    """)
    digests: list[str] = [row["digest"] for row in rows if DIGEST_PATTERN.fullmatch(row["digest"])]
    if len(digests) > 1:
        raise InputError(f"{text!r} matches the checkpoints {' and '.join(digests)}. Give more digits.")
    return next(iter(digests), None)


def find_checkpoint_directory(ledger: "Ledger", digest: str) -> Path | None:
    """Return a directory whose manifest has the full `digest`, or None. The other files are not verified.

    The candidates are the home's release, its cache, and the directories that runs were given as `checkpoint`.
    """
    from tessera.checkpoint.manifest import MANIFEST, read_manifest  # imports NumPy

    quoted_digest = format_sql_literal(digest)
    exports = ledger.sql(f"""
        SELECT key FROM indexed WHERE kind = 'export' AND (brief ->> 'checkpoint') = {quoted_digest}
        ORDER BY created_at DESC
    """)
    runs = ledger.sql(f"""
        SELECT request ->> 'checkpoint' AS directory FROM runs WHERE checkpoint = {quoted_digest} AND directory NOTNULL
        ORDER BY started_at DESC
    """)
    candidates = [
        ledger.home / RELEASES_DIRECTORY_NAME / digest,
        *(ledger.home / CACHE_DIRECTORY_NAME / str(row["key"]) for row in exports),
        *(Path(row["directory"]) for row in runs),
    ]
    return next(
        (path for path in candidates if (path / MANIFEST).is_file() and read_manifest(path).digest == digest), None
    )


def resolve_checkpoint_argument(ledger: "Ledger", argument: str) -> str:
    """Replace a checkpoint's digest with its directory.

    Args:
        ledger: The ledger in which to look the digest up.
        argument: A command's argument. It is returned unchanged if it is not a digest prefix, or if a path or an alias
            has that name.

    Raises:
        InputError: The prefix matches no checkpoint or several, or the checkpoint's files are not found.
    """
    if parse_digest_prefix(argument) is None or Path(argument).exists() or ledger.aliases(argument):
        return argument
    if (digest := find_checkpoint_digest(ledger, argument)) is None:
        raise InputError(
            f"{argument} does not exist, and no checkpoint in the ledger has a digest that starts with it. "
            "`tessera ledger runs` lists each run's checkpoint."
        )
    if (directory := find_checkpoint_directory(ledger, digest)) is None:
        raise InputError(
            f"The files of checkpoint {digest[:12]} are not in {ledger.home}: they were written elsewhere, or "
            "removed by `tessera gc`. Give the checkpoint's directory."
        )
    return str(directory)
