import runpy
from pathlib import Path

import numpy as np
import pytest

from tessera.errors import InputError
from tessera.gates.policy import CheckpointSize, Policy
from tessera.gates.results import BoundedEvaluation, DecodeKl, ExactEvaluation
from tessera.gates.verdict import BaselineKind, check_policy, compute_verdict

SIZE = CheckpointSize(file_bytes=1000, memory_bytes=1000)
DEFAULT_POLICY = Policy()


def make_evaluation(kl, seed, noise=0.01, sequence_count=32, **fields):
    """Sequences of 100 tokens, with alternately lower and higher KL. Only the fields that a test needs are set."""
    noise_factors = np.random.default_rng(seed).lognormal(0, noise, sequence_count)
    defaults = {
        "sequence_kl": 100 * kl * np.resize([0.9, 1.1], sequence_count) * noise_factors,
        "sequence_tokens": [100] * sequence_count,
        "distinct_sequences": sequence_count,
        "tokens": 100 * sequence_count,
    }
    return ExactEvaluation.model_construct(**defaults | fields)


def scale_kl(evaluation, factor):
    return evaluation.model_copy(update={"sequence_kl": evaluation.sequence_kl * factor})


def make_bounds(lower, upper, domains=()):
    return BoundedEvaluation(
        kl_lower=lower, kl_upper=upper, tokens=1000, top_k=8, floor=1e-9, context_length=100, domains=domains
    )


def compare_with_control(candidate, control, policy=DEFAULT_POLICY, **options):
    return compute_verdict(candidate, control, BaselineKind.CONTROL, SIZE, policy, **options)


@pytest.mark.parametrize(
    ("kl", "control_kl", "expected"),
    [
        (0.09, 0.1, "pass"),
        (0.099, 0.1, "inconclusive"),
        (0.1, 0.1, "inconclusive"),
        (0.11, 0.1, "fail"),
        (0.3, 1, "fail"),
        (0.245, 1, "inconclusive"),
        (0, 0, "inconclusive"),
    ],
)
def test_outcome_follows_the_margin_and_the_ceiling(kl, control_kl, expected):
    assert compare_with_control(make_evaluation(kl, 0), make_evaluation(control_kl, 1)).outcome == expected


def test_text_with_repeated_sequences_cannot_pass():
    candidate = make_evaluation(0.01, 0, distinct_sequences=15)
    assert compare_with_control(candidate, make_evaluation(0.1, 1)).outcome == "inconclusive"


