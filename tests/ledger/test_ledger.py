import subprocess
import sys

import pytest

from support.ledgers import SAMPLE_DIGEST, append_notes
from tessera.errors import FormatError, InputError
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt


def test_querying_an_empty_home_creates_nothing(tmp_path):
    ledger = Ledger(tmp_path / "none")
    assert ledger.runs() == ledger.rungs() == []
    assert not (tmp_path / "none").exists()


def test_a_query_imports_no_slow_library(home):
    script = "import sys, tessera; tessera.Ledger().why(); tessera.Contract().show(); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "duckdb" in module_names
    assert {"numpy", "pandas", "prefect", "pydantic", "torch"}.intersection(module_names) == set()


def test_sql_metacharacters_in_user_text_are_preserved(home):
    text = "'); DROP TABLE receipts; -- \\' \0 é 🙂"
    receipt = Ledger().append(Receipt("note", {"name": text}, key=SAMPLE_DIGEST))
    assert Ledger().show(receipt.id[:8].upper())[0]["inputs"] == {"name": text}
    assert Ledger().find_stage_receipt(SAMPLE_DIGEST) == receipt
    assert Ledger().query("SELECT id FROM receipts")["id"].tolist() == [receipt.id]
    with pytest.raises(InputError, match="No receipt"):
        Ledger().show("' OR 1=1 --")


def test_verify_reports_altered_and_missing_receipts_and_import_restores_them(cli, home, tmp_path):
    ledger = Ledger()
    altered_id, deleted_id, _ = append_notes(ledger)
    assert cli("ledger", "export", "--out", tmp_path / "all.gz")[0] == cli("ledger", "verify")[0] == 0
    path = ledger.store.get_path(altered_id)
    path.write_bytes(path.read_bytes().replace(b"note", b"nose"))
    ledger.store.get_path(deleted_id).unlink()  # only the journal references it
    status, report, _ = cli("ledger", "verify", "--json")
    assert (status, report["altered"], report["missing"]) == (1, [altered_id], [deleted_id])
    assert "altered" in cli("ledger", "runs")[2]
    assert cli("ledger", "import", tmp_path / "all.gz", "--json")[1][0]["added"] == 2
    assert cli("ledger", "verify")[0] == 0
    ledger.append(Receipt("note", {}, parents=[SAMPLE_DIGEST]))
    assert ledger.verify()["missing"] == [SAMPLE_DIGEST]


def test_an_altered_stage_receipt_is_never_reused(home):
    receipt = Ledger().append(Receipt("note", {}, {"verdict": "fail"}, key=SAMPLE_DIGEST))
    Ledger().store.get_path(receipt.id).write_bytes(receipt.data.replace(b"fail", b"pass"))
    with pytest.raises(FormatError, match="altered"):
        Ledger().find_stage_receipt(SAMPLE_DIGEST)
