"""`Ledger`: the interface to a home's receipts, their SQL index and the locks that order decisions."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from tessera.contracts.attested import HOME_CONTRACT_FILENAME, Entry, build_contract
from tessera.errors import CheckError, InputError
from tessera.format.digests import serialize_canonical_json
from tessera.gates.policy import Policy
from tessera.home import create_home, resolve_home
from tessera.ledger.analysis.checkpoints import explain_alias, explain_checkpoint
from tessera.ledger.analysis.diff import diff_runs
from tessera.ledger.analysis.runs import explain_run
from tessera.ledger.analysis.subjects import resolve_subject
from tessera.ledger.digests import find_checkpoint_digest
from tessera.ledger.explain import explain_rungs
from tessera.ledger.junit import build_test_receipt
from tessera.ledger.runs import RunLocks
from tessera.ledger.sql.index import Index, Session, format_sql_list, format_sql_literal
from tessera.ledger.sql.query import QueryResult, execute_query, fetch_result, open_query
from tessera.ledger.sql.rows import Row, Rows
from tessera.ledger.storage.exchange import IMPORT_KIND, merge_export, write_export
from tessera.ledger.storage.receipts import Receipt, write_durably
from tessera.ledger.storage.store import Store

if TYPE_CHECKING:
    import pandas

# `export(evidence=True)` writes the receipts of these kinds, and their ancestors.
EVIDENCE_KINDS = (
    "verdict",
    "rung_verdict",
    "evaluate",
    "bound",
    "census",
    "verify",
    "revoke",
    "repack",
    "tests",
    "tasks",
)
ENTRY_COLUMNS = "rung, checkpoint, status, reason, grade, model, kl_mean, policy, policy_settings, scope, receipt"
DIFFERING_ALIASES_QUERY = """
    SELECT alias, imported_aliases.checkpoint, aliases.checkpoint AS local_checkpoint,
        imported_aliases.who, imported_aliases.why
    FROM imported_aliases LEFT JOIN aliases USING (alias)
    WHERE imported_aliases.checkpoint IS DISTINCT FROM aliases.checkpoint ORDER BY ALL
