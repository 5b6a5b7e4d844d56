"""The rules that turn an evaluation into pass, fail or inconclusive."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from tessera.gates.divergence import group_by_domain
from tessera.gates.intervals import (
    MIN_INTERVAL_SEQUENCES,
    MIN_VERDICT_SEQUENCES,
    Interval,
    compute_alpha_spending,
    compute_ratio_interval,
)
from tessera.gates.policy import MAX_TOKEN_COUNT, CheckpointSize, Policy
from tessera.gates.results import BoundedEvaluation, EvaluationResult, ExactEvaluation, KlBounds, TaskEvaluation
from tessera.gates.task_limits import find_task_violations

# KL in decoding may be at most DECODE_KL_FACTOR * (KL in prefill) + DECODE_KL_TOLERANCE nats.
DECODE_KL_FACTOR = 1.25
DECODE_KL_TOLERANCE = 0.001


class Outcome(StrEnum):
    """The values are stored in receipts."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class BaselineKind(StrEnum):
    """What a candidate is compared with. The values are stored in receipts, and the SQL views match them."""

    CONTROL = "the control"
    ROUND_TO_NEAREST = "round-to-nearest"


@dataclass(frozen=True)
class Verdict:
    """An outcome with its reason.

    Attributes:
        more_tokens: The additional evaluation tokens that are likely to resolve an inconclusive outcome, if any are.
        ratio: The candidate's KL over the baseline's, or None if there was no baseline.
    """

    outcome: Outcome
    reason: str
    more_tokens: int | None
    ratio: Interval | None = None

    def to_dict(self) -> dict[str, Any]:
        """Serialize with the keys that receipts and reports use."""
        ratio_fields = self.ratio.to_fields("ratio", "ratio") if self.ratio else {}
        return {"verdict": self.outcome.value, "reason": self.reason, "more_tokens": self.more_tokens, **ratio_fields}


class Violation(NamedTuple):
    """A reason not to pass, with the factors by which the text must grow to resolve it as a pass or as a fail."""

    outcome: Outcome
    reason: str
    growth_to_pass: float = math.inf
    growth_to_fail: float = math.inf


def compute_confidence(analysis_index: int) -> float:
    """Return the two-sided confidence level of the intervals in analysis number `analysis_index`."""
    return 1 - 2 * compute_alpha_spending(analysis_index)


def _format_interval(interval: Interval, analysis_index: int, format_spec: str) -> str:
    percentage = 100 * compute_confidence(analysis_index)
    return f"({percentage:.4g}%: {interval.low:{format_spec}} to {interval.high:{format_spec}})"


def _check_interval(
    interval: Interval,
    description: str,
    pass_below: float,
    fail_above: float,
    analysis_index: int,
    limit_name: str = "ceiling",
) -> Iterator[Violation]:
    if interval.low > fail_above:
        suffix = "" if pass_below < fail_above else f", above the {limit_name} of {fail_above:g}"
        yield Violation(Outcome.FAIL, description + suffix)
    elif interval.high > pass_below:
        next_index = analysis_index + 1
        yield Violation(
            Outcome.INCONCLUSIVE,
            f"{description}; a pass needs all of that below {pass_below:g}",
            interval.estimate_sample_growth(pass_below, next_index) if interval.value < pass_below else math.inf,
            interval.estimate_sample_growth(fail_above, next_index) if interval.value > fail_above else math.inf,
        )


def _check_token_count(token_count: int, policy: Policy) -> Iterator[Violation]:
    if token_count < policy.min_positions:
        reason = f"{token_count:,} positions were scored, and the policy asks for {policy.min_positions:,}"
        yield Violation(Outcome.INCONCLUSIVE, reason, policy.min_positions / token_count)


def _check_sequence_count(evaluation: ExactEvaluation, policy: Policy) -> list[Violation]:
    lengths = evaluation.sequence_tokens
    if len(lengths) >= MIN_VERDICT_SEQUENCES:
        return []
    required_tokens = max(MIN_VERDICT_SEQUENCES * max(lengths), policy.min_positions)
    reason = (
        f"a verdict needs {MIN_VERDICT_SEQUENCES} sequences, and the text has {len(lengths)}: "
        f"at this length it needs {required_tokens:,} tokens, or else a shorter --context-length"
    )
    return [Violation(Outcome.INCONCLUSIVE, reason, required_tokens / evaluation.tokens)]


