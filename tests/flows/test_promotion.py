"""Whole commands on a tiny model, through Prefect's real embedded server."""

import json
import shutil
from pathlib import Path

import pytest

import tessera
from support.tiny import build_tiny_model, generate_prose, save_model
from tessera.contracts.runtime import load_runtime_contract
from tessera.ledger import Ledger

SMALL_RUN_ARGUMENTS = "--calibration-tokens", 1024, "--eval-tokens", 1024
ENCODING_STAGES = [*["price", "admit"] * 2, *["encode", "export", "verify", "admit"] * 2]


def write_plan(directory, plan):
    (directory / "plan.json").write_text(json.dumps(plan))
    return directory / "plan.json"


def list_attested_rungs():
    return [row["rung"] for row in Ledger().rungs() if row["status"] == "attested"]


def test_a_plan_is_promoted_and_a_second_run_reuses_every_stage(cli, llama, home):
    status, first, progress = cli("promote", llama, "--bits", 4, *SMALL_RUN_ARGUMENTS, "--json")
    assert (status, first["verdict"]) == (0, "pass")
    stages = [
        "text",
        "text",
        "calibrate",
        "allocate",
        *ENCODING_STAGES,
        "teach",
        *["serve", "census", "evaluate"] * 2,
        "verdict",
    ]
    assert [stage["stage"] for stage in first["stages"]] == stages
    assert "encode control" in progress
    assert (first["predicted_ratio"] < 1, first["policy"]["name"], first["attempts"]) == (True, "default", 0)
    plan = first["arms"]["plan"]
    control = first["arms"]["control"]
    assert 3.98 < plan["bits_per_weight"] <= 4
    assert 0 <= control["encoded_bytes"] - plan["encoded_bytes"] <= 512
    assert plan["kl_low"] < plan["kl_mean"] < plan["kl_high"] < control["kl_low"]
    assert first["attested"] == {"checkpoints": [tessera.verify(first["checkpoint"])["digest"]], "rungs": []}

    _, second, _ = cli("promote", shutil.copytree(llama, home / "moved"), "--bits", 4, *SMALL_RUN_ARGUMENTS, "--json")
    assert [stage | {"reused": True} for stage in first["stages"]] == second["stages"]
    assert [(run["status"], run["verdict"]) for run in cli("ledger", "runs", "--json")[1]] == [("done", "pass")] * 2
    shown = cli("ledger", "show", second["run"][:10], "--json")[1]
    assert [row["kind"] for row in shown] == ["run", *stages, "run_end"]
    assert cli("ledger", "sql", "SELECT count(*) AS n FROM verdicts", "--json")[1] == [{"n": 1}]

    _, table, _ = cli("promote", llama, "--bits", 4, *SMALL_RUN_ARGUMENTS)
    assert all(part in table for part in (f"{plan['encoded_bytes']:,}", "95% interval", "pass", first["checkpoint"]))


def test_a_rung_is_attested_within_its_scope_alone(cli, llama, home):
    status, report, _ = cli("promote", llama, "--rung", "bf16@3", "--mode", "resident", *SMALL_RUN_ARGUMENTS, "--json")
    assert (status, report["attested"]["rungs"]) == (0, ["bf16@3"])
    assert report["arms"]["round-to-nearest"]["encoded_bytes"] >= report["arms"]["rung"]["encoded_bytes"]
    (row,) = cli("ledger", "rungs", "--json")[1]
    assert (row["rung"], row["status"], row["mode"], row["engine"]) == ("bf16@3", "attested", "resident", "torch")
    assert "bf16@3" in cli("ledger", "rungs")[1]


@pytest.mark.slow
def test_a_plan_equal_to_its_control_is_inconclusive(cli, llama, home, tmp_path):
    plan = write_plan(tmp_path, {"default": "fp8@4"})
    status, report, _ = cli("gate", plan, "--model", llama, *SMALL_RUN_ARGUMENTS, "--json")
    assert (status, report["verdict"], report["ratio"], list_attested_rungs()) == (3, "inconclusive", 1, [])
    status, report, _ = cli("promote", llama, "--plan", plan, *SMALL_RUN_ARGUMENTS, "--json")
    assert (status, report["attested"], "--rung" in report["reason"]) == (3, {"checkpoints": [], "rungs": []}, True)


