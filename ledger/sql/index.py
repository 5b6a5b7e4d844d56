"""The DuckDB index of the receipt files. The files are the source of truth, and the index can always be rebuilt.

DuckDB allows one writer or many readers, so a notebook that has the index open would make writes fail. A receipt is
therefore acknowledged once its file is written, and each query also reads the pending receipts: the files that are not
yet indexed. If too many are pending while a notebook locks the index, queries use a spare index instead.
"""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files
from itertools import batched
from pathlib import Path

import duckdb
from filelock import FileLock

from tessera.format.digests import digest_bytes
from tessera.ledger.identity import list_installed_identities
from tessera.ledger.storage.receipts import VERSION as RECEIPT_VERSION
from tessera.ledger.storage.store import Store

type Connection = duckdb.DuckDBPyConnection


def _read_sql_file(filename: str) -> str:
    return files(__package__).joinpath(filename).read_text()


TABLES_SQL = _read_sql_file("tables.sql")
INSERT_SQL = _read_sql_file("insert.sql")
VIEWS_SQL = _read_sql_file("views.sql") + _read_sql_file("decisions.sql")
TABLE_NAMES = re.findall(r"CREATE TABLE (\w+)", TABLES_SQL)
# The CREATE statement of each view and macro, by name. Each one follows those that it depends on.
DEFINITIONS = {
    match[1]: match[0] for match in re.finditer(r"^CREATE \w+ (\w+).*?;\n", VIEWS_SQL, re.DOTALL | re.MULTILINE)
}
# An index with another layout digest is never read, and its next update rebuilds it. Any edit to the SQL files,
# even to a comment, changes the digest.
LAYOUT_DIGEST = digest_bytes(f"{RECEIPT_VERSION}{TABLES_SQL}{INSERT_SQL}{VIEWS_SQL}".encode())
DUCKDB_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "storage_compatibility_version": "v1.4.0",
}
# The (engine, device type) pairs with a verdict. Only a verdict can be stale, so no other runtime needs an identity.
VERDICT_TARGETS_QUERY = """
    SELECT DISTINCT
        inputs ->> '$.scope.runtime.engine', if(starts_with(inputs ->> '$.scope.architecture', 'sm_'), 'cuda', 'cpu')
    FROM indexed WHERE kind IN ('verdict', 'rung_verdict')
"""
READ_ONLY_OPTIONS = "(READ_ONLY)"
READ_WRITE_OPTIONS = "(ROW_GROUP_SIZE 2048)"  # small, because each update rewrites the last row group
MAX_PENDING_RECEIPTS = 200  # above this, a query updates the index first
INSERT_BATCH_SIZE = 2048  # receipts


def format_sql_literal(text: str) -> str:
    """Quote `text` as an SQL string literal.

    Bound parameters would make DuckDB import pandas, which takes longer than most queries.
    """
    return "'" + text.replace("'", "''") + "'"


def format_sql_list(texts: Collection[str]) -> str:
    """Quote `texts` as a parenthesized list for `IN`. An empty collection gives `('')`, since `()` is invalid."""
    return f"({', '.join(map(format_sql_literal, texts or ['']))})"


def _attach_index(connection: Connection, path: Path, attach_options: str) -> set[str] | None:
    """Attach the index at `path` as the database `stored`, and return its receipt ids.

    Returns:
        None, with nothing attached, if the index is missing or corrupt, or has another layout.

    Raises:
        BlockingIOError: Another connection holds a conflicting lock on the file.
    """
    try:
        if path.exists():
            connection.execute(f"ATTACH {format_sql_literal(str(path))} AS stored {attach_options}")
            if connection.execute("SELECT digest FROM stored.layout").fetchall() == [(LAYOUT_DIGEST,)]:
                return {row[0] for row in connection.execute("SELECT id FROM stored.indexed").fetchall()}
    except duckdb.Error as error:
        # DuckDB's messages for a lock held by another process, and by this process.
        if re.search("Could not set lock|file handle conflict", str(error)):
            raise BlockingIOError from error
    _detach_index(connection)
    return None


def _detach_index(connection: Connection) -> None:
    connection.execute("DETACH DATABASE IF EXISTS stored")


