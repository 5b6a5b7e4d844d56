"""Decisions under default settings: what changes an alias, what supersedes a fail, and what a revocation covers."""

import json
import shlex
import shutil
import socket
from pathlib import Path

import pytest
import torch

import tessera
from support.ledgers import describe_promoted_checkpoint
from support.promoting import (
    HOSTILE_MODEL_NAME,
    SPLIT_TEXT_TOKEN_COUNT,
    disable_text_sampling,
    run_promotion,
    skew_clock,
)
from support.tiny import build_tiny_model, edit_json, save_model
from tessera.contracts.attested import POLICY_VARIABLE
from tessera.errors import CheckError, InputError
from tessera.flows.formatting.reports import format_promotion
from tessera.ledger import Ledger


@pytest.fixture
def source_model(proven):
    """The directory of the model that `reports` were promoted from."""
    return proven[0] / HOSTILE_MODEL_NAME


@pytest.fixture
def promote_rung(reports, source_model):
    """A function that promotes the checkpoint of `reports["rung"]` again, optionally on the given text files."""

    def promote_checkpoint(*texts, **options):
        if texts:
            options |= {"eval_text": texts, "eval_tokens": SPLIT_TEXT_TOKEN_COUNT * len(texts)}
        return run_promotion(source_model, checkpoint=reports["rung"]["checkpoint"], **options)

    return promote_checkpoint


@pytest.fixture
def other_home(reports, home, tmp_path):
    """A copy of the current home."""
    return shutil.copytree(home, tmp_path / "other home")


def release_checkpoint(report, **options):
    return tessera.release(report["checkpoint"], **{"alias": "prod", "engine": "torch"} | options)


def export_ledger(home):
    ledger = Ledger(home)
    return ledger.export(home / f"export-{len(ledger.store.list_ids())}.gz")["file"]


def is_attested(report, policy=None):
    """Return whether `admit` attests the checkpoint of `report`, and assert that every other lookup agrees."""
    is_admitted = tessera.admit(report["checkpoint"], engine="torch", policy=policy)["level"] == "attested"
    policy_name = policy.stem if policy else "default"
    for rows in (Ledger().sql("FROM checkpoints"), tessera.Contract().show()["checkpoints"]):
        (row,) = (row for row in rows if (row["checkpoint"], row["policy"]) == (report["digest"], policy_name))
        assert (row["status"] == "attested") == is_admitted
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(POLICY_VARIABLE, json.dumps(row["policy_settings"] if policy else None))
        log_message = describe_promoted_checkpoint(report)
    assert ("NOT" not in log_message) == is_admitted
    return is_admitted


def test_an_import_changes_no_alias_and_lists_those_that_differ(cli, reports, other_home):
    local_release = release_checkpoint(reports["plan"])
    with skew_clock(10):
        for alias in ("prod", "prod", "staging"):
            release_checkpoint(reports["rung"], alias=alias, home=other_home)
    status, output, _ = cli("ledger", "import", export_ledger(other_home))
    assert status == 0
    assert output.count(reports["rung"]["digest"][:12]) == 2
    assert output.count(local_release["digest"][:12]) == 1
    tessera.gc(attested=True)
    assert tessera.resolve("prod")["digest"] == local_release["digest"]
    aliases = [(row["alias"], row["imported"]) for row in Ledger().aliases()]
    assert aliases == [("prod", False), ("prod", True), ("staging", True)]
    with pytest.raises(InputError, match="belongs to another home"):
        tessera.resolve("staging")
    with pytest.raises(CheckError, match="no earlier"):
        tessera.rollback("prod")


def test_a_missing_release_that_an_import_restores_is_still_local(reports, home):
    receipt_id = release_checkpoint(reports["plan"])["receipt"]
    export_path = export_ledger(home)
    Ledger().store.get_path(receipt_id).unlink()
    Ledger().merge(export_path)
    assert tessera.resolve("prod")["digest"] == reports["plan"]["digest"]