@pytest.mark.slow
def test_a_uniform_control_attests_its_rung_only_if_it_covers_every_layer(cli, llama, home, tmp_path):
    balanced = {"*.q_proj": "bf16@3", "*.o_proj": "bf16@5"}
    cli(
        "promote",
        llama,
        "--plan",
        write_plan(tmp_path, {"default": "bf16@4", "units": balanced | {"*.mlp.*": "keep"}}),
        *SMALL_RUN_ARGUMENTS,
    )
    status, report, _ = cli("promote", llama, "--rung", "bf16@4", "--include", "head", *SMALL_RUN_ARGUMENTS, "--json")
    assert (status, report["attested"]["checkpoints"], Ledger().rungs()) == (0, [report["digest"]], [])
    cli(
        "promote", llama, "--plan", write_plan(tmp_path, {"default": "bf16@4", "units": balanced}), *SMALL_RUN_ARGUMENTS
    )
    assert list_attested_rungs() == ["bf16@4"]


@pytest.mark.slow
def test_each_policy_has_its_own_standing_and_a_repeated_command_adds_no_verdict(cli, llama, home, tmp_path):
    (tmp_path / "strict.toml").write_text("kl_ceiling = 1e-5")
    for policy, expected in [((), 0), (("--policy", tmp_path / "strict.toml"), 1)] * 2:
        status, report, _ = cli("promote", llama, "--rung", "fp8@4", *policy, *SMALL_RUN_ARGUMENTS, "--json")
        assert (status, report["attested"]["rungs"]) == (expected, [] if expected else ["fp8@4"])
    assert {row["policy"]: row["status"] for row in Ledger().rungs()} == {"default": "attested", "strict": "failed"}
    assert len(Ledger().sql("FROM verdicts")) == 2


def test_a_rung_fails_above_the_ceiling_or_behind_rounding(cli, llama, home, tmp_path):
    (tmp_path / "policy.toml").write_text("kl_ceiling = 0.001")
    status, report, _ = cli(
        "promote", llama, "--rung", "fp8@3", "--policy", tmp_path / "policy.toml", *SMALL_RUN_ARGUMENTS, "--json"
    )
    assert (status, report["verdict"], "ceiling" in report["reason"]) == (1, "fail", True)
    status, report, _ = cli("promote", llama, "--rung", "bf16@16", *SMALL_RUN_ARGUMENTS, "--json")
    assert (status, report["verdict"], "round-to-nearest" in report["reason"]) == (1, "fail", True)
    assert list_attested_rungs() == []


@pytest.mark.slow
def test_a_plan_that_gives_too_few_bits_to_the_most_sensitive_layers_fails(cli, llama, tmp_path):
    plan = write_plan(tmp_path, {"default": "fp8@4", "units": {"*.v_proj": "fp8@1", "*.q_proj": "fp8@5.5"}})
    status, report, _ = cli("gate", plan, "--model", llama, *SMALL_RUN_ARGUMENTS, "--json")
    assert (status, report["verdict"], report["attested"]["checkpoints"]) == (1, "fail", [])


@pytest.mark.slow
def test_plan_price_encode_and_promote_agree_across_homes(cli, llama, home, tmp_path):
    planned = tessera.plan(llama, bits=3.5, family="bf16", out=tmp_path / "plan.json", calibration_tokens=1024)
    assert tessera.price(llama, plan=tmp_path / "plan.json").items() <= planned.items()
    encoded_report = tessera.encode(llama, plan=tmp_path / "plan.json", out=tmp_path / "out", calibration_tokens=1024)
    elsewhere = {"home": tmp_path / "other home", "eval_tokens": 1024}
    with pytest.raises(tessera.errors.InputError, match="calibrated on other text"):
        tessera.promote(llama, checkpoint=tmp_path / "out", calibration_tokens=512, **elsewhere)
    report = tessera.promote(llama, checkpoint=tmp_path / "out", calibration_tokens=1024, **elsewhere)
    assert (report["verdict"], report["attested"]["checkpoints"]) == ("pass", [encoded_report["digest"]])
    assert (
        cli("promote", llama, "--bits", 3.5, "--family", "bf16", *SMALL_RUN_ARGUMENTS, "--json")[1]["digest"]
        == encoded_report["digest"]
    )


def test_existing_bytes_are_promoted_without_encoding_and_only_against_their_source(
    cli, llama, encoded, home, tmp_path
):
    status, report, _ = cli("promote", llama, "--checkpoint", encoded, "--eval-tokens", 1024, "--json")
    assert (status, report["checkpoint"], list_attested_rungs()) == (0, str(encoded), ["fp8@4"])
    assert not {"calibrate", "encode"} & {stage["stage"] for stage in report["stages"]}
    other = save_model(build_tiny_model(initializer_range=0.04), tmp_path / "other")
    status, _, error = cli("promote", other, "--checkpoint", encoded)
    assert (status, "was not made from" in error) == (2, True)


