"""`reattest`: repeating a release's evaluation on another runtime, in its own home and after a pull."""

import shlex
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

import tessera
from support.promoting import HOSTILE_MODEL_NAME, run_promotion
from support.publications import read_receipts
from support.tasks import TASKS, write_task
from support.tiny import build_tiny_model, generate_prose, save_model
from tessera.errors import CheckError, InputError
from tessera.flows.pipelines.recorded import RecordedEvaluation
from tessera.flows.stages import text as text_stages
from tessera.format.digests import digest_file
from tessera.ledger import Ledger
from tessera.serving import local_identity

ENCODING_STAGES = {"calibrate", "allocate", "encode", "export"}


@pytest.fixture
def source_model(proven):
    return proven[0] / HOSTILE_MODEL_NAME


@pytest.fixture
def upgrade_torch(monkeypatch):
    """A function that changes the version of torch in the runtime's identity."""
    return lambda: monkeypatch.setattr(
        local_identity, "version", lambda name: version(name) + (".post1" if name == "torch" else "")
    )


def release_report(report, **options):
    return tessera.release(report["checkpoint"], alias="prod", engine="torch", **options)


def pull_into_new_home(tmp_path, monkeypatch):
    tessera.publish("prod", tmp_path / "publication")
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "new home"))
    return tessera.pull(tmp_path / "publication", alias="prod", allow_unsigned=True)


def get_verdict_inputs(report):
    return Ledger().get_receipt(report["receipt"]).inputs


def test_the_suggested_command_attests_a_stale_plan_without_encoding(cli, reports, upgrade_torch):
    release_report(reports["rung"])
    release_report(reports["plan"])
    recorded = get_verdict_inputs(reports["plan"])
    upgrade_torch()
    admission = tessera.admit("prod", engine="torch", device="cpu")
    assert (admission["level"], admission["command"]) == ("servable", "tessera reattest prod --device cpu")

    status, report, _ = cli(*shlex.split(admission["command"])[1:], "--json")
    assert (status, report["reused_baselines"]) == (0, [])
    assert ENCODING_STAGES.isdisjoint(stage["stage"] for stage in report["stages"])
    inputs = get_verdict_inputs(report)
    assert (inputs["text"], inputs["rival"]) == (recorded["text"], "the control")
    assert set(inputs["evaluations"]).isdisjoint(recorded["evaluations"])
    assert tessera.admit("prod", engine="torch")["level"] == "attested"
    assert tessera.resolve("prod")["scope"] == report["scope"] != recorded["scope"]
    assert report["receipt"] in Path(report["checkpoint"], "README.md").read_text()
    assert "recorded KL" in cli("reattest", "prod")[1]
    assert [row["action"] for row in Ledger().aliases("prod")] == ["reattest", "release", "release"]
    assert tessera.rollback("prod")["digest"] == reports["rung"]["digest"]


@pytest.mark.slow
def test_a_pulled_plan_is_compared_with_its_recorded_control_on_the_published_default_text(
    reports, source_model, upgrade_torch, tmp_path, monkeypatch
):
    release_report(reports["plan"])
    recorded = get_verdict_inputs(reports["plan"])
    upgrade_torch()
    assert pull_into_new_home(tmp_path, monkeypatch)["command"] == "tessera reattest prod"
    with pytest.raises(InputError, match=r"was not found\. Give it as --model"):
        tessera.reattest("prod")
    with pytest.raises(InputError, match="is not the source of prod"):
        tessera.reattest("prod", model=save_model(build_tiny_model(num_hidden_layers=1), tmp_path / "other"))
    with pytest.raises(InputError, match=r"default text\. Leave out --eval-text"):
        tessera.reattest("prod", model=source_model, eval_text=__file__)

    monkeypatch.setitem(text_stages.SAMPLING_SEEDS, "evaluation", 99)  # as on another device, a sample would differ
    with monkeypatch.context() as patch, pytest.raises(InputError, match="was never measured"):
        patch.setattr(RecordedEvaluation, "find_stored_tokens", lambda *_: None)
        tessera.reattest("prod", model=source_model)
    report = tessera.reattest("prod", model=source_model)
    inputs = get_verdict_inputs(report)
    assert (report["verdict"], report["reused_baselines"]) == ("pass", [reports["plan"]["arms"]["control"]["digest"]])
    assert (inputs["text"], inputs["evaluations"][1]) == (recorded["text"], recorded["evaluations"][1])
    tessera.publish("prod", tmp_path / "again")
    assert len(list(tmp_path.glob("again/default-text-*.dat"))) == 1


