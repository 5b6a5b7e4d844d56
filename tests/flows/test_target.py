"""`promote --target-kl`, and the best checkpoint that a promotion or a campaign can release."""

import json
import shlex

import pytest
import torch

import tessera
from support.promoting import SMALL_RUN_OPTIONS, build_request, disable_text_sampling, run_promotion
from support.tiny import generate_prose
from tessera.errors import InputError
from tessera.flows.formatting.reports import format_promotion
from tessera.flows.pipelines.best import select_best_arms
from tessera.flows.pipelines.comparison import load_promotion_inputs
from tessera.flows.stages.text import MAX_OVERLAP, find_cached_text, load_tokens
from tessera.gates.target import combine_verdicts
from tessera.gates.verdict import Outcome, Verdict
from tessera.ledger import Ledger
from tessera.models.text.split import split_tokens
from tessera.models.text.tokens import Tokens, compute_overlap

TARGET_KL = 0.01


def load_search_texts(report):
    """Return the search text and the confirmation text of a promotion."""
    inputs = Ledger().get_receipt(report["target"]["receipt"]).inputs
    return [load_tokens(find_cached_text(Ledger(), inputs[name])) for name in ("search_text", "text")]


def test_the_search_meets_the_target_on_other_text_and_its_plan_is_released(cli, llama, home):
    report = run_promotion(llama, target_kl=TARGET_KL, eval_tokens=4096)
    plan = report["arms"]["plan"]
    probes = report["target"]["probes"]
    assert (report["verdict"], report["target"]["verdict"], plan["verdict"]) == ("pass",) * 3
    assert TARGET_KL / 3 < plan["kl_mean"] < plan["kl_high"] < TARGET_KL
    assert len(probes) <= 3
    assert [stage["stage"] for stage in report["stages"]].count("encode") == len(probes) + 1  # and the control
    assert plan["encoded_bytes"] == min(probe["encoded_bytes"] for probe in probes if probe["kl_bound"] <= TARGET_KL)
    search, confirmation = load_search_texts(report)
    assert compute_overlap(search.sequences, confirmation.sequences) < MAX_OVERLAP  # samples share their openings
    rows = Ledger().sql("FROM probes ORDER BY probe")
    assert [(row["checkpoint"], row["selected"]) for row in rows] == [
        (probe["checkpoint"], probe["checkpoint"] == report["digest"]) for probe in probes
    ]

    best = report["best"]
    assert (best["arm"], best["file_bytes"], best["memory_bytes"]) == ("plan", plan["file_bytes"], plan["memory_bytes"])
    assert f"pass: {report['target']['reason']}" in format_promotion(report)
    last_section = format_promotion(report).split("\n\n")[-1]
    assert all(part in last_section for part in ("meets the target", best["checkpoint"], f"{best['file_bytes']:,}"))
    assert cli(*shlex.split(best["command"])[1:])[0] == 0
    assert tessera.resolve("NAME")["digest"] == report["digest"]


@pytest.mark.slow
def test_a_target_below_the_familys_floor_fails_after_one_probe(cli, llama, home):
    report = run_promotion(llama, target_kl=1e-6)
    assert (report["verdict"], len(report["target"]["probes"]), Ledger().runs()[0]["verdict"]) == ("fail", 1, "fail")
    assert "above the target of 1e-06. More bits do not lower KL" in report["reason"]
    assert report["best"] is None or "misses the target" in format_promotion(report)
    assert "above the target" in cli("ledger", "why", report["run"])[1]


@pytest.mark.slow
def test_a_file_is_split_and_extend_adds_only_confirmation_text(cli, llama, home, tmp_path):
    (text_path := tmp_path / "text.txt").write_text(generate_prose(1, 1000), encoding="utf-8")
    (policy := tmp_path / "policy.toml").write_text("min_positions = 1500")
    initial = tessera.promote(llama, target_kl=TARGET_KL, eval_text=text_path, policy=policy, **SMALL_RUN_OPTIONS)
    assert (initial["verdict"], initial["tokens"]) == ("inconclusive", 1024)
    _, extended, _ = cli("gate", "--extend", initial["run"], "--eval-tokens", 1024, "--json")
    assert (extended["digest"], extended["target"]["probes"]) == (initial["digest"], initial["target"]["probes"])
    assert extended["tokens"] == 2048
    search, confirmation = load_search_texts(extended)
    assert compute_overlap(search.sequences, confirmation.sequences) == 0
    assert cli(*shlex.split(extended["best"]["command"])[1:])[0] == 0
    assert tessera.reattest("NAME", eval_text=text_path)["kl_mean"] == extended["best"]["kl_mean"]