@pytest.mark.slow
def test_a_damaged_cache_is_made_again_with_the_same_bytes(cli, llama, home):
    first = cli("promote", llama, "--rung", "fp8@4", *SMALL_RUN_ARGUMENTS, "--json")[1]
    (Path(first["checkpoint"]) / "model.safetensors").write_bytes(b"damaged")
    (Path(first["checkpoint"]) / "notes.md").write_text("mine")
    next(home.glob("cache/*/*_proj.json")).unlink()
    second = cli("promote", llama, "--rung", "fp8@4", *SMALL_RUN_ARGUMENTS, "--json")[1]
    assert tessera.verify(second["checkpoint"])["digest"] == first["digest"]
    assert len(Ledger().sql("FROM verdicts")) == 1
    assert [path.read_text() for path in home.glob("cache/*/notes.md")] == ["mine"]


def test_an_undeclared_route_fails_the_run_and_attests_nothing(cli, llama, home, monkeypatch):
    monkeypatch.setitem(
        load_runtime_contract(), "routes", [route | {"name": "another"} for route in load_runtime_contract()["routes"]]
    )
    status, _, error = cli("promote", llama, "--rung", "fp8@4", *SMALL_RUN_ARGUMENTS)
    assert (status, "undeclared route" in error, list_attested_rungs()) == (1, True, [])
    assert Ledger().runs()[0]["status"] == "failed"


def test_users_text_is_counted_and_followed_when_it_changes(cli, llama, encoded, tmp_path):
    text = tmp_path / "text.txt"
    kls = set()
    for seed in (1, 2):
        text.write_text(generate_prose(seed, 100), encoding="utf-8")
        status, report, progress = cli(
            "eval", encoded, "--teacher", llama, "--eval-text", text, "--eval-tokens", 5000, "--json"
        )
        assert (status, report["tokens"]) == (0, len(generate_prose(seed, 100).strip().encode()))
        assert report["sequences"] >= 16
        assert "of the 5,000 tokens asked for" in progress
        kls.add(report["kl_mean"])
    assert len(kls) == 2


def test_scarce_calibration_is_warned_of_and_its_damping_recorded(llama, tmp_path):
    with pytest.warns(UserWarning, match=r"fewer tokens \(32\) than the widest matrix has columns \(256\)"):
        encoded_report = tessera.encode(llama, rung="fp8@4", out=tmp_path / "out", calibration_tokens=32)
    (encoded,) = (stage["receipt"] for stage in encoded_report["stages"] if stage["stage"] == "encode")
    assert Ledger().get_receipt(encoded).result["damping"]


def test_evaluation_text_that_calibration_saw_is_refused(cli, llama, tmp_path):
    seen = tmp_path / "seen.txt"
    partly = tmp_path / "partly.txt"
    seen.write_text(generate_prose(1, 300), encoding="utf-8")
    partly.write_text(generate_prose(2, 200) + generate_prose(1, 300)[333:800], encoding="utf-8")
    tessera.encode(llama, rung="fp8@4", out=tmp_path / "out", calibration=seen)
    for command in (
        ("promote", llama, "--rung", "fp8@4", "--calibration", seen, "--eval-text", seen),
        ("promote", llama, "--rung", "fp8@4", "--calibration", seen, "--eval-text", partly),
        ("eval", tmp_path / "out", "--teacher", llama, "--eval-text", partly),
        ("promote", llama, "--checkpoint", tmp_path / "out", "--eval-text", seen, "--eval-tokens", 200),
    ):
        status, _, error = cli(*command)
        assert (status, "overlap" in error) == (2, True)
    with pytest.raises(tessera.errors.InputError, match="Give the --calibration"):
        tessera.promote(llama, checkpoint=tmp_path / "out", eval_text=seen, home=tmp_path / "elsewhere")


def test_a_teacher_that_is_not_the_source_is_pointed_out(encoded, tmp_path):
    with pytest.raises(tessera.errors.InputError, match="another vocabulary"):
        tessera.eval(encoded, teacher=save_model(build_tiny_model(vocab_size=400), tmp_path / "larger"))
    with pytest.warns(UserWarning, match="not made from"):
        tessera.eval(encoded, teacher=save_model(build_tiny_model(hidden_size=64), tmp_path / "other"), eval_tokens=128)


@pytest.mark.parametrize("name", ["why?", "my%20home"])
def test_a_home_whose_path_the_databases_would_misread_is_refused(llama, tmp_path, name):
    with pytest.raises(tessera.errors.InputError, match="misread the"):
        tessera.promote(llama, bits=4, home=tmp_path / name)
    assert not list(tmp_path.iterdir())