@pytest.mark.slow
@pytest.mark.slow
def test_a_users_text_is_requested_by_name_and_digest_and_the_policy_is_kept(
    reports, source_model, upgrade_torch, tmp_path, monkeypatch
):
    policy = tmp_path / "lenient.toml"
    policy.write_text("kl_ceiling = 1")
    texts = [tmp_path / "chats.txt", tmp_path / "code.txt"]
    for seed, path in enumerate(texts):
        path.write_text(generate_prose(seed, 300), encoding="utf-8")
    options = {"eval_text": texts, "eval_tokens": 600, "context_length": 24, "policy": policy}
    promotion = run_promotion(source_model, checkpoint=reports["rung"]["checkpoint"], **options)
    release_report(promotion, policy=policy)
    recorded = get_verdict_inputs(promotion)
    pull_into_new_home(tmp_path, monkeypatch)
    policy.unlink()
    upgrade_torch()
    with pytest.raises(InputError, match=rf"not in this home.*{texts[0].name} \(SHA-256 {digest_file(texts[0])}\)"):
        tessera.reattest("prod", model=source_model)
    renamed_texts = [shutil.copy(path, tmp_path / f"renamed {index}.txt") for index, path in enumerate(texts)]
    (tmp_path / "other.txt").write_text(texts[0].read_text()[::-1])
    with pytest.raises(InputError, match="That is not the release's evaluation text"):
        tessera.reattest("prod", model=source_model, eval_text=[tmp_path / "other.txt", texts[1]])
    assert Ledger().runs() == []

    report = tessera.reattest("prod", model=source_model, eval_text=renamed_texts[::-1])
    inputs = get_verdict_inputs(report)
    assert (report["verdict"], inputs["text"], inputs["policy"]) == ("pass", recorded["text"], recorded["policy"])
    assert [row["text"] for row in report["texts"]] == [path.name for path in texts]
    assert tessera.reattest("prod", mode="resident")["scope"]["mode"] == "resident"  # the home now has both inputs


@pytest.mark.slow
def test_the_policys_tasks_are_repeated_and_an_external_baseline_is_reused(
    llama, home, upgrade_torch, tmp_path, monkeypatch
):
    pytest.importorskip("lm_eval")
    (directory := tmp_path / "PLANTED").mkdir()
    (task_path := directory / "tasks").mkdir()
    write_task(task_path, "generate", TASKS["generate"] | {"doc_to_text": "PLANTED {{question}}"}, 8)
    baseline = shutil.copytree(llama, directory / "baseline")
    shutil.copy(
        save_model(build_tiny_model(initializer_range=0.06), tmp_path / "other") / "model.safetensors", baseline
    )
    policy = directory / "policy.toml"
    policy.write_text("tasks = ['generate']\nagainst_ceiling = 10.0")
    options = {"rung": "fp8@3", "policy": policy, "task_path": task_path, "against": str(baseline)}
    promotion = run_promotion(llama, **options)
    release_report(promotion, policy=policy)
    pull_into_new_home(tmp_path, monkeypatch)
    assert not any(b"PLANTED" in receipt.data for receipt in read_receipts(tmp_path / "publication"))
    assert "PLANTED" not in (tmp_path / "publication/README.md").read_text()

    upgrade_torch()
    with pytest.raises(InputError, match="differ from those recorded"):
        tessera.reattest("prod", model=llama, task_path=task_path, task_limit=4)
    report = tessera.reattest("prod", model=llama, task_path=task_path)
    assert (report["verdict"], report["reused_baselines"]) == ("pass", [promotion["arms"]["baseline"]["digest"]])
    assert get_verdict_inputs(report)["tasks"] != get_verdict_inputs(promotion)["tasks"]


@pytest.mark.slow
def test_a_text_that_an_earlier_version_recorded_is_read_again(reports, source_model, tmp_path, monkeypatch):
    (text := tmp_path / "chats.txt").write_text(generate_prose(0, 300), encoding="utf-8")
    with monkeypatch.context() as patch:  # its receipt has no `reading`
        patch.setattr(text_stages, "store_text", lambda run, stage, *_: run.run_stage(stage, "read text"))
        promotion = run_promotion(source_model, checkpoint=reports["rung"]["checkpoint"], eval_text=text)
    release_report(promotion)
    pull_into_new_home(tmp_path, monkeypatch)
    with pytest.raises(InputError, match=r"evaluated on chats\.txt: 1,024 tokens with the digest"):
        tessera.reattest("prod", model=source_model)
    report = tessera.reattest("prod", model=source_model, eval_text=text)
    assert get_verdict_inputs(report)["text"] == get_verdict_inputs(promotion)["text"]


@pytest.mark.slow
def test_a_fail_on_the_new_runtime_leaves_the_alias_as_it_was(cli, reports, upgrade_torch, monkeypatch):
    from tessera.serving.torch_engine import TorchEngine

    release_report(reports["rung"])
    upgrade_torch()
    compute_logits = TorchEngine.compute_logits
    monkeypatch.setattr(TorchEngine, "compute_logits", lambda *arguments: 2 * compute_logits(*arguments))
    status, report, _ = cli("reattest", "prod", "--json")
    assert (status, report["verdict"]) == (1, "fail")
    assert tessera.resolve("prod")["scope"] == reports["rung"]["scope"]
    admission = tessera.admit("prod", engine="torch")
    assert (admission["level"], "reattest" in admission["command"]) == ("servable", False)


def test_a_revoked_release_is_not_reattested(reports):
    release_report(reports["rung"])
    tessera.revoke("prod", why="test")
    with pytest.raises(CheckError, match="no longer attested"):
        tessera.reattest("prod")