@pytest.mark.slow
def test_a_decision_supersedes_earlier_ones_with_later_timestamps(reports, other_home, promote_rung, split_policy):
    policy, passing_text, failing_text = split_policy
    with skew_clock(10):
        release_checkpoint(reports["rung"])
        assert promote_rung(passing_text, policy=policy, home=other_home)["verdict"] == "pass"
        for undo in (False, True):
            tessera.revoke(reports["plan"]["digest"], why="a test", undo=undo, home=other_home)
    Ledger().merge(export_ledger(other_home))

    release_checkpoint(reports["plan"])
    assert tessera.resolve("prod")["digest"] == reports["plan"]["digest"]
    assert tessera.revoke("prod", why="a test")["refused_aliases"] == ["prod"]
    assert promote_rung(failing_text, policy=policy)["verdict"] == "fail"
    assert not is_attested(reports["plan"])
    assert not is_attested(reports["rung"], policy)
    assert Ledger().conflicts() == []


def test_concurrent_decisions_resolve_conservatively_and_are_listed_as_conflicts(
    cli, reports, other_home, promote_rung, split_policy
):
    policy, passing_text, failing_text = split_policy
    remote_fail = promote_rung(failing_text, policy=policy, home=other_home)
    remote_revocation = tessera.revoke(reports["plan"]["digest"], why="remote", home=other_home)
    local_pass = promote_rung(passing_text, policy=policy)
    tessera.revoke(reports["plan"]["digest"], why="local")
    local_undo = tessera.revoke(reports["plan"]["digest"], why="local", undo=True)

    assert "Conflicts" in cli("ledger", "import", export_ledger(other_home))[1]
    assert not is_attested(reports["plan"])
    assert not is_attested(reports["rung"], policy)
    assert {(row["receipt"], row["overruled"]) for row in cli("ledger", "conflicts", "--json")[1]} == {
        (remote_fail["receipt"], local_pass["receipt"]),
        (remote_revocation["receipt"], local_undo["receipt"]),
    }
    tessera.revoke(reports["plan"]["digest"], why="resolved", undo=True)
    assert is_attested(reports["plan"])


def test_an_alias_depends_only_on_the_policy_of_its_release(reports, promote_rung, split_policy):
    policy, passing_text, failing_text = split_policy
    promote_rung(passing_text, policy=policy)
    release_checkpoint(reports["rung"])
    release_checkpoint(reports["rung"], alias="strict", policy=policy)
    assert promote_rung(failing_text, policy=policy)["verdict"] == "fail"
    assert promote_rung(failing_text)["verdict"] == "pass"

    assert tessera.resolve("prod")["digest"] == release_checkpoint(reports["rung"], alias="new")["digest"]
    for run_command in (lambda: tessera.resolve("strict"), lambda: release_checkpoint(reports["rung"], policy=policy)):
        with pytest.raises(CheckError, match="verdict is fail under the policy strict"):
            run_command()


def test_against_ceiling_does_not_apply_to_the_released_checkpoint_itself(reports, promote_rung, tmp_path):
    policy = tmp_path / "better.toml"
    policy.write_text("against_ceiling = 0.9")
    release_checkpoint(reports["rung"])
    assert promote_rung(policy=policy, against="prod")["verdict"] == "pass"


def test_a_lax_policy_overrides_the_default_only_when_it_is_selected(reports, promote_rung, tmp_path):
    policy = tmp_path / "default.toml"
    policy.write_text("kl_ceiling = 9")
    promote_rung(policy=policy)
    tessera.revoke(reports["rung"]["receipt"], why="a test")
    with pytest.raises(CheckError, match="a test"):
        release_checkpoint(reports["rung"])
    assert release_checkpoint(reports["rung"], policy=policy)["digest"] == reports["rung"]["digest"]


