from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt


def test_a_run_is_running_only_while_its_lock_is_held(home):
    run_receipt = Receipt("run", {"command": "promote"})
    with Ledger().register_run(run_receipt):
        assert [run["status"] for run in Ledger().runs()] == ["running"]
        assert Ledger().list_active_runs() == [run_receipt.id]
    assert [run["status"] for run in Ledger().runs()] == ["interrupted"]
    assert Ledger().list_active_runs() == []


def test_an_active_run_is_not_exported(home, tmp_path):
    source_ledger = Ledger(tmp_path / "source")
    with source_ledger.register_run(Receipt("run", {"command": "promote"})):
        Ledger().merge(source_ledger.export(tmp_path / "export.gz")["file"])
    assert Ledger().runs() == []
