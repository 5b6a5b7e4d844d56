"""Removing the cached files and checkpoints that no alias needs. Receipts are never removed."""

import shutil
from collections import Counter
from pathlib import Path

from tessera.errors import CheckError
from tessera.flows.cache.directories import IN_PROGRESS_SUFFIX, LOCK_SUFFIX
from tessera.flows.options.evidence_commands import GcOptions
from tessera.flows.releases.aliases import find_rollback_target, list_current_releases
from tessera.flows.releases.directories import lock_directory
from tessera.flows.type_aliases import Report
from tessera.home import CACHE_DIRECTORY_NAME, RELEASES_DIRECTORY_NAME
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import DIGEST_PATTERN

# Each alias's current and previous checkpoint. Tokens are kept too, because the evidence refers to them.
REQUIRED_NAMES = """
    SELECT checkpoint AS name FROM aliases
    UNION SELECT checkpoint FROM releases WHERE receipt IN (SELECT previous FROM aliases)
    UNION SELECT key FROM indexed WHERE kind = 'text'
"""
# A checkpoint's directory is named by its digest in the releases, and by its export's key in the cache.
ATTESTED_NAMES = """
    WITH attested AS (SELECT checkpoint AS name FROM standings WHERE subject = checkpoint AND status = 'attested')
    FROM attested UNION SELECT key FROM indexed WHERE kind = 'export' AND (brief ->> 'checkpoint') IN (FROM attested)
"""
MARKER_SUFFIXES = (LOCK_SUFFIX, IN_PROGRESS_SUFFIX)


def _is_active_download(path: Path) -> bool:
    if path.suffix != ".partial" or not path.is_dir():
        return False
    with lock_directory(path) as is_locked:
        return not is_locked


def _list_unneeded_paths(ledger: Ledger, includes_attested: bool) -> list[Path]:
    kept_names = {row["name"] for row in ledger.sql(REQUIRED_NAMES)}
    rollback_targets = (find_rollback_target(ledger, release) for release in list_current_releases(ledger))
    kept_names |= {target.checkpoint_digest for target in rollback_targets if target}
    if not includes_attested:
        kept_names |= {row["name"] for row in ledger.sql(ATTESTED_NAMES)}
    return [
        path
        for directory_name in (CACHE_DIRECTORY_NAME, RELEASES_DIRECTORY_NAME)
        for path in sorted(ledger.home.glob(f"{directory_name}/*"))
        if DIGEST_PATTERN.fullmatch(path.stem)
        and path.suffix in ("", ".partial", *MARKER_SUFFIXES)
        and path.name not in kept_names
        and not _is_active_download(path)
    ]


def _count_freed_bytes(paths: list[Path]) -> int:
    """A file is freed only with the last of its hard links."""
    statuses = (file.lstat() for path in paths for file in [path, *path.rglob("*")] if not file.is_dir())
    links = Counter((status.st_ino, status.st_nlink, status.st_size) for status in statuses)
    return sum(size for (_, link_count, size), removed_count in links.items() if removed_count == link_count)


def _describe_contents(ledger: Ledger, paths: list[Path]) -> dict[str, str]:
    rows = ledger.sql("SELECT DISTINCT key, kind, brief ->> 'checkpoint' AS checkpoint FROM indexed WHERE key NOTNULL")
    stages = {row["key"]: f"checkpoint {row['checkpoint']}" if row["checkpoint"] else row["kind"] for row in rows}
    return {
        str(path): stages.get(path.name, "release" if path.parent.name == RELEASES_DIRECTORY_NAME else "unfinished")
        for path in paths
        if path.suffix not in MARKER_SUFFIXES
    }


def collect_garbage(options: GcOptions) -> Report:
    """Remove what no alias needs, as `options` select. Raise CheckError if a run is active."""
    ledger = Ledger(options.home)
    with ledger.lock_decisions():
        if not options.dry_run and (active_run_ids := ledger.list_active_runs()):
            run_id = active_run_ids[0][:12]
            raise CheckError(f"Cannot run gc while run {run_id} is active. Wait, or run `tessera cancel {run_id}`.")
        ledger.validate_journal()
        paths = _list_unneeded_paths(ledger, options.attested)
        freed_bytes = _count_freed_bytes(paths)
        for path in [] if options.dry_run else paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    contents = _describe_contents(ledger, paths)
    return {"dry_run": options.dry_run, "freed_bytes": freed_bytes, "removed": list(contents), "contents": contents}