def _define_here(connection: Connection) -> str:
    """Return the clause after CREATE for the view `here`, which lists the installed encoder and runtime identities."""
    identities = list_installed_identities(connection.execute(VERDICT_TARGETS_QUERY).fetchall())
    return f"VIEW here AS SELECT unnest(list_value{format_sql_list(identities)}) AS identity;"


def _list_required_names(query: str) -> list[str]:
    """Return the views and macros that `query` references, directly or transitively, dependencies first.

    A query that references none, such as SHOW TABLES, requires all.
    """
    referenced_names = set(re.findall(r"\w+", query.lower()))
    if referenced_names.isdisjoint([*DEFINITIONS, *TABLE_NAMES]):
        referenced_names = set(DEFINITIONS)
    required_names = []
    # A word that names a later definition, such as a JSON key, is not a dependency.
    for name in reversed(("here", *DEFINITIONS)):
        if name in referenced_names:
            required_names.append(name)
            referenced_names.update(re.findall(r"\w+", DEFINITIONS.get(name, "")))
    return required_names[::-1]


class Session:
    """A connection that sees the receipts as of its start, and can neither modify one nor access a file.

    Args:
        connection: Its current schema has the tables.
        has_views: Whether that schema also has DEFINITIONS. Otherwise each is created when a query needs it, because
            creating all of them takes longer than most queries.
    """

    def __init__(self, connection: Connection, has_views: bool) -> None:
        self._connection = connection
        self._defined_names = set(DEFINITIONS) if has_views else set()

    def prepare_connection(self, query: str) -> Connection:
        """Create the views that `query` needs, and return the connection."""
        for name in _list_required_names(query):
            if name not in self._defined_names:
                self._connection.execute(DEFINITIONS.get(name) or f"CREATE TEMP {_define_here(self._connection)}")
                self._defined_names.add(name)
        return self._connection


@dataclass(frozen=True)
class _Attachment:
    """The sources from which a connection reads the receipts.

    Attributes:
        pending_ids: The receipts to read from their files.
        is_attached: Whether an index is attached as `stored`, with all other receipts.
    """

    pending_ids: set[str]
    is_attached: bool