def _check_kl_ceiling(
    evaluation: ExactEvaluation, ceiling: float, analysis_index: int, per_domain: bool, limit_name: str = "ceiling"
) -> Iterator[Violation]:
    sums = np.array(evaluation.sequence_kl)
    lengths = np.array(evaluation.sequence_tokens)
    domains = group_by_domain(evaluation.sequence_domains) if per_domain else {}
    subsets = {f"KL on {name}": indices for name, indices in domains.items() if len(domains) > 1}
    subsets["KL"] = list(range(len(sums)))
    for label, indices in subsets.items():
        if len(indices) < MIN_INTERVAL_SEQUENCES:
            reason = f"{label} has no interval, which needs {MIN_INTERVAL_SEQUENCES} sequences"
            yield Violation(Outcome.INCONCLUSIVE, reason, MIN_INTERVAL_SEQUENCES / len(indices))
            continue
        mean = compute_ratio_interval(sums[indices], lengths[indices], analysis_index)
        description = f"{label} is {mean.value:.4g} {_format_interval(mean, analysis_index, '.4g')}"
        yield from _check_interval(mean, description, ceiling, ceiling, analysis_index, limit_name)


def _check_decode_kl(evaluation: ExactEvaluation, policy: Policy) -> Iterator[Violation]:
    if decode := evaluation.decode:
        description = (
            f"KL is {decode.kl_mean:.4g} in decoding, and {decode.prefill_kl_mean:.4g} in prefill on the same positions"
        )
        if decode.kl_mean > DECODE_KL_FACTOR * decode.prefill_kl_mean + DECODE_KL_TOLERANCE:
            yield Violation(Outcome.FAIL, description)
        elif decode.kl_mean > max(policy.kl_ceiling, decode.prefill_kl_mean):
            yield Violation(Outcome.INCONCLUSIVE, f"{description}; the ceiling is {policy.kl_ceiling:g}")


def _check_exact_limits(
    evaluation: ExactEvaluation, size: CheckpointSize, policy: Policy, analysis_index: int, per_domain: bool
) -> Iterator[Violation]:
    yield from _check_kl_ceiling(evaluation, policy.kl_ceiling, analysis_index, per_domain)
    yield from (Violation(Outcome.FAIL, reason) for reason in policy.find_violations(size, evaluation))
    yield from _check_token_count(evaluation.tokens, policy)
    yield from _check_decode_kl(evaluation, policy)


def _check_bounded_limits(
    evaluation: BoundedEvaluation, size: CheckpointSize, policy: Policy, per_domain: bool
) -> Iterator[Violation]:
    yield from _check_token_count(evaluation.tokens, policy)
    domains = evaluation.domains if per_domain else []
    subsets: dict[str, KlBounds] = {f"KL on {bounds.domain}": bounds for bounds in domains if len(domains) > 1}
    subsets["KL"] = evaluation
    ceiling = policy.kl_ceiling
    for label, bounds in subsets.items():
        if bounds.kl_upper > ceiling:
            yield Violation(
                Outcome.FAIL if bounds.kl_lower > ceiling else Outcome.INCONCLUSIVE,
                f"{label} is at least {bounds.kl_lower:.4g}, and its upper bound is above the ceiling of {ceiling:g}",
            )
    yield from (Violation(Outcome.FAIL, reason) for reason in policy.find_violations(size, None))
    if policy.limits_metrics:
        yield Violation(Outcome.INCONCLUSIVE, "bounds give only the mean, and the policy limits more than that")


def _check_task_limits(tasks: TaskEvaluation | None, policy: Policy) -> Iterator[Violation]:
    for is_certain, reason in find_task_violations(tasks, policy):
        yield Violation(Outcome.FAIL if is_certain else Outcome.INCONCLUSIVE, reason)


def _combine_violations(
    violations: Sequence[Violation], pass_reason: str, token_count: int, ratio: Interval | None = None
) -> Verdict:
    """The first fail decides, and otherwise the first inconclusive violation."""
    if not violations:
        return Verdict(Outcome.PASS, pass_reason, None, ratio)
    decisive = min(violations, key=lambda violation: violation.outcome != Outcome.FAIL)
    more_tokens = None
    if decisive.outcome == Outcome.INCONCLUSIVE:
        growth_to_pass = max(violation.growth_to_pass for violation in violations)
        growth = min(growth_to_pass, *(violation.growth_to_fail for violation in violations))
        if growth * token_count <= MAX_TOKEN_COUNT:
            more_tokens = max(math.ceil(round((growth - 1) * token_count, 6)), 1)
    return Verdict(decisive.outcome, decisive.reason, more_tokens, ratio)


def compute_kl_ratio(candidate: ExactEvaluation, baseline: ExactEvaluation, analysis_index: int = 1) -> Interval:
    """Estimate the KL of `candidate` over that of `baseline`. Both must have been scored on the same sequences."""
    return compute_ratio_interval(candidate.sequence_kl, baseline.sequence_kl, analysis_index)