def test_a_policy_file_changes_the_ceiling_and_keeps_its_identity_across_number_formats(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_bytes('KL_Ceiling = 1\r\n\r\ngrade = "Exact-KL"\r\nmin_positions = 1e2'.encode("utf-8-sig"))
    policy = Policy.read(path)
    assert (repr(policy.kl_ceiling), repr(policy.min_positions), policy.grade) == ("1.0", "100", "exact KL")
    assert compare_with_control(make_evaluation(0.3, 0), make_evaluation(1, 1), policy).outcome == "pass"


@pytest.mark.parametrize(
    "text",
    [
        "ceiling = 1",
        'margin = "0.1"',
        "margin = 2",
        "kl_ceiling = nan",
        "kl_ceiling = inf",
        "kl_ceiling = true",
        "min_positions = inf",
        "min_positions = -0.5",
        "margin = ",
        'grade = "good"',
        "engine = 1",
        'file_bytes_ceiling = "large"',
        "memory_bytes_ceiling = -1",
        "margin = 0\nMargin = 0",
    ],
)
def test_an_invalid_policy_file_is_refused(tmp_path, text):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(InputError, match=r"policy\.toml"):
        Policy.read(tmp_path / "policy.toml")


@pytest.mark.parametrize(
    ("metrics", "settings", "expected"),
    [
        ({"kl_p99": 2}, {"kl_p99_ceiling": 1}, "fail"),
        ({"kl_max": 2}, {"kl_max_ceiling": 3}, "pass"),
        ({"perplexity_ratio": 1.2}, {"perplexity_ceiling": 1.1}, "fail"),
        ({"top_agreement": 0.8}, {"agreement_floor": 0.9}, "fail"),
        ({}, {"file_bytes_ceiling": 999}, "fail"),
        ({}, {"memory_bytes_ceiling": 999}, "fail"),
        ({}, {"memory_bytes_ceiling": 1000}, "pass"),
        ({}, {"min_positions": 5000}, "inconclusive"),
        ({"decode": DecodeKl(kl_mean=0.11, prefill_kl_mean=0.1, tokens=99)}, {}, "pass"),
        ({"decode": DecodeKl(kl_mean=0.13, prefill_kl_mean=0.1, tokens=99)}, {}, "fail"),
        ({"decode": DecodeKl(kl_mean=0.26, prefill_kl_mean=0.24, tokens=99)}, {}, "inconclusive"),
        ({"decode": DecodeKl(kl_mean=0.26, prefill_kl_mean=0.27, tokens=99)}, {}, "pass"),
    ],
)
def test_each_limit_of_a_policy_is_enforced(metrics, settings, expected):
    candidate = make_evaluation(0.1, 0, **metrics)
    verdict = compare_with_control(candidate, make_evaluation(0.2, 1), Policy(**settings))
    assert (verdict.outcome, verdict.more_tokens) == (expected, 1800 if "min_positions" in settings else None)
    assert check_policy(candidate, SIZE, Policy(**settings)).outcome == expected


def test_a_limit_on_a_missing_metric_raises():
    with pytest.raises(AttributeError, match="kl_p99"):
        check_policy(make_evaluation(0.1, 0), SIZE, Policy(kl_p99_ceiling=1))


@pytest.mark.parametrize(
    ("kl", "sequence_count", "expected"),
    [(0.2, 16, "pass"), (0.248, 16, "inconclusive"), (0.3, 16, "fail"), (0.1, 2, "inconclusive")],
)
def test_each_of_the_users_texts_must_meet_the_ceiling(kl, sequence_count, expected):
    prose = make_evaluation(0.05, 0, sequence_count=32 - sequence_count)
    code = make_evaluation(kl, 1, sequence_count=sequence_count)
    domains = ["prose.txt"] * (32 - sequence_count) + ["code.txt"] * sequence_count
    sums = np.concatenate([prose.sequence_kl, code.sequence_kl])
    candidate = make_evaluation(0, 0, sequence_kl=sums, sequence_domains=domains)
    control = make_evaluation(2, 2)
    assert compare_with_control(candidate, control).outcome == "pass"  # the default text's domains are pooled
    for verdict in (
        compare_with_control(candidate, control, per_domain=True),
        check_policy(candidate, SIZE, Policy(), per_domain=True),
    ):
        assert (verdict.outcome, "code.txt" in verdict.reason) == (expected, expected != "pass")


def test_each_of_the_users_texts_must_meet_the_ceiling_on_an_endpoint():
    domains = [
        {"domain": "a", "kl_lower": 0.0, "kl_upper": 0.1, "tokens": 500},
        {"domain": "b", "kl_lower": 0.3, "kl_upper": 0.3, "tokens": 500},
    ]
    assert check_policy(make_bounds(0.15, 0.2, domains), SIZE, Policy(), per_domain=True).outcome == "fail"


@pytest.mark.parametrize(
    ("released_kl", "seed", "expected"),
    [(0.11, 2, "pass"), (0.1, 0, "pass"), (0.1002, 2, "inconclusive"), (0.09, 2, "fail")],
    ids=["worse", "the same", "within the interval", "better"],
)
def test_the_ceiling_against_a_release_applies_to_the_interval(released_kl, seed, expected):
    released = make_evaluation(released_kl, seed)
    policy = Policy(against_ceiling=1)
    verdict = compare_with_control(make_evaluation(0.1, 0), make_evaluation(0.2, 1), policy, released=released)
    assert verdict.outcome == expected


@pytest.mark.parametrize(
    ("lower", "upper", "expected"), [(0.1, 0.2, "pass"), (0.1, 0.3, "inconclusive"), (0.3, 1, "fail")]
)
def test_bounds_pass_by_the_upper_and_fail_by_the_lower(lower, upper, expected):
    assert check_policy(make_bounds(lower, upper), SIZE, Policy()).outcome == expected


@pytest.mark.parametrize(("ratio", "expected"), [(0.88, "pass"), (1.07, "fail")])
def test_the_tokens_that_a_verdict_asks_for_usually_resolve_it(ratio, expected):
    def make_pair(seed, sequence_count):
        candidate = make_evaluation(0.1 * ratio, seed, 0.2, sequence_count)
        return candidate, make_evaluation(0.1, seed + 1000, 0.2, sequence_count)

    candidate, control = make_pair(0, 32)
    candidate = scale_kl(candidate, ratio * control.sequence_kl.sum() / candidate.sequence_kl.sum())
    first = compare_with_control(candidate, control)
    assert first.outcome == "inconclusive"
    pairs = (make_pair(seed, 32 + first.more_tokens // 100) for seed in range(200))
    assert 0.65 < np.mean([compare_with_control(*pair, analysis_index=2).outcome == expected for pair in pairs]) < 0.95
    for unresolvable_ratio in (0.97, 1.0001):
        assert compare_with_control(scale_kl(candidate, unresolvable_ratio / ratio), control).more_tokens is None


def test_a_plan_as_good_as_its_control_rarely_passes_in_repeated_analyses():
    simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "false_passes.py"))
    variation = simulation["estimate_variation"](simulation["load_reseeded_sums"]())
    simulate_false_passes = simulation["simulate_false_passes"]
    assert simulate_false_passes(variation, [16, 64, 256, 1024, 4096], 1500)[-1] <= 0.03
    assert simulate_false_passes(variation, [4096], 300, Policy(margin=0))[-1] > 0.3  # the margin is necessary