@pytest.mark.slow
def test_the_packaged_text_is_split_for_a_model_that_cannot_sample(llama, home, monkeypatch):
    disable_text_sampling(monkeypatch)
    search, confirmation = load_search_texts(run_promotion(llama, target_kl=0.2, family="bf16"))
    assert search.token_count <= 1024 <= confirmation.token_count
    assert not {tuple(ids.tolist()) for ids in search.sequences} & {
        tuple(ids.tolist()) for ids in confirmation.sequences
    }


def test_a_split_keeps_each_domain_in_both_halves_and_duplicates_in_one():
    sequences = list(torch.arange(12 * 40).reshape(12, 40))
    parts = Tokens.from_sequences([*sequences[:6], sequences[1]], "first"), Tokens.from_sequences(sequences[6:10])
    tokens = Tokens.concatenate(parts)
    continuation = torch.cat([sequences[1], sequences[11]])
    extended = Tokens.concatenate([tokens, Tokens.from_sequences([sequences[10], continuation[:48]])])
    search, confirmation = split_tokens(tokens, extended).values()
    assert set(search.domains) == set(confirmation.domains) == {"first", "text"}
    assert compute_overlap(search.sequences, confirmation.sequences) == 0
    assert (len(search.sequences), len(confirmation.sequences)) == (6, 6)


def test_a_file_with_too_few_sequences_to_split_is_rejected(llama, tmp_path):
    (text_path := tmp_path / "text.txt").write_text(generate_prose(1, 30), encoding="utf-8")
    with pytest.raises(InputError, match="needs 3 sequences"):
        run_promotion(llama, target_kl=TARGET_KL, eval_text=text_path, context_length=64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_kl": 0}, "greater than 0"),
        ({"target_kl": float("inf")}, "finite"),
        ({"target_kl": 0.3}, "above the policy's kl_ceiling of 0.25"),
        ({"target_kl": 0.03, "bits": 4}, "exactly one of"),
    ],
)
def test_an_invalid_target_is_rejected_before_a_run_starts(llama, options, message):
    with pytest.raises(InputError, match=message):
        load_promotion_inputs(build_request(llama, **options))


@pytest.mark.parametrize(
    ("confirmation", "gate", "expected"),
    [
        (("pass", None), ("fail", None), ("fail", None)),
        (("fail", None), ("inconclusive", 10), ("fail", None)),
        (("inconclusive", 10), ("pass", None), ("inconclusive", 10)),
        (("inconclusive", 10), ("inconclusive", 20), ("inconclusive", 20)),
        (("inconclusive", 10), ("inconclusive", None), ("inconclusive", None)),
    ],
)
def test_a_runs_verdict_is_the_worse_of_the_confirmation_and_the_gate(confirmation, gate, expected):
    verdict = combine_verdicts(*(Verdict(Outcome(outcome), "", count) for outcome, count in (confirmation, gate)))
    assert (verdict.outcome, verdict.more_tokens) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("units", "expected_arm"),
    [
        ({"*.o_proj": "fp8@2", "*.q_proj": "fp8@6", "*.1.mlp.down_proj": "keep"}, "control"),
        ({"*.v_proj": "fp8@1", "*.q_proj": "fp8@5.75"}, "uniform"),
    ],
)
def test_a_single_rung_is_the_best_checkpoint_if_the_plan_fails(cli, llama, home, tmp_path, units, expected_arm):
    (plan := tmp_path / "plan.json").write_text(json.dumps({"default": "fp8@4", "units": units}))
    report = run_promotion(llama, plan=plan)
    best = report["best"]
    assert (report["verdict"], best["arm"]) == ("fail", expected_arm)
    assert best["file_bytes"] <= report["arms"]["plan"]["file_bytes"]
    assert cli(*shlex.split(best["command"])[1:])[0] == 0
    assert cli("release", report["checkpoint"], "--alias", "plan")[0] == 1


def test_a_failed_gate_says_that_nothing_can_be_released(proven):
    report = proven[1]["bad"]
    assert report["best"] is None
    assert "nothing can be released" in format_promotion(report).splitlines()[-1]


def test_a_campaigns_best_arm_has_the_lowest_releasable_kl_of_its_model():
    def build_row(source, subject, kl_mean=None, file_bytes=None):
        best = kl_mean and {"kl_mean": kl_mean, "file_bytes": file_bytes}
        return dict.fromkeys(("model", "recipe", "mode", "run")) | {"source": source, "subject": subject, "best": best}

    rows = [build_row("a", "small", 0.2, 10), build_row("a", "large", 0.1, 20), build_row("a", "failed")]
    selection = select_best_arms([*rows, build_row("b", "only", 0.3, 30), {"error": "absent"}])
    assert {name: [row["subject"] for row in arms] for name, arms in selection.items()} == {
        "best": ["large", "only"],
        "smallest": ["small", "only"],
    }
