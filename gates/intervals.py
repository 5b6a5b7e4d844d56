"""Confidence intervals over sequences. Tokens within a sequence are correlated, so they never count as samples."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

MIN_VERDICT_SEQUENCES = 16
MIN_INTERVAL_SEQUENCES = 3  # with fewer, the interval is unbounded
MIN_SEQUENCE_KL = 1e-12  # a floor, so that two lossless checkpoints have a ratio of 1
STATISTICAL_POWER = 0.8  # the probability that the sample size from `estimate_sample_growth` suffices


def compute_alpha_spending(analysis_index: int) -> float:
    """Return the one-sided error probability of a sequential test's analysis number `analysis_index`, from 1.

    The first analysis spends 2.5%, and all later ones together 0.2%.
    """
    return 0.025 if analysis_index == 1 else 0.002 / (analysis_index * (analysis_index - 1))


class Interval(NamedTuple):
    """A point estimate with its confidence interval."""

    value: float
    low: float
    high: float
    log_standard_error: float

    def to_fields(self, value_name: str, prefix: str) -> dict[str, Any]:
        """Serialize as `value_name`, `{prefix}_low` and `{prefix}_high`. An unbounded interval has None for both."""
        is_bounded = math.isfinite(self.high)
        return {
            value_name: self.value,
            f"{prefix}_low": self.low if is_bounded else None,
            f"{prefix}_high": self.high if is_bounded else None,
        }

    def estimate_sample_growth(self, threshold: float, analysis_index: int) -> float:
        """Return the factor by which the text must grow for the interval to exclude `threshold` in that analysis."""
        log_distance = abs(math.log(self.value / threshold)) if threshold else math.inf
        if not log_distance:
            return math.inf
        z_score = ndtri(STATISTICAL_POWER) - ndtri(compute_alpha_spending(analysis_index))
        return float((z_score * self.log_standard_error / log_distance) ** 2)


def compute_ratio_interval(numerators: ArrayLike, denominators: ArrayLike, analysis_index: int = 1) -> Interval:
    """Estimate sum(numerators) / sum(denominators), with Student's t on the jackknife of its logarithm.

    Args:
        numerators: One value for each sequence.
        denominators: The paired values. With token counts, the ratio is a mean per token.
        analysis_index: The analysis of the sequential test. The first has 95% confidence.
    """
    numerators = np.maximum(numerators, MIN_SEQUENCE_KL)
    denominators = np.maximum(denominators, MIN_SEQUENCE_KL)
    ratio = numerators.sum() / denominators.sum()
    sequence_count = len(numerators)
    if sequence_count < MIN_INTERVAL_SEQUENCES:
        return Interval(float(ratio), 0, math.inf, math.inf)
    leave_one_out = np.log(
        np.maximum(numerators.sum() - numerators, MIN_SEQUENCE_KL)
        / np.maximum(denominators.sum() - denominators, MIN_SEQUENCE_KL)
    )
    standard_error = np.sqrt((sequence_count - 1) * leave_one_out.var())
    factor = np.exp(stdtrit(sequence_count - 1, 1 - compute_alpha_spending(analysis_index)) * standard_error)
    return Interval(float(ratio), float(ratio / factor), float(ratio * factor), float(standard_error))
