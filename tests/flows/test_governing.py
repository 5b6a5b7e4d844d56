"""Admission, releases, `gc` and gate options, on copies of one home with the evidence of real promotions."""

import re
import shlex
import socket

import pytest

import tessera
from support.ledgers import describe_promoted_checkpoint, list_rung_standings
from support.promoting import (
    HOSTILE_MODEL_NAME,
    SMALL_RUN_OPTIONS,
    load_evaluation_sequences,
    run_promotion,
)
from support.tiny import generate_prose
from tessera.contracts.runtime import load_runtime_contract
from tessera.errors import CheckError, InputError
from tessera.flows.formatting.reports import format_promotion
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt

ENGINE_OPTIONS = ("--engine", "torch")


def release_as_prod(checkpoint):
    return tessera.release(checkpoint, alias="prod", engine="torch")


def test_admit_reports_the_level_and_the_reason(cli, reports, monkeypatch):
    def run_admit(name, *options):
        status, report, _ = cli("admit", reports[name]["checkpoint"], *options, "--require", "attested", "--json")
        return status, report["level"], report["why"]

    assert run_admit("plan", *ENGINE_OPTIONS) == run_admit("plan", "--target", reports["rung"]["receipt"][:8])
    assert run_admit("plan", *ENGINE_OPTIONS) == (0, "attested", reports["plan"]["reason"])
    assert run_admit("plan", *ENGINE_OPTIONS, "--mode", "resident") == (
        1,
        "servable",
        "it is not attested: its evidence is for mode streamed",
    )
    assert "verdict is fail" in cli("admit", reports["bad"]["checkpoint"], *ENGINE_OPTIONS)[1]
    monkeypatch.setitem(load_runtime_contract()["engines"]["torch"]["q256"], "fp8", [1024, 2048])
    assert run_admit("rung", *ENGINE_OPTIONS)[:2] == (1, "readable")


def test_release_rejects_a_checkpoint_without_a_pass_in_the_scope_and_policy(cli, reports, tmp_path):
    (tmp_path / "strict.toml").write_text("kl_ceiling = 0.001")
    for checkpoint, options, expected_message in (
        (reports["plan"]["arms"]["control"]["checkpoint"], (), "no passing verdict"),
        (reports["bad"]["checkpoint"], (), "its verdict is fail"),
        (reports["plan"]["checkpoint"], ("--mode", "resident"), "--mode resident"),
        (reports["plan"]["checkpoint"], ("--policy", tmp_path / "strict.toml"), "that policy"),
    ):
        status, _, error = cli("release", checkpoint, "--alias", "prod", *ENGINE_OPTIONS, *options)
        assert status == 1, error
        assert expected_message in error
    assert Ledger().aliases() == []


def test_a_revoked_alias_does_not_resolve_and_rolls_back_through_its_history(cli, reports):
    for name in ("plan", "rung", "rung"):
        options = ("--alias", "prod", "--why", name, "--who", "ci", *ENGINE_OPTIONS)
        assert cli("release", reports[name]["checkpoint"], *options)[0] == 0
    assert tessera.verify(cli("resolve", "prod")[1].strip())["digest"] == reports["rung"]["digest"]
    assert tessera.revoke("fp8@3", why="a kernel bug")["refused_aliases"] == ["prod"]
    assert list_rung_standings() == [("revoked", "exact KL")]
    assert "revoked" in describe_promoted_checkpoint(reports["rung"])
    status, output, error = cli("resolve", "prod")
    assert (status, output) == (1, "")
    assert "a kernel bug" in error

    assert tessera.rollback("prod", why="see above")["digest"] == reports["plan"]["digest"]
    assert tessera.resolve("prod")["digest"] == reports["plan"]["digest"]
    history = [(row["action"], row["why"]) for row in Ledger().aliases("prod")]
    assert history == [("rollback", "see above"), ("release", "rung"), ("release", "rung"), ("release", "plan")]
    with pytest.raises(CheckError, match="no earlier"):
        tessera.rollback("prod")
    undo_command = Ledger().why("fp8@3")[0]["command"]
    assert cli(*shlex.split(undo_command)[1:])[0] == 0
    assert list_rung_standings() == [("attested", "exact KL")]


def test_a_missing_revocation_receipt_blocks_every_decision(reports):
    checkpoint = reports["plan"]["checkpoint"]
    release_as_prod(checkpoint)
    Ledger().store.get_path(tessera.revoke(checkpoint, why="wrong text")["receipt"]).unlink()
    for run_command in (
        lambda: tessera.release(checkpoint, alias="other", engine="torch"),
        lambda: tessera.admit(checkpoint, engine="torch"),
        lambda: tessera.resolve("prod"),
        tessera.gc,
    ):
        with pytest.raises(CheckError, match="missing from the ledger"):
            run_command()


@pytest.mark.slow
def test_a_sharded_checkpoint_attests_no_rung_and_is_revoked_with_its_source(reports, proven, tmp_path):
    release_as_prod(reports["plan"]["checkpoint"])
    released_checkpoint = release_as_prod(reports["rung"]["checkpoint"])["checkpoint"]
    tessera.shard(released_checkpoint, ranks=2, out=tmp_path)
    assert "Evidence" not in (tmp_path / "README.md").read_text()
    sharded_report = run_promotion(proven[0] / HOSTILE_MODEL_NAME, checkpoint=tmp_path)
    assert sharded_report["attested"] == {"checkpoints": [sharded_report["digest"]], "rungs": []}
    assert sharded_report["ratio"] == pytest.approx(reports["rung"]["ratio"])
    release_as_prod(tmp_path)

    assert tessera.revoke("fp8@3", why="a kernel bug")["refused_aliases"] == ["prod"]
    assert "revoked" in describe_promoted_checkpoint(sharded_report)
    tessera.gc(attested=True)
    assert tessera.rollback("prod")["digest"] == reports["plan"]["digest"]


