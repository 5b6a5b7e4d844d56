"""Masks, domains and the context length, from the token file to the verdict and the card."""

import json
import random
from dataclasses import replace

import pytest
import torch

import tessera
from support.promoting import run_promotion, specify_evaluation
from support.tiny import build_tiny_model, generate_prose, save_model
from tessera.errors import InputError
from tessera.flows.formatting.reports import format_promotion
from tessera.flows.options.campaigns import read_campaign
from tessera.flows.options.model_commands import PromotionRequest, SweepOptions
from tessera.flows.pipelines.comparison import load_promotion_inputs
from tessera.flows.stages.decode_check import MAX_PREFILL_TOKENS, plan_decode_batches
from tessera.ledger import Ledger
from tessera.ledger.reports.card import render_model_card


@pytest.fixture(scope="module")
def long_context_model(tmp_path_factory):
    return save_model(build_tiny_model(max_position_embeddings=8192), tmp_path_factory.mktemp("long"))


def write_token_records(path, record_count, length, first_label_index=None, seed=0):
    generator = random.Random(seed)
    records = [{"input_ids": generator.choices(range(256), k=length)} for _ in range(record_count)]
    if first_label_index is not None:
        for record in records:
            record["labels"] = [-100] * first_label_index + record["input_ids"][first_label_index:]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_decoding_reaches_late_scored_positions_within_the_prefill_limit():
    masks = [torch.arange(900) >= 700 + index for index in range(20)]
    planned = list(plan_decode_batches(masks))
    assert [len(batch.sequence_indices) for batch in planned] == [1, 2, 2, 2]
    for indices, start, stop in planned:
        assert len(indices) * start <= MAX_PREFILL_TOKENS
        assert all(masks[index][start:stop].all() for index in indices)
    unmasked = plan_decode_batches([torch.ones(300, dtype=torch.bool)] * 20)
    assert [(len(indices), start, stop) for indices, start, stop in unmasked] == [(1, 96, 128), (15, 96, 128)]


def test_eval_scores_labels_and_reports_files_of_one_name_apart(cli, llama, encoded, tmp_path):
    first = write_token_records(tmp_path / "a" / "test.jsonl", 20, 120, first_label_index=110)
    second = write_token_records(tmp_path / "b" / "test.jsonl", 20, 50, seed=1)
    command = "eval", encoded, "--teacher", llama, "--eval-text", first, "--eval-text", second
    report = cli(*command, "--json")[1]
    rows = [(row["domain"], row["tokens"], row["context_length"]) for row in report["domains"]]
    assert rows == [("test.jsonl", 200, 120), ("test.jsonl (2)", 1000, 50)]
    assert (report["tokens"], report["context_length"]) == (1200, 120)
    assert report["decode"]["tokens"] <= 160
    assert report["decode"]["kl_mean"] == pytest.approx(report["decode"]["prefill_kl_mean"], rel=0.1)
    assert "test.jsonl (2)   1,000" in cli(*command)[1]
    renamed = cli(*command[:-1], second.rename(tmp_path / "other.jsonl"), "--json")[1]
    assert [row["domain"] for row in renamed["domains"]] == ["test.jsonl", "other.jsonl"]


@pytest.mark.parametrize(
    ("options", "expected_length", "expected_count"),
    [({}, 1024, 16), ({"context_length": 8192}, 7000, 16), ({"eval_tokens": 8192}, 512, 16)],
)
def test_long_documents_follow_the_context_length(
    long_context_model, tmp_path, options, expected_length, expected_count
):
    path = write_token_records(tmp_path / "long.jsonl", 20, 7000)
    text = specify_evaluation(long_context_model, eval_text=path, device="cpu", **options)
    extended = specify_evaluation(long_context_model, (100,), eval_text=path, device="cpu", **options)
    assert list(map(len, text.file_tokens.sequences)) == [expected_length] * expected_count
    assert text.is_shortened == ("eval_tokens" in options)
    assert extended.file_tokens.token_count == text.file_tokens.token_count + 100


def test_context_length_is_validated_and_reaches_campaigns_and_sampled_text(cli, llama, encoded, tmp_path):
    status, _, error = cli("eval", encoded, "--teacher", llama, "--context-length", 129)
    assert (status, "at most 128" in error) == (2, True)
    with pytest.raises(InputError, match=r"context_length.*equal to 8"):
        tessera.eval(encoded, teacher=llama, context_length=0)
    (tmp_path / "campaign.toml").write_text(f'models = ["{llama}"]\nrungs = ["fp8@4"]\ncontext_length = 16')
    (arm,) = read_campaign(SweepOptions(campaign=tmp_path / "campaign.toml"))
    inputs = load_promotion_inputs(PromotionRequest(options=arm)).evaluation
    assert (inputs.calibration.context_length, inputs.evaluation.context_length) == (16, 16)


def test_one_sequence_has_no_interval_and_its_verdict_names_the_tokens_needed(llama, encoded, home, tmp_path):
    options = {"eval_text": write_token_records(tmp_path / "a.jsonl", 20, 128), "eval_tokens": 128}
    (tmp_path / "policy.toml").write_text("kl_ceiling = 10")
    evaluated = tessera.eval(encoded, teacher=llama, context_length=128, policy=tmp_path / "policy.toml", **options)
    assert (evaluated["sequences"], evaluated["kl_low"], evaluated["verdict"]) == (1, None, "inconclusive")
    assert json.loads(json.dumps(evaluated, allow_nan=False))["kl_mean"] > 0
    report = run_promotion(llama, rung="fp8@4", calibration_tokens=512, context_length=128, **options)
    assert (report["verdict"], report["more_tokens"]) == ("inconclusive", 15 * 128)
    assert "needs 2,048 tokens" in report["reason"]
    assert "too few sequences" in format_promotion(report)
    tessera.report(out=tmp_path / "report.html")
    assert "fp8@4" in (tmp_path / "report.html").read_text()


def test_card_shows_domains_and_length_and_renders_receipts_without_them(llama, home, tmp_path):
    (tmp_path / "a|b.txt").write_text(generate_prose(0), encoding="utf-8")
    report = run_promotion(
        llama, rung="fp8@4", calibration_tokens=512, eval_text=tmp_path / "a|b.txt", eval_tokens=640, context_length=40
    )
    assert "in sequences of up to 40" in format_promotion(report)
    chain = [Ledger().get_receipt(stage["receipt"]) for stage in report["stages"]]
    card = render_model_card(chain, report["receipt"], "")
    assert "The longest sequence had 40 tokens" in card
    assert f"| a\\|b.txt | 640 | 40 | {report['kl_mean']:.4g} |" in card
    verdict = Ledger().get_receipt(report["receipt"])
    old_result = {name: value for name, value in verdict.result.items() if name != "context_length"}
    old_verdict = replace(verdict, result=old_result | {"texts": [{"text": "sampled", "tokens": 640}]})
    old_card = render_model_card([*chain, old_verdict], old_verdict.id, "")
    assert ("## Evidence" in old_card, "ongest sequence" in old_card) == (True, False)


def test_context_length_for_evaluation_does_not_change_the_recorded_calibration(llama, tmp_path):
    calibration = {"calibration": write_token_records(tmp_path / "a.jsonl", 8, 100), "calibration_tokens": 480}
    tessera.encode(llama, rung="fp8@4", out=tmp_path / "out", **calibration)
    options = {"eval_tokens": 128, "context_length": 64, "home": tmp_path / "other home"}
    assert tessera.eval(tmp_path / "out", teacher=llama, **options, **calibration)["tokens"] == 128