def compute_verdict(
    candidate: ExactEvaluation,
    baseline: ExactEvaluation,
    baseline_kind: BaselineKind,
    size: CheckpointSize,
    policy: Policy,
    analysis_index: int = 1,
    *,
    released: ExactEvaluation | None = None,
    released_name: str = "the release",
    per_domain: bool = False,
    tasks: TaskEvaluation | None = None,
) -> Verdict:
    """Decide whether a candidate has a lower KL than its baseline, and meets the policy.

    Args:
        candidate: The candidate's evaluation.
        baseline: The baseline's evaluation, on the same sequences.
        baseline_kind: Names the baseline in the reason.
        size: The candidate's size.
        policy: The margin and the limits.
        analysis_index: Counts the texts that the candidate has been tested on. Later analyses have wider intervals.
        released: The evaluation that `policy.against_ceiling` refers to.
        released_name: Names it in the reason.
        per_domain: Whether each domain must meet `policy.kl_ceiling` separately, as a user's files must.
        tasks: The candidate's task results. Without them, a policy that limits tasks is never passed.
    """
    ratio = compute_kl_ratio(candidate, baseline, analysis_index)
    description = (
        f"KL is {ratio.value:.3f} times that of {baseline_kind} {_format_interval(ratio, analysis_index, '.3f')}"
    )
    if sample_violations := _check_sequence_count(candidate, policy):
        violations = sample_violations
    elif candidate.distinct_sequences < MIN_VERDICT_SEQUENCES:
        reason = f"the text repeats itself: a verdict needs {MIN_VERDICT_SEQUENCES} different sequences"
        violations = [Violation(Outcome.INCONCLUSIVE, reason)]
    elif np.array_equal(candidate.sequence_kl, baseline.sequence_kl):
        reason = f"it is the same as {baseline_kind}; a single rate is promoted with --rung"
        violations = [Violation(Outcome.INCONCLUSIVE, reason)]
    else:
        violations = list(_check_interval(ratio, description, 1 - policy.margin, 1, analysis_index))
        violations += _check_exact_limits(candidate, size, policy, analysis_index, per_domain)
        violations += _check_task_limits(tasks, policy)
        if released and (ceiling := policy.against_ceiling) is not None:
            against = compute_kl_ratio(candidate, released, analysis_index)
            interval_text = _format_interval(against, analysis_index, ".3f")
            reason = f"KL is {against.value:.3f} times that of {released_name} {interval_text}"
            violations += _check_interval(against, reason, ceiling, ceiling, analysis_index)
    return _combine_violations(violations, description, candidate.tokens, ratio)


def check_policy(
    evaluation: EvaluationResult,
    size: CheckpointSize,
    policy: Policy,
    *,
    per_domain: bool = False,
    tasks: TaskEvaluation | None = None,
) -> Verdict:
    """Check one evaluation against the policy's limits. There is no baseline, so a pass attests nothing.

    Args:
        evaluation: Exact metrics, or an endpoint's bounds.
        size: The checkpoint's size.
        policy: The limits.
        per_domain: Whether each domain must meet `policy.kl_ceiling` separately.
        tasks: Its task results.
    """
    if isinstance(evaluation, BoundedEvaluation):
        violations = list(_check_bounded_limits(evaluation, size, policy, per_domain))
    else:
        violations = _check_sequence_count(evaluation, policy)
        violations = violations or list(_check_exact_limits(evaluation, size, policy, 1, per_domain))
    violations += _check_task_limits(tasks, policy)
    return _combine_violations(violations, f"it keeps to the policy {policy.name}", evaluation.tokens)


def check_kl_target(evaluation: ExactEvaluation, target_kl: float, analysis_index: int, *, per_domain: bool) -> Verdict:
    """Check the KL of `evaluation` against `target_kl`, as against a ceiling. `compute_verdict` has the parameters."""
    violations = _check_sequence_count(evaluation, Policy())
    violations = violations or list(_check_kl_ceiling(evaluation, target_kl, analysis_index, per_domain, "target"))
    mean = compute_ratio_interval(evaluation.sequence_kl, evaluation.sequence_tokens, analysis_index)
    reason = (
        f"KL is {mean.value:.4g} {_format_interval(mean, analysis_index, '.4g')}, within the target of {target_kl:g}"
    )
    return _combine_violations(violations, reason, evaluation.tokens)


def compare_domains(candidate: ExactEvaluation, baseline: ExactEvaluation) -> list[dict[str, Any]]:
    """Build a report row for each domain: the KL of `candidate` with its interval, of `baseline`, and their ratio."""
    indices_by_domain = group_by_domain(candidate.sequence_domains)
    rows = []
    for domain, baseline_domain in zip(candidate.domains, baseline.domains, strict=True):
        indices = indices_by_domain[domain.domain]
        ratio = compute_ratio_interval(np.take(candidate.sequence_kl, indices), np.take(baseline.sequence_kl, indices))
        rows.append(
            {
                "text": domain.domain,
                **domain.model_dump(exclude={"domain", "sequences"}),
                "rival_kl_mean": baseline_domain.kl_mean,
                **ratio.to_fields("ratio", "ratio"),
            }
        )
    return rows