class Index:
    """The DuckDB files in `ledger_directory`, which index the receipts in `store`.

    Queries also see the receipts in `staged_store`, which are never indexed. That previews the effect of adding them.
    """

    def __init__(self, ledger_directory: Path, store: Store, staged_store: Store | None = None) -> None:
        self.path = ledger_directory / "ledger.duckdb"
        self.spare_path = ledger_directory / "spare.duckdb"
        self.store = store
        self.staged_store = staged_store
        self.lock = FileLock(ledger_directory / "index.lock")

    def update(self) -> None:
        """Index the pending receipts in the main index. Do nothing if a notebook has it open."""
        with self.lock, suppress(BlockingIOError):
            self._update_file(self.path)

    def rebuild(self) -> None:
        """Recreate the main index from the receipt files, and delete the spare index."""
        with self.lock:
            self.spare_path.unlink(missing_ok=True)
            self._rebuild_file(self.path)

    @contextmanager
    def open_session(self) -> Iterator[Session]:
        """Yield a session that sees every acknowledged receipt.

        It uses the index's stored views. Temporary views take precedence in their name resolution, and so add the
        pending receipts to the tables, and replace the stored `here`.
        """
        with duckdb.connect(config=DUCKDB_CONFIG) as connection:
            attachment = self._attach_for_query(connection)
            has_unindexed_receipts = bool(attachment.pending_ids or self.staged_store)
            if has_unindexed_receipts or not attachment.is_attached:
                connection.execute(TABLES_SQL)
                self._insert_receipts(connection, attachment.pending_ids)
            if self.staged_store:
                staged_ids = self.staged_store.list_ids() - self.store.list_ids()
                Index(self.path.parent, self.staged_store)._insert_receipts(connection, staged_ids)
            if attachment.is_attached:
                for name in TABLE_NAMES if has_unindexed_receipts else ():
                    connection.execute(f"CREATE TEMP VIEW {name} AS FROM memory.{name} UNION ALL FROM stored.{name}")
                connection.execute("USE stored")
            connection.execute(
                "SET temp_directory = ''; SET enable_external_access = false; SET lock_configuration = true"
            )
            yield Session(connection, has_views=attachment.is_attached)

    def _insert_receipts(self, connection: Connection, receipt_ids: set[str]) -> None:
        """Insert the files of `receipt_ids` into the tables of the connection's current schema."""
        directory = glob.escape(str(self.store.directory))
        for batch in batched(sorted(receipt_ids), INSERT_BATCH_SIZE):
            paths = ", ".join(format_sql_literal(f"{directory}/{receipt_id}.json") for receipt_id in batch)
            try:
                connection.execute(INSERT_SQL.replace("$VERSION", str(RECEIPT_VERSION)).replace("$PATHS", paths))
            except duckdb.Error:
                self.store.read_with_ancestors(batch)  # raises a FormatError that names the invalid receipt
                raise

    def _rebuild_file(self, path: Path) -> None:
        """Build an index in a temporary file, and replace `path` with it atomically."""
        temporary_path = path.with_name(".ledger.partial")
        for stale_path in (temporary_path, Path(f"{temporary_path}.wal"), Path(f"{path}.wal")):
            stale_path.unlink(missing_ok=True)
        with duckdb.connect(config=DUCKDB_CONFIG) as connection:
            connection.execute(f"ATTACH {format_sql_literal(str(temporary_path))} AS stored {READ_WRITE_OPTIONS}")
            connection.execute(f"USE stored; {TABLES_SQL}")
            layout_columns = f"{RECEIPT_VERSION} AS version, {format_sql_literal(LAYOUT_DIGEST)} AS digest"
            connection.execute(f"CREATE TABLE layout AS SELECT {layout_columns}")
            self._insert_receipts(connection, self.store.list_ids())
            connection.execute(f"CREATE {_define_here(connection)}{VIEWS_SQL}")
        temporary_path.replace(path)

    def _find_pending_ids(self, connection: Connection, path: Path, attach_options: str) -> set[str] | None:
        """Attach the index at `path`, and return the ids of the receipts that it lacks.

        Returns:
            None if the index needs a rebuild: `_attach_index` rejects it, or it has a receipt whose file is missing.
        """
        indexed_ids = _attach_index(connection, path, attach_options)
        if indexed_ids is None:
            return None
        stored_ids = self.store.list_ids()
        return stored_ids - indexed_ids if indexed_ids <= stored_ids else None

    def _update_file(self, path: Path) -> None:
        """Insert the pending receipts into the index at `path`, or rebuild it. Raises BlockingIOError if locked."""
        with duckdb.connect(config=DUCKDB_CONFIG) as connection:
            pending_ids = self._find_pending_ids(connection, path, READ_WRITE_OPTIONS)
            if pending_ids is not None:
                connection.execute("USE stored")
                self._insert_receipts(connection, pending_ids)
                connection.execute(f"CREATE OR REPLACE {_define_here(connection)}")
                return
        self._rebuild_file(path)

    def _attach_read_only(self, connection: Connection, path: Path) -> _Attachment:
        """Attach the index at `path`. If it is locked or needs a rebuild, every receipt is pending."""
        with suppress(BlockingIOError):
            pending_ids = self._find_pending_ids(connection, path, READ_ONLY_OPTIONS)
            if pending_ids is not None:
                return _Attachment(pending_ids, is_attached=True)
        _detach_index(connection)
        return _Attachment(self.store.list_ids(), is_attached=False)

    def _attach_for_query(self, connection: Connection) -> _Attachment:
        """Attach the main index, or else the spare one, updating it first if too many receipts are pending."""
        # If the home is read-only or its disk is full, use the main index without updating it.
        with suppress(OSError, duckdb.OperationalError):
            if self.store.directory.is_dir():
                with self.lock:
                    for path in (self.path, self.spare_path):
                        attachment = self._attach_read_only(connection, path)
                        if len(attachment.pending_ids) <= MAX_PENDING_RECEIPTS:
                            return attachment
                        _detach_index(connection)
                        with suppress(BlockingIOError):
                            self._update_file(path)
                            return self._attach_read_only(connection, path)
        return self._attach_read_only(connection, self.path)