@pytest.mark.parametrize("remedy", ["revoke", "cover"])
def test_a_fail_applies_until_it_is_revoked_or_a_pass_covers_its_text(reports, promote_rung, split_policy, remedy):
    policy, passing_text, failing_text = split_policy
    first_pass = promote_rung(passing_text, policy=policy)
    fail = promote_rung(failing_text, policy=policy)
    repeated_pass = promote_rung(passing_text, policy=policy)
    assert repeated_pass["receipt"] == first_pass["receipt"]
    assert repeated_pass["attested"] == {"checkpoints": [], "rungs": []}
    assert f"failed by another run's fail, verdict {fail['receipt'][:12]}" in format_promotion(repeated_pass)
    assert not is_attested(reports["rung"], policy)

    if remedy == "revoke":
        tessera.revoke(fail["receipt"], why="wrong text")
    else:
        assert promote_rung(passing_text, failing_text, policy=policy)["attested"]["rungs"] == ["fp8@3"]
    assert is_attested(reports["rung"], policy)


@pytest.mark.slow
def test_a_reused_evaluation_supersedes_no_fail_under_a_renamed_policy(reports, promote_rung, split_policy, tmp_path):
    policy, passing_text, failing_text = split_policy
    promote_rung(passing_text, failing_text, policy=policy)
    promote_rung(failing_text, policy=policy)
    renamed_policy = shutil.copy(policy, tmp_path / "renamed.toml")
    assert promote_rung(passing_text, failing_text, policy=renamed_policy)["verdict"] == "pass"
    assert not is_attested(reports["rung"], policy)


def test_an_inconclusive_run_reports_the_earlier_pass_that_attests(reports, promote_rung, split_policy):
    report = promote_rung(eval_tokens=128, context_length=64, eval_text=split_policy[1])
    assert (report["verdict"], report["attested"]["rungs"]) == ("inconclusive", ["fp8@3"])
    assert f"attested by another run's pass, verdict {reports['rung']['receipt'][:12]}" in format_promotion(report)


def test_a_revocation_covers_the_same_weights_with_other_side_files(reports, source_model, tmp_path):
    revoked_digest = reports["rung"]["digest"]
    tessera.revoke(revoked_digest, why="bad weights")
    model = shutil.copytree(source_model, tmp_path / "model")
    (model / "train.log").write_text("step 1")
    assert run_promotion(model, rung="fp8@3")["digest"] == revoked_digest
    edit_json(model / "generation_config.json", temperature=0.5, do_sample=True)
    report = run_promotion(model, rung="fp8@3")
    assert report["digest"] != revoked_digest
    assert report["verdict"] == "pass"
    assert not is_attested(report)
    with pytest.raises(CheckError, match="bad weights"):
        release_checkpoint(report)
    with pytest.raises(InputError, match=f"same weights.*{revoked_digest}"):
        tessera.revoke(report["digest"], why="a test", undo=True)


@pytest.mark.parametrize("filename", ["config.json", "tokenizer.json", "model.safetensors", "codebooks.safetensors"])
def test_resolve_reports_the_modified_file_of_a_release(cli, reports, filename):
    path = Path(release_checkpoint(reports["rung"])["checkpoint"], filename)
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes(data)
    status, output, error = cli("resolve", "prod")
    assert (status, output) == (1, "")
    assert str(path) in error


@pytest.mark.parametrize(
    "options",
    [
        "--hf-overrides {}",
        "--enable_lora",
        "--speculative-config.method=ngram",
        "--config a.yaml",
        "--hf-over {}",
        "-O3",
    ],
)
def test_serve_rejects_an_option_that_may_change_the_outputs(cli, reports, options):
    release_checkpoint(reports["rung"])
    allowed_options = shlex.split("--port 8000 --max_num_seqs=4 --no-enable-prefix-caching --max-model-len -1")
    status, _, error = cli("serve", "prod", *allowed_options, *options.split())
    assert status == 1
    assert f"covers {options[:3]}" in error
    assert "--unattested" in error
    for arguments in (
        ["prod", *allowed_options],
        ["prod", *options.split(), "--unattested"],
        ["--unattested", "prod", "-O3"],
    ):
        assert "vLLM is not installed" in cli("serve", *arguments)[2]


