import runpy
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from support.ledgers import append_notes, query_receipt_ids, read_indexed_ids
from tessera.ledger import Ledger
from tessera.ledger.sql import index

WRITER_SCRIPT = """
import sys
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt
for number in range(int(sys.argv[1])):
    print(Ledger().append(Receipt("note", {"number": number})).id, flush=True)
    Ledger().index.update()
"""


@pytest.mark.parametrize("read_only", [True, False])
def test_no_receipt_is_lost_while_a_notebook_has_the_index_open(home, read_only, monkeypatch):
    ledger = Ledger()
    receipt_ids = append_notes(ledger, 1)
    with duckdb.connect(ledger.index.path, read_only=read_only) as notebook:
        assert notebook.execute("SELECT count(*) FROM runs").fetchall() == [(0,)]
        receipt_ids += subprocess.check_output([sys.executable, "-c", WRITER_SCRIPT, "3"], text=True).split()
        output = subprocess.check_output(
            [sys.executable, "-m", "tessera", "ledger", "sql", "SELECT count(*) FROM receipts"]
        )
        assert output.split()[-1] == b"4"
        receipt_ids += append_notes(ledger, 1)
        assert query_receipt_ids(ledger) == sorted(receipt_ids)
        assert not ledger.index.spare_path.exists()
        monkeypatch.setattr(index, "MAX_PENDING_RECEIPTS", 2)
        assert query_receipt_ids(ledger) == sorted(receipt_ids)
        assert ledger.index.spare_path.exists()
    receipt_ids += append_notes(ledger, 1)
    assert read_indexed_ids(ledger) == sorted(receipt_ids)


@pytest.mark.parametrize("reader_mode", ["read-write", None])
def test_killing_concurrent_writers_loses_no_acknowledged_receipt(home, reader_mode):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "ledger.py"))
    result = benchmark["count_lost_receipts"](home, 3, 4, reader_mode)
    assert result["acknowledged"] >= 4
    assert (result["lost"], result["sound"]) == (0, True)


@pytest.mark.parametrize("damage_file", [lambda path: path.unlink(), lambda path: path.write_bytes(b"not a database")])
def test_a_missing_or_corrupt_index_is_rebuilt_from_the_receipts(tmp_path, damage_file):
    ledger = Ledger(tmp_path / "a [strange] *home*")
    receipt_ids = append_notes(ledger)
    damage_file(ledger.index.path)
    assert query_receipt_ids(ledger) == sorted(receipt_ids)
    ledger.publish()
    assert read_indexed_ids(ledger) == sorted(receipt_ids)


@pytest.mark.parametrize(("max_pending_receipts", "is_rebuilt_by_query"), [(2, True), (3, False)])
def test_an_index_with_another_layout_is_never_read_and_is_rebuilt(
    home, monkeypatch, max_pending_receipts, is_rebuilt_by_query
):
    def read_layout_digest():
        with duckdb.connect(ledger.index.path, read_only=True) as connection:
            return connection.execute("SELECT digest FROM layout").fetchone()[0]

    ledger = Ledger()
    receipt_ids = append_notes(ledger, 3)
    with duckdb.connect(ledger.index.path) as connection:
        connection.execute("UPDATE layout SET digest = 'another release'; UPDATE indexed SET kind = 'outdated'")
    monkeypatch.setattr(index, "MAX_PENDING_RECEIPTS", max_pending_receipts)
    assert ledger.sql("SELECT kind FROM receipts") == [{"kind": "note"}] * 3
    assert (read_layout_digest() == index.LAYOUT_DIGEST) == is_rebuilt_by_query
    ledger.publish()
    assert read_layout_digest() == index.LAYOUT_DIGEST
    assert read_indexed_ids(ledger) == sorted(receipt_ids)


def test_rebuild_discards_writes_from_a_notebook(cli, home):
    ledger = Ledger()
    receipt_ids = append_notes(ledger)
    with duckdb.connect(ledger.index.path) as notebook:
        notebook.execute("UPDATE indexed SET kind = 'verdict'")
    assert cli("ledger", "rebuild")[0] == 0
    assert read_indexed_ids(ledger) == sorted(receipt_ids)
    assert ledger.sql("FROM verdicts") == []


def test_a_view_that_has_another_views_name_as_a_json_key_is_queried_without_an_index(tmp_path):
    assert "measurements" in index.DEFINITIONS["benchmarks"]
    assert Ledger(tmp_path).sql("FROM benchmarks") == []
