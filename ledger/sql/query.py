"""Execution of read-only queries on the index."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import duckdb

from tessera.errors import InputError
from tessera.ledger.sql.index import Index, Session
from tessera.ledger.sql.rows import Row, Rows


class QueryResult(NamedTuple):
    """A query's rows, and its column names, which are known even if there are no rows."""

    column_names: list[str]
    rows: list[Row]


@contextmanager
def open_query(session: Session, query: str) -> Iterator[duckdb.DuckDBPyRelation]:
    """Yield the lazy DuckDB relation of `query`. Fetch its rows inside the `with` block.

    Raises:
        InputError: `query` is not exactly one SELECT statement, or it fails to parse, bind or execute.
    """
    connection = session.prepare_connection(query)
    try:
        statement_types = [statement.type for statement in connection.extract_statements(query)]
        if statement_types != [duckdb.StatementType.SELECT]:
            raise InputError("The ledger is read-only. Pass exactly one SELECT statement.")
        yield connection.sql(query)
    except duckdb.Error as error:
        cause = " ".join(str(error).partition("\nLINE")[0].split())
        raise InputError(f"The query failed: {cause} (SHOW TABLES lists the views.)") from error


def fetch_result(session: Session, query: str) -> QueryResult:
    """Run `query` in `session`, and parse its JSON columns. A duplicate column name gets its position as a suffix."""
    column_names: list[str] = []
    json_column_names = []
    with open_query(session, query) as relation:
        for position, (name, column_type, *_) in enumerate(relation.description):
            unique_name = f"{name}_{position}" if name in column_names else name
            column_names.append(unique_name)
            if str(column_type) == "JSON":
                json_column_names.append(unique_name)
        rows = Rows(dict(zip(column_names, values, strict=True)) for values in relation.fetchall())
    for name in json_column_names:
        for row in rows:
            row[name] = row[name] and json.loads(row[name])
    return QueryResult(column_names, rows)


def execute_query(index: Index, query: str) -> QueryResult:
    """Run `query` as `fetch_result` does, in a new session of `index`."""
    with index.open_session() as session:
        return fetch_result(session, query)
