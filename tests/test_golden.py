"""Files that a release wrote must load completely in every later release. Never change or regenerate golden/.

v1-history (by 0.1.0) and v2 record the same steps: two checkpoints are released in turn as `prod`, with a rollback.
The second is revoked and restored, and under the policy `strict` it passes on one text, fails on another, and is
evaluated on the first again. Then the first is revoked. The source had a `secrets.env`.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tessera
from tessera.checkpoint.manifest import read_manifest
from tessera.contracts.attested import describe_attestation
from tessera.contracts.runtime import Target
from tessera.errors import CheckError
from tessera.format.digests import digest_bytes
from tessera.format.plans import Plan
from tessera.serving.torch_engine import TorchEngine

GOLDEN = Path(__file__).parent / "golden" / "v1"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())


def assert_finite_logits(checkpoint):
    engine = TorchEngine(checkpoint, Target("torch", "streamed", "cpu"))
    assert engine.compute_logits(torch.arange(8)[None]).isfinite().all()


@pytest.mark.parametrize("name", EXPECTED)
def test_checkpoint_keeps_its_digest_and_weights_and_is_served(name, tmp_path):
    assert tessera.verify(GOLDEN / name)["digest"] == EXPECTED[name]["digest"]
    tessera.decode(GOLDEN / name, out=tmp_path, dtype="float32")
    tensors = load_file(tmp_path / "model.safetensors")
    weights = {key: tensor.flatten().double() for key, tensor in tensors.items() if tensor.dim() == 2}
    checksums = {key: float(weight @ torch.arange(len(weight)).double().cos()) for key, weight in weights.items()}
    assert checksums == pytest.approx(EXPECTED[name]["checksums"], abs=1e-4)
    assert_finite_logits(GOLDEN / name)


def test_plan_keeps_its_rungs():
    units = json.loads((GOLDEN / "plan.json").read_text())["units"]
    assert {name: str(rung) for name, rung in Plan.read(GOLDEN / "plan.json").units.items()} == units


def restore_home(export, home):
    """Write the receipts in the file `export` into `home`, laid out as in their original home. Return their count."""
    _, *receipts = gzip.decompress(export.read_bytes()).splitlines()
    directory = home / "ledger" / "receipts"
    directory.mkdir(parents=True)
    for receipt in receipts:
        (directory / f"{digest_bytes(receipt)}.json").write_bytes(receipt)
    (directory.parent / "journal").write_text("".join(f"{digest_bytes(receipt)}\n" for receipt in receipts))
    return len(receipts)


@pytest.mark.parametrize("stored_as", ["an export", "a home"])
def test_ledger_keeps_its_receipts_and_their_meaning(stored_as, tmp_path):
    ledger = tessera.Ledger(tmp_path)
    if stored_as == "an export":
        receipt_count = ledger.merge(GOLDEN / "ledger.jsonl.gz")[0]["receipts"] + 1  # the import adds a receipt
    else:
        receipt_count = restore_home(GOLDEN / "ledger.jsonl.gz", tmp_path)
    assert ledger.verify() == {"ok": True, "receipts": receipt_count, "altered": [], "missing": []}
    (verdict,) = ledger.sql("FROM verdicts")
    assert (verdict["rung"], verdict["verdict"], round(verdict["ratio"], 3)) == ("fp8@2", "pass", 0.745)
    assert [(row["alias"], row["checkpoint"]) for row in ledger.aliases()] == [("prod", verdict["checkpoint"])]
    assert [row["subject"] for row in ledger.sql("FROM revocations")] == ["fp8@3"]
    assert [run["status"] for run in ledger.runs()] == ["done"] * 5


def restore_history(name, home):
    """Restore the golden history `name` into `home`, and return the directory of the release `prod`."""
    golden = GOLDEN.with_name(name)
    restore_home(golden / "ledger.jsonl.gz", home)
    return shutil.copytree(golden / "release", home / "releases" / read_manifest(golden / "release").digest)


@pytest.mark.parametrize("name", ["v1-history", "v2"])
def test_home_keeps_its_aliases_history_and_revocations(name, home, tmp_path):
    directory = restore_history(name, home)
    ledger = tessera.Ledger()
    assert tessera.resolve("prod")["checkpoint"] == str(directory)
    assert [row["why"] for row in ledger.aliases("prod")] == ["third", "back", "second", "first"]
    assert [row["subject"] for row in ledger.sql("FROM revocations")] == [ledger.aliases("prod")[-1]["checkpoint"]]
    standings = ledger.sql(f"FROM standings WHERE subject = '{directory.name}'")
    assert {row["policy"]: row["status"] for row in standings} == {"default": "attested", "strict": "failed"}
    ledger.export(tmp_path / "exported.gz")
    exports = tmp_path / "exported.gz", GOLDEN.with_name(name) / "ledger.jsonl.gz"
    assert len({gzip.decompress(path.read_bytes()) for path in exports}) == 1

    assert tessera.revoke("prod", why="a test")["refused_aliases"] == ["prod"]
    assert tessera.revoke("prod", why="a test", undo=True)["refused_aliases"] == []
    assert_finite_logits(directory)


@pytest.mark.parametrize("name", ["v1-history", "v2"])
def test_contract_keeps_its_attestations(name, monkeypatch):
    golden = GOLDEN.with_name(name)
    monkeypatch.setenv("TESSERA_CONTRACT", str(golden / "contract.json"))
    manifest = read_manifest(golden / "release")
    scope = json.loads((golden / "contract.json").read_text())["checkpoints"][0]["scope"]
    assert "is attested" in describe_attestation(manifest.digest, manifest.rungs, scope)


def test_private_file_in_old_release_is_listed_rejected_and_removed_by_repack(home, tmp_path):
    directory = restore_history("v1-history", home)
    assert tessera.verify(directory)["extra_files"] == ["secrets.env"]
    with pytest.raises(CheckError, match=r"secrets\.env.*tessera repack"):
        tessera.release(directory, alias="other")
    tessera.decode(directory, out=tmp_path / "decoded")
    assert tessera.repack(directory, out=tmp_path / "repacked")["omitted_files"] == ["secrets.env"]
    assert list(tmp_path.rglob("secrets.env")) == []
    old = read_manifest(directory)
    new = read_manifest(tmp_path / "repacked")
    assert (new.weights_digest, new.headers, new.provenance) == (old.weights_digest, old.headers, old.provenance)
    assert "import tessera.transformers" in (tmp_path / "repacked/config.json").read_text()

    tessera.revoke(old.digest, why="a test")
    assert "revoked" in tessera.admit(tmp_path / "repacked", engine="torch")["why"]


def test_version_1_revocation_covers_reencoded_identical_weights(home):
    restore_history("v1-history", home)
    ledger = tessera.Ledger()
    (revoked,) = ledger.sql("SELECT subject FROM revocations")
    ledger.merge(GOLDEN.with_name("v2") / "ledger.jsonl.gz")
    (reencoded,) = ledger.sql(
        "FROM builds WHERE rung = 'fp8@2' AND checkpoint IN (SELECT checkpoint FROM releases WHERE imported)"
    )
    tessera.revoke(reencoded["checkpoint"], why="it was also revoked there", undo=True)
    assert reencoded["checkpoint"] != revoked["subject"]
    assert tessera.Contract().show()["revoked"] == sorted([reencoded["checkpoint"], revoked["subject"]])
