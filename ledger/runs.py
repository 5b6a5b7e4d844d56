"""Liveness of runs. An active run holds a lock on a file named by its id, which the OS releases if the process dies."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tessera.ledger.sql.index import Index, format_sql_literal
from tessera.ledger.sql.query import execute_query
from tessera.ledger.storage.receipts import Receipt
from tessera.ledger.storage.store import Store


class RunLocks:
    """The lock files in `directory`, for the runs whose receipts are in `store` and `index`."""

    def __init__(self, directory: Path, store: Store, index: Index) -> None:
        self._directory = directory
        self._store = store
        self._index = index

    def create_lock(self, run_id: str) -> FileLock:
        """Return the lock that marks `run_id` as active while it is held."""
        return FileLock(self._directory / run_id)

    def close_abandoned_runs(self) -> None:
        """Delete each lock file that no process holds. If its run has no `run_end` receipt, record an interruption."""
        for path in self._directory.glob("*"):
            with suppress(Timeout, OSError), FileLock(path, timeout=0):
                if self._is_unfinished(path.name):
                    self._store.add([Receipt("run_end", {}, {"status": "interrupted"}, run=path.name)])
                path.unlink(missing_ok=True)

    def list_active_runs(self) -> list[str]:
        """Close the abandoned runs, and return the ids of the others."""
        self.close_abandoned_runs()
        return [path.name for path in self._directory.glob("*")]

    def _is_unfinished(self, run_id: str) -> bool:
        """Return whether `run_id` has a `run` receipt and no `run_end` receipt."""
        quoted_id = format_sql_literal(run_id)
        query = f"SELECT kind FROM indexed WHERE id = {quoted_id} OR (run = {quoted_id} AND kind = 'run_end')"
        return execute_query(self._index, query).rows == [{"kind": "run"}]