"""


class Ledger:
    """The ledger of one home directory. Each `tessera ledger` command is a method.

    An instance holds no file open between calls, and queries create nothing in a home that has no ledger.

    Args:
        home: The home directory. The default is TESSERA_HOME, or else `~/.tessera`.

    Attributes:
        home: The absolute path of the home directory.
        store: The receipt files.
        index: The DuckDB index of `store`.
        active_runs_directory: The directory with a lock file for each active run.
    """

    def __init__(self, home: str | PathLike[str] | None = None) -> None:
        self.home = resolve_home(home)
        ledger_directory = self.home / "ledger"
        self.store = Store(ledger_directory)
        self.index = Index(ledger_directory, self.store)
        self.active_runs_directory = ledger_directory / "running"
        self._run_locks = RunLocks(self.active_runs_directory, self.store, self.index)
        self._decision_lock = FileLock(ledger_directory / "decisions.lock")
        self._cache_keys_by_id: dict[str, str | None] = {}
        self._session: Session | None = None  # set only in a snapshot

    # Commands that query the ledger

    def sql(self, query: str) -> list[Row]:
        """Run a read-only query over the ledger's views.

        Args:
            query: One SELECT statement in DuckDB's SQL. It cannot access files.

        Returns:
            A dict for each row, with JSON columns parsed. A notebook renders the list as a table.

        Raises:
            InputError: `query` is not exactly one SELECT statement, or it fails.
            FormatError: A receipt that is not yet indexed is altered or invalid.
        """
        return self.fetch_columns_and_rows(query).rows

    def query(self, sql: str) -> "pandas.DataFrame":
        """Run a read-only query over the ledger's views, and return a pandas frame.

        Args:
            sql: One SELECT statement in DuckDB's SQL. It cannot access files.

        Returns:
            The result, with JSON columns as strings.

        Raises:
            InputError: `sql` is not exactly one SELECT statement, or it fails.
            FormatError: A receipt that is not yet indexed is altered or invalid.
        """
        with self._open_session() as session, open_query(session, sql) as relation:
            frame: pandas.DataFrame = relation.df()
        return frame

    def runs(self) -> list[Row]:
        """List the runs.

        Returns:
            The rows of the `runs` view, latest first. A run whose process died has the status `interrupted`.
        """
        return self.sql("FROM runs ORDER BY started_at DESC")

    def rungs(self) -> list[Row]:
        """List the standing of each rung, in each scope and under each policy.

        Returns:
            The rows of the `rungs` view, ordered by model, rung and mode. `status` is `attested`, `failed`, `stale`,
            `revoked` or `unmeasured`.
        """
        return self.sql("FROM rungs ORDER BY model, rung, mode")

    def why(self, subject: str | PathLike[str] | None = None, model: str | None = None) -> list[Row]:
        """Explain the status of a rung, an alias, a checkpoint or a run.

        Args:
            subject: A rung such as `fp8@4`, an alias, a checkpoint's directory or digest, or a run's id. A digest or
                an id may be a prefix. None explains every rung, without its receipts.
            model: Explain only this model's rungs. The name is that in the `model` column of `rungs`.

        Returns:
            Rows with `kind` (`rung`, `alias`, `checkpoint` or `run`); `status`; `because`, the reason for it;
            `command`, which would supply missing evidence or undo a revocation, or None; and `chain`, a summary of
            each supporting receipt. A rung or a checkpoint gives up to 20 rows of the `rungs` or the `checkpoints`
            view, the attested first, with the number of matching rows in `scopes`. An alias gives the standing that
            it depends on, with its release. A run gives its outcome, and a sweep also that of each arm. Except for
            a rung, `costliest_units` lists the units that cost the most KL if the verdict is not a pass.

        Raises:
            InputError: `subject` is unknown or ambiguous, or is given with `model` although it is not a rung.
        """
        with self.open_snapshot() as snapshot:
            if subject is None:
                return Rows(explain_rungs(snapshot, None, model))
            kind, identifier = resolve_subject(snapshot, fspath(subject))
            if kind == "rung":
                return Rows(explain_rungs(snapshot, identifier, model))
            if model is not None:
                raise InputError(f"--model filters rungs, and {subject} is not a rung. Leave it out.")
            explainers = {"alias": explain_alias, "checkpoint": explain_checkpoint, "run": explain_run}
            return Rows(explainers[kind](snapshot, identifier))

    def diff(self, a: str | PathLike[str], b: str | PathLike[str]) -> list[Row]:
        """List what differs between two runs.

        Args:
            a: A run's id or a prefix of it. An alias stands for the run that attested its release, and a checkpoint's
                directory or digest for its latest run, preferring one with a verdict.
            b: The other run, likewise.

        Returns:
            A row for each difference: `section` (`runs`, `settings`, `versions`, `rates`, `units` or `results`),
            `name`, the values `a` and `b`, `change` and `note`. A value is None if it is a default or not recorded.
            `change` is `b` minus `a` for numbers, and for a unit the change of its predicted KL. The `note` of
            `kl_mean` has the paired ratio with its 95% interval, or says that the two are not comparable.

        Raises:
            InputError: An argument is unknown or ambiguous, or has no run in this ledger.
        """
        with self.open_snapshot() as snapshot:
            return Rows(diff_runs(snapshot, fspath(a), fspath(b)))

    def aliases(self, name: str | None = None) -> list[Row]:
        """List the aliases, or the history of one alias.

        Args:
            name: The alias whose releases and rollbacks to list, latest first. None lists each alias's current release.

        Returns:
            Rows of the `releases` view. This home's rows precede those with `imported` set.
        """
        if name is None:
            return self.sql("FROM (FROM aliases UNION ALL FROM imported_aliases) ORDER BY imported, alias, receipt")
        sort_order = "imported, number DESC NULLS LAST, created_at DESC"
        return self.sql(f"FROM releases WHERE alias = {format_sql_literal(name)} ORDER BY {sort_order}")

    def conflicts(self) -> list[Row]:
        """List the pairs of decisions that disagree, where neither supersedes the other.

        Returns:
            The rows of the `conflicts` view. The decision `receipt` takes precedence over the decision `overruled`.
        """
        return self.sql("FROM conflicts ORDER BY ALL")

    def show(self, identifier: str) -> list[Row]:
        """Return one receipt, all receipts of a run, or the receipts on a checkpoint.

        Args:
            identifier: The id of a receipt or a run, or a checkpoint's digest, or a unique prefix of one.

        Returns:
            Each receipt's `id` and fields. For a run, its `run` receipt comes first, and then the stages that it
            executed or reused and its `run_end` receipt, earliest first.

        Raises:
            InputError: `identifier` matches nothing, or is ambiguous.
            FormatError: One of the receipts is missing or altered.
        """
        if not self.list_receipt_ids(identifier) and (digest := find_checkpoint_digest(self, identifier)):
            condition = f"(inputs ->> 'checkpoint') = {format_sql_literal(digest)}"
        else:
            condition = f"{format_sql_literal(self.get_receipt(identifier).id)} IN (id, run)"
        return [{"id": receipt.id, **receipt.to_dict()} for receipt in self.read_receipts(condition)]

    # Commands that maintain and exchange the ledger

    def verify(self) -> Row:
        """Check every receipt against its digest, and find those that are missing.

        Returns:
            `receipts`, the number of receipt files; `altered` and `missing`, sorted lists of ids; and `ok`, which is
            true if both are empty. A receipt is missing if the journal or another receipt lists it and it has no file.
        """
        damaged_ids = self.store.find_damaged_ids()
        return {
            "ok": not (damaged_ids.altered or damaged_ids.missing),
            "receipts": len(self.store.list_ids()),
            "altered": damaged_ids.altered,
            "missing": damaged_ids.missing,
        }

    def rebuild(self) -> Row:
        """Recreate the DuckDB index and the home's contract from the receipt files.

        Returns:
            `receipts`, the number of receipts, and `index`, the path of the DuckDB file.

        Raises:
            FormatError: A receipt is altered or invalid.
        """
        self._create_directories()
        self.index.rebuild()
        self.publish()
        return {"receipts": len(self.store.list_ids()), "index": str(self.index.path)}

    def export(self, out: str | PathLike[str], evidence: bool = False) -> Row:
        """Write the receipts to one gzipped JSON Lines file, which `merge` reads.

        Args:
            out: The file to create.
            evidence: Omit runs and releases, so that the file contains no local path.

        Returns:
            `file`, the path; `receipts`, the number of receipts written; and `bytes`, the file's size.

        Raises:
            InputError: `out` exists, or cannot be written.
            FormatError: A receipt is missing or altered.
        """
        self._run_locks.close_abandoned_runs()
        if evidence:
            ancestry = self.store.read_with_ancestors(self._list_ids_by_kind(*EVIDENCE_KINDS))
            receipt_ids = {receipt.id for receipt in ancestry}
        else:
            receipt_ids = self.store.list_journaled_ids() | self.store.list_ids()
            receipt_ids -= set(self.list_active_runs())  # another home would list them as running indefinitely
            receipt_ids -= set(self._list_ids_by_kind(IMPORT_KIND))
        path = Path(out).expanduser()
        write_export(self.store, sorted(receipt_ids), path)
        return {"file": str(path), "receipts": len(receipt_ids), "bytes": path.stat().st_size}

    def merge(self, *files: str | PathLike[str]) -> list[Row]:
        """Import the receipts of other ledgers. This is `tessera ledger import`.

        It is idempotent, restores receipts that are missing or altered here, and changes none of this home's aliases.

        Args:
            files: Files that `export` wrote. Each is validated in full before any of its receipts is added.

        Returns:
            A row for each file: `file`; `receipts`, the number in the file; `added`, the number written; and, as of
            that file's import, `differing_aliases`, the imported aliases that differ from this home's, and `conflicts`.

        Raises:
            InputError: A file is unreadable, or is not an export of a supported version.
            FormatError: A file's receipts are invalid, or do not match its header.
        """
        try:
            return [self._merge_file(file) for file in files]
        finally:
            self.publish()

    def record_tests(self, file: str | PathLike[str], device: str, commit: str | None = None) -> Row:
        """Record the outcome of each test in a test run. This is `tessera ledger tests`.

        Args:
            file: A JUnit XML file, as `pytest --junitxml` writes it.
            device: The architecture that the tests ran on, such as `cpu` or `sm_90`.
            commit: The commit that was tested. The default is the working directory's Git commit.

        Returns:
            The new row of the `test_runs` view.

        Raises:
            InputError: `file` is not XML or has no tests, or the commit cannot be determined.
        """
        receipt = self.append(build_test_receipt(Path(file).expanduser(), commit, device))
        self.publish()
        return self.sql(f"FROM test_runs WHERE receipt = {format_sql_literal(receipt.id)}")[0]

    # Other output formats of `tessera ledger sql`

    def fetch_columns_and_rows(self, query: str) -> QueryResult:
        """Run `query` as `sql` does, and return the column names with the rows."""
        with self._open_session() as session:
            return fetch_result(session, query)

    def fetch_parquet(self, query: str) -> bytes:
        """Run `query` as `sql` does, and return the result as the contents of a Parquet file."""
        from pyarrow.parquet import write_table

        buffer = io.BytesIO()
        with self._open_session() as session, open_query(session, query) as relation:
            write_table(relation.to_arrow_table(), buffer)
        return buffer.getvalue()

    # Receipts and runs, for the flows

    def append(self, receipt: Receipt) -> Receipt:
        """Store `receipt` and return it. When this returns, the receipt is durable and visible to every query."""
        self._create_directories()
        self.store.add([receipt])
        return receipt

    def list_receipt_ids(self, identifier: str) -> list[str]:
        """Return the ids that start with `identifier`, ignoring case and surrounding whitespace."""
        prefix = identifier.strip().lower()
        return [receipt_id for receipt_id in self.store.list_ids() if receipt_id.startswith(prefix)]

    def get_receipt(self, identifier: str) -> Receipt:
        """Return the receipt whose id starts with `identifier`, as `list_receipt_ids` matches it.

        Raises:
            InputError: `identifier` matches no receipt, or more than one.
        """
        matching_ids = self.list_receipt_ids(identifier)
        if len(matching_ids) != 1:
            cause = "Several receipts have" if matching_ids else "No receipt has"
            raise InputError(f"{cause} an id that starts with {identifier!r}. `tessera ledger runs` lists the runs.")
        return self.store.read(matching_ids[0])

    def read_receipts(self, condition: str) -> list[Receipt]:
        """Return the receipts that meet the SQL `condition`, and for a `run_end` receipt the stages that it lists.

        `run` receipts come first, and otherwise the earliest.
        """
        receipt_ids = set()
        for row in self.sql(f"SELECT id, kind, parents FROM indexed WHERE {condition}"):
            receipt_ids.add(row["id"])
            if row["kind"] == "run_end":
                receipt_ids.update(row["parents"])  # includes the reused stages, which belong to other runs
        receipts = map(self.store.read, receipt_ids)
        return sorted(receipts, key=lambda receipt: (receipt.kind != "run", receipt.created_at))

    def find_stage_receipt(self, key: str) -> Receipt | None:
        """Return the latest receipt with the cache key `key`, or None."""
        # Receipts are immutable, so only the first call opens the index. Later calls read only the new files.
        if not self._cache_keys_by_id:
            rows = execute_query(self.index, "SELECT id, key FROM indexed").rows
            self._cache_keys_by_id = {row["id"]: row["key"] for row in rows}
        receipt_ids = self.store.list_ids()
        new_ids = receipt_ids - self._cache_keys_by_id.keys()
        self._cache_keys_by_id |= {receipt_id: self.store.read(receipt_id).key for receipt_id in new_ids}
        matching_ids = (receipt_id for receipt_id in receipt_ids if self._cache_keys_by_id[receipt_id] == key)
        return max(map(self.store.read, matching_ids), key=lambda receipt: receipt.created_at, default=None)

    @contextmanager
    def register_run(self, run_receipt: Receipt) -> Iterator[None]:
        """Append `run_receipt`, and mark the run as active until the `with` block exits.

        If the block exits or the process dies without a `run_end` receipt, the next query records an interruption.
        """
        self._create_directories()
        with self._run_locks.create_lock(run_receipt.id):
            with self.lock_decisions():
                self.append(run_receipt)
            yield

    def list_active_runs(self) -> list[str]:
        """Return the ids of the runs that are executing in this home."""
        return self._run_locks.list_active_runs()

    # Decisions and attestation, for the flows

    @contextmanager
    def lock_decisions(self) -> Iterator[None]:
        """Hold the file lock that serializes releases, rollbacks, revocations, imports, `gc` and the start of runs.

        The lock is reentrant within one thread and one `Ledger` instance.
        """
        self._create_directories()
        with self._decision_lock:
            yield

    def validate_journal(self, message_prefix: str = "The") -> None:
        """Check that every journaled receipt has a file.

        Call this before a decision, because a missing receipt may be a revocation, a fail or a release.

        Args:
            message_prefix: The words before "receipt ID is missing" in the error message.

        Raises:
            CheckError: A receipt is missing.
        """
        if missing_ids := self.store.list_journaled_ids() - self.store.list_ids():
            raise CheckError(
                f"{message_prefix} receipt {min(missing_ids)} is missing from the ledger. Run `tessera ledger verify`."
            )

    def get_standings(self, condition: str) -> list[Entry]:
        """Return the rows of `standings` that meet the SQL `condition`, as entries for `attested.select_entry`."""
        rows = self.sql(f"SELECT {ENTRY_COLUMNS} FROM standings WHERE {condition} ORDER BY model, rung, receipt")
        default_settings = Policy().settings
        return [row | {"is_default_policy": row["policy_settings"] == default_settings} for row in rows]

    def build_attestations(self) -> dict[str, Any]:
        """Return the contract's `checkpoints`, `rungs` and `revoked`, which do not depend on the installed software."""
        return {
            "checkpoints": self.get_standings("subject = checkpoint AND status <> 'unmeasured'"),
            "rungs": self.get_standings("subject = rung AND status <> 'unmeasured'"),
            "revoked": sorted({row["subject"] for row in self.sql("FROM revoked_subjects")}),
        }

    def publish(self) -> None:
        """Update the derived files that other programs read: the DuckDB index and the home's contract."""
        with self.lock_decisions():
            self.index.update()
            contract = build_contract(self.build_attestations())
            write_durably(self.home / HOME_CONTRACT_FILENAME, serialize_canonical_json(contract))

    @contextmanager
    def open_snapshot(self) -> Iterator["Ledger"]:
        """Yield a ledger for several queries, which share one connection and see no later receipt.

        Only query it. The index cannot be updated until the `with` block exits.
        """
        with self._open_session() as session:
            snapshot = Ledger(self.home)
            snapshot._session = session
            yield snapshot

    def _open_session(self) -> AbstractContextManager[Session]:
        if self._session:
            return nullcontext(self._session)
        self._run_locks.close_abandoned_runs()
        return self.index.open_session()

    def _create_directories(self) -> None:
        create_home(self.home, self.store.directory, self.active_runs_directory)

    def _list_ids_by_kind(self, *kinds: str) -> list[str]:
        rows = execute_query(self.index, f"SELECT id FROM indexed WHERE kind IN {format_sql_list(kinds)}").rows
        return [row["id"] for row in rows]

    def _merge_file(self, file: str | PathLike[str]) -> Row:
        with self.lock_decisions():
            counts = merge_export(self.store, Path(file).expanduser())
        return {
            "file": str(file),
            "receipts": counts.receipt_count,
            "added": counts.added_count,
            "differing_aliases": self.sql(DIFFERING_ALIASES_QUERY),
            "conflicts": self.conflicts(),
        }
