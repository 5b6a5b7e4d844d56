"""The statistics of `promote --target-kl`: the headroom that a confirmation needs, and the run's verdict."""

from tessera.gates.results import ExactEvaluation, MeanKl
from tessera.gates.verdict import Outcome, Verdict

# In half-widths of the 95% interval on log KL: 1 for the confirmation's own interval, and the rest for the difference
# between two texts. Normal errors would need 1.9 for 90% power, but the KL of sequences is skewed.
HEADROOM_HALF_WIDTHS = 2.5
OUTCOMES_BY_SEVERITY = (Outcome.FAIL, Outcome.INCONCLUSIVE, Outcome.PASS)


def predict_upper_bound(evaluation: ExactEvaluation, *, per_domain: bool) -> float:
    """Return a KL that the whole interval on another text of this size is below, with a probability of 0.9.

    Args:
        evaluation: The measurement on the search text.
        per_domain: Whether each domain must meet the target separately. The highest bound is then returned.
    """
    estimates: list[MeanKl] = [evaluation, *(evaluation.domains if per_domain else [])]
    return max(
        row.kl_mean * (row.kl_high / row.kl_mean) ** HEADROOM_HALF_WIDTHS if row.kl_high else row.kl_mean
        for row in estimates
    )


def combine_verdicts(confirmation: Verdict, gate: Verdict) -> Verdict:
    """Return the worse of the two verdicts. If both are inconclusive, `more_tokens` must resolve both."""
    if confirmation.outcome != gate.outcome:
        return min(confirmation, gate, key=lambda verdict: OUTCOMES_BY_SEVERITY.index(verdict.outcome))
    token_counts = [confirmation.more_tokens or 0, gate.more_tokens or 0]
    more_tokens = max(token_counts) if all(token_counts) else None
    return Verdict(gate.outcome, f"{confirmation.reason}; {gate.reason}", more_tokens)