def test_gc_keeps_attested_checkpoints_by_default_and_lists_what_it_removes(cli, home, source_model):
    report = run_promotion(source_model, bits=4)
    control = report["arms"]["control"]
    _, output, _ = cli("gc")
    assert f"{control['checkpoint']}  checkpoint {control['digest']}" in output
    assert not Path(control["checkpoint"]).exists()
    assert tessera.verify(report["checkpoint"])["ok"]
    assert tessera.gc(attested=True)["removed"] == [report["checkpoint"]]


@pytest.mark.parametrize("alias", ["fp8@4", "BF16@4.25", "ab" * 32])
def test_an_alias_that_parses_as_a_rung_or_a_digest_is_rejected(reports, alias):
    with pytest.raises(InputError, match="cannot be an alias"):
        release_checkpoint(reports["rung"], alias=alias)


def test_revoke_rejects_an_ambiguous_subject(reports):
    alias = reports["plan"]["digest"][:8]
    release_checkpoint(reports["rung"], alias=alias)
    with pytest.raises(InputError, match="Give one of those"):
        tessera.revoke(alias, why="a test")


def test_a_gate_against_a_release_with_missing_files_is_an_input_error(cli, reports, proven, source_model):
    shutil.rmtree(release_checkpoint(reports["rung"])["checkpoint"])
    status, _, error = cli("gate", proven[0] / "bad.json", "--model", source_model, "--against", "prod")
    assert status == 2
    assert "is missing" in error


def test_reported_sizes_and_file_bytes_ceiling_include_unquantized_matrices(reports, source_model, tmp_path):
    release_checkpoint(reports["rung"])
    max_file_bytes = reports["rung"]["arms"]["rung"]["file_bytes"]
    units = {"model.layers.0.self_attn.o_proj": "fp8@5", "model.layers.1.mlp.down_proj": "fp8@4"}
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"default": "keep", "units": units}))
    policy = tmp_path / "policy.toml"
    policy.write_text(f'file_bytes_ceiling = "{max_file_bytes / 1000}kB"')
    report = run_promotion(source_model, "gate", plan=plan, against="prod", policy=policy)
    plan_arm = report["arms"]["plan"]
    released_arm = report["arms"]["released"]
    assert plan_arm["encoded_bytes"] < released_arm["encoded_bytes"] < max_file_bytes < plan_arm["file_bytes"]
    assert report["verdict"] == "fail", report["reason"]
    assert report["reason"].startswith("file_bytes is")
    assert all(f"{plan_arm[key]:,}" in format_promotion(report) for key in ("file_bytes", "memory_bytes"))


def test_extend_on_ray_is_rejected_after_the_model_changed(home, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    policy = tmp_path / "long.toml"
    policy.write_text("min_positions = 1500")
    report = run_promotion(model, rung="fp8@3", policy=policy)
    save_model(build_tiny_model(initializer_range=0.04), model)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(InputError, match="model has changed"):
        tessera.promote(extend=report["run"], ray=f"127.0.0.1:{server.getsockname()[1]}")


def test_a_model_too_large_to_sample_from_reuses_the_calibration_tokens_in_the_home(
    reports, source_model, tmp_path, monkeypatch
):
    disable_text_sampling(monkeypatch)
    model = shutil.copytree(source_model, tmp_path / "model", ignore=shutil.ignore_patterns("token*", "*.jinja"))
    sequences = torch.randint(256, (16, 32), generator=torch.Generator().manual_seed(0)).tolist()
    text_path = tmp_path / "text.jsonl"
    text_path.write_text("\n".join(json.dumps({"input_ids": token_ids}) for token_ids in sequences))
    options = {"checkpoint": reports["plan"]["checkpoint"], "eval_text": text_path, "eval_tokens": 512}
    control = run_promotion(model, **options)["arms"]["control"]["checkpoint"]
    assert tessera.inspect(control)["calibration"] == tessera.inspect(options["checkpoint"])["calibration"]
    with pytest.raises(InputError, match="too large to sample calibration text"):
        run_promotion(model, **options, home=tmp_path / "other home")