def test_gc_keeps_receipts_and_the_checkpoints_that_aliases_need(reports, home):
    first_release = release_as_prod(reports["plan"]["checkpoint"])
    second_release = release_as_prod(reports["rung"]["checkpoint"])
    initial_receipt_ids = Ledger().store.list_ids()
    predicted_bytes = tessera.gc(dry_run=True, attested=True)["freed_bytes"]
    active_run = Receipt("run", {})
    with Ledger().register_run(active_run), pytest.raises(CheckError, match=active_run.id[:12]):
        tessera.gc()
    assert tessera.gc(attested=True)["freed_bytes"] == predicted_bytes > 0
    assert {path.name for path in home.glob("cache/*/*")} == {"tokens.safetensors"}
    assert initial_receipt_ids < Ledger().store.list_ids()
    assert Ledger().verify()["ok"]
    assert tessera.verify(tessera.rollback("prod")["checkpoint"])["digest"] == first_release["digest"]
    assert tessera.gc(attested=True)["removed"] == [second_release["checkpoint"]]


@pytest.mark.slow
def test_a_gate_reports_each_text_and_the_ratio_to_a_release(cli, reports, proven, tmp_path):
    release_as_prod(reports["rung"]["checkpoint"])
    options = ["--checkpoint", reports["plan"]["checkpoint"], "--against", "prod", "--eval-tokens", 1024]
    for seed, filename in enumerate(("prose.txt", "code.txt")):
        (tmp_path / filename).write_text(generate_prose(seed), encoding="utf-8")
        options += ["--eval-text", tmp_path / filename]
    report = cli("promote", proven[0] / HOSTILE_MODEL_NAME, *options, *ENGINE_OPTIONS, "--json")[1]
    assert [(text["text"], text["tokens"]) for text in report["texts"]] == [("prose.txt", 512), ("code.txt", 512)]
    assert sum(text["kl_mean"] for text in report["texts"]) / 2 == pytest.approx(report["kl_mean"])
    assert report["against_ratio"] == pytest.approx(report["kl_mean"] / report["arms"]["released"]["kl_mean"])
    assert re.search("code.txt.*predicted.*times that of prod", format_promotion(report), re.DOTALL)
    assert (reports["bad"]["attempts"], reports["rung"]["attempts"], report["attempts"]) == (1, 2, 0)


@pytest.mark.slow
def test_extend_adds_the_tokens_that_an_inconclusive_verdict_requested(cli, reports, proven, tmp_path):
    def read_sequence_kl(report):
        evaluation_id = Ledger().get_receipt(report["receipt"]).parents[0]
        return Ledger().get_receipt(evaluation_id).result["sequence_kl"]

    policy = tmp_path / "long.toml"
    policy.write_text("min_positions = 1500")
    initial = tessera.promote(proven[0] / HOSTILE_MODEL_NAME, bits=4, policy=policy, **SMALL_RUN_OPTIONS)
    assert (initial["verdict"], initial["more_tokens"], initial["policy"]["name"]) == ("inconclusive", 476, "long")
    status, extended, _ = cli("gate", "--extend", initial["run"][:12], "--json")
    assert (status, extended["tokens"], extended["look"], extended["confidence"]) == (0, 1500, 2, 0.998)
    assert read_sequence_kl(extended)[:32] == pytest.approx(read_sequence_kl(initial), rel=1e-3)
    assert cli("gate", "--extend", extended["run"])[0] == 2


def test_extend_rejects_a_run_whose_plan_was_edited(llama, tmp_path):
    plan = tmp_path / "plan.json"
    plan.write_text('{"default": "fp8@3"}')
    report = run_promotion(llama, "gate", plan=plan)
    plan.write_text('{"default": "fp8@2"}')
    with pytest.raises(InputError, match="plan has changed"):
        tessera.gate(extend=report["run"], eval_tokens=256)


def test_extend_keeps_the_sequences_already_taken_from_a_text_file(llama, tmp_path):
    (tmp_path / "text.txt").write_text(generate_prose(0), encoding="utf-8")
    options = {"rung": "fp8@4", "eval_text": tmp_path / "text.txt", "eval_tokens": 480, "engine": "torch"}
    initial_sequences = load_evaluation_sequences(llama, **options)
    extended_sequences = load_evaluation_sequences(llama, added_token_counts=(400, 100), **options)
    assert initial_sequences < extended_sequences
    assert sum(map(len, extended_sequences)) == 980


def test_eval_applies_the_engine_grade_and_limits_of_a_policy(cli, reports, llama, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('engine = "torch"\nkl_p99_ceiling = 1e-6')
    command = ("eval", reports["plan"]["checkpoint"], "--teacher", llama, "--policy", policy, "--eval-tokens", 1024)
    status, report, _ = cli(*command, "--json")
    assert (status, report["engine"]) == (1, "torch")
    assert "kl_p99" in report["reason"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "KL bound" in cli(*command, "--endpoint", f"http://127.0.0.1:{server.getsockname()[1]}")[2]
    policy.write_text('engine = "other"')
    assert "requires the other engine" in cli(*command, *ENGINE_OPTIONS)[2]
