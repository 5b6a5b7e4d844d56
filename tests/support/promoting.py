"""Promotions of tiny models without Prefect."""

from contextlib import contextmanager
from datetime import datetime, timedelta

import pytest

import tessera
from support.tiny import generate_prose
from tessera.flows import context
from tessera.flows.cache.run import start_run
from tessera.flows.options.model_commands import GateOptions, PromoteOptions, PromotionRequest
from tessera.flows.pipelines import promote
from tessera.flows.pipelines.comparison import load_promotion_inputs
from tessera.ledger.storage import receipts

HOSTILE_MODEL_NAME = "<img src=x onerror=alert(1)> |'é"  # needs escaping in HTML, Markdown, SQL and the shell
SMALL_RUN_OPTIONS = {"calibration_tokens": 1024, "eval_tokens": 1024, "engine": "torch"}
SPLIT_TEXT_TOKEN_COUNT = 512  # evaluation tokens from each text that `write_split_policy` writes


def build_request(model, command="promote", added_token_counts=(), **options):
    """Return the request for `command`, `promote` or `gate`, on `model`."""
    options_type = GateOptions if command == "gate" else PromoteOptions
    return PromotionRequest(
        options=options_type.parse({"model": model, **options}), added_token_counts=added_token_counts
    )


def run_promotion(model, command="promote", **options):
    """Run `command` on `model` and return its report. `options` override SMALL_RUN_OPTIONS, and None removes one."""
    request = build_request(model, command, **SMALL_RUN_OPTIONS | options)
    inputs = load_promotion_inputs(request)
    with start_run(request.options, request.to_run_inputs()) as run:
        return promote.run_promotion(run, inputs)


def specify_evaluation(model, added_token_counts=(), **options):
    """Return the evaluation text of a promotion of `model`. Each of `added_token_counts` is from one --extend."""
    request = build_request(model, "promote", added_token_counts, **{"rung": "fp8@4"} | options)
    return load_promotion_inputs(request).evaluation.evaluation


def load_evaluation_sequences(model, added_token_counts=(), **options):
    """Return the set of token id sequences in the result of `specify_evaluation`."""
    text = specify_evaluation(model, added_token_counts, **options)
    return {tuple(token_ids.tolist()) for token_ids in text.file_tokens.sequences}


def disable_text_sampling(monkeypatch):
    """Make every model count as too large to sample calibration text from."""
    monkeypatch.setattr(context, "MAX_SAMPLING_MEMORY_FRACTION", 0)


def write_split_policy(model, checkpoint, directory):
    """Write to `directory` a policy that `checkpoint` passes on one text, fails on another, and passes on both.

    Returns:
        The paths of the policy, the passing text and the failing text.
    """
    options = {"eval_tokens": SPLIT_TEXT_TOKEN_COUNT, "engine": "torch", "home": directory / "scratch"}
    perplexity_ratios = {}
    for seed in (1, 2):
        text_path = directory / f"text-{seed}.txt"
        text_path.write_text(generate_prose(seed, 300), encoding="utf-8")
        report = tessera.eval(checkpoint, teacher=model, eval_text=text_path, **options)
        perplexity_ratios[text_path] = report["perplexity_ratio"]
    passing_text, failing_text = sorted(perplexity_ratios, key=perplexity_ratios.get)
    ceiling = 0.25 * perplexity_ratios[passing_text] + 0.75 * perplexity_ratios[failing_text]
    policy_path = directory / "strict.toml"
    policy_path.write_text(f"perplexity_ceiling = {ceiling}")
    return policy_path, passing_text, failing_text


@contextmanager
def skew_clock(minutes):
    """Shift the `created_at` of new receipts by `minutes`."""

    class SkewedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(minutes=minutes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(receipts, "datetime", SkewedDatetime)
        yield
