import tessera
from support.ledgers import describe_promoted_checkpoint
from tessera.contracts import attested
from tessera.ledger import Ledger, contract


def test_the_packaged_contract_matches_its_receipts(cli):
    status, _, error = cli("contract", "check")
    assert (status, error) == (0, "")


def test_an_evidence_export_has_no_paths_and_generates_the_packaged_contract(
    cli, reports, proven, tmp_path, monkeypatch
):
    assert "is attested" in describe_promoted_checkpoint(reports["plan"])
    Ledger().export(tmp_path / "evidence.jsonl.gz", evidence=True)
    other_ledger = Ledger(tmp_path / "other")
    other_ledger.merge(tmp_path / "evidence.jsonl.gz")
    assert other_ledger.rungs() == Ledger().rungs()
    assert other_ledger.verify()["ok"]
    assert not any(proven[0].parent.name in path.read_text() for path in other_ledger.store.directory.iterdir())

    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "empty"))
    assert "no passing verdict" in describe_promoted_checkpoint(reports["plan"])
    monkeypatch.setattr(contract, "EVIDENCE_DIRECTORY", tmp_path)
    assert cli("contract", "check")[0] == 1
    for module in (contract, attested):
        monkeypatch.setattr(module, "PACKAGED_CONTRACT_PATH", tmp_path / "attested.json")
    assert cli("contract", "export", "--packaged")[0] == cli("contract", "check")[0] == 0
    assert "is attested" in describe_promoted_checkpoint(reports["plan"])
    assert "verdict is fail" in describe_promoted_checkpoint(reports["bad"])
    assert "evidence is for ranks 1" in describe_promoted_checkpoint(reports["plan"], ranks=2)


def test_an_exported_contract_is_checked_against_the_schema_and_the_ledger(cli, reports, tmp_path, monkeypatch):
    path = tmp_path / "contract.json"
    assert "fp8@3" in cli("contract", "show")[1]
    assert cli("contract", "export", "--out", path)[0] == cli("contract", "check", path)[0] == 0
    tessera.revoke(reports["plan"]["digest"][:12], why="wrong text")
    assert "does not match the receipts" in cli("contract", "check", path)[2]
    monkeypatch.setenv("TESSERA_CONTRACT", str(path))
    assert "is attested" in describe_promoted_checkpoint(reports["plan"])
    path.write_text(path.read_text().replace('"attested"', '"fine"'))
    assert "violates the schema" in cli("contract", "check", path)[2]
    path.write_text("{")
    assert "cannot be used" in describe_promoted_checkpoint(reports["plan"])
