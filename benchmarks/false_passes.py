"""How often the gate passes a plan that is only as good as its control.

Two such encodes differ by the text's sampling noise, which the confidence interval covers, and by seed variance, which
the margin must cover. This estimates both from reseed.jsonl, gates those encodes against each other, and simulates
many more.
"""

import argparse
import json
from collections import Counter
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tessera.gates.policy import CheckpointSize, Policy
from tessera.gates.results import ExactEvaluation
from tessera.gates.verdict import BaselineKind, Outcome, compute_verdict

SEQUENCE_LENGTH = 256
SEQUENCE_COUNTS = [16, 32, 128, 512, 2048, 16384]
DEFAULT_POLICY = Policy()
CHECKPOINT_SIZE = CheckpointSize(file_bytes=0, memory_bytes=0)  # within any policy's ceilings


class Variation(NamedTuple):
    """A model of a sequence's KL: its mean, times a factor for the seed, times (1 + a residual).

    Attributes:
        sequence_means: [sequence_count], each sequence's KL averaged over the seeds.
        residuals: [seed_count * sequence_count], relative errors, corrected for the degrees of freedom.
        seed_deviation: The relative standard deviation of an encode's KL that is due to its seed alone.
        total_deviation: The same, including the text's sampling noise.
    """

    sequence_means: np.ndarray
    residuals: np.ndarray
    seed_deviation: float
    total_deviation: float


def load_reseeded_sums():
    """Return the KL summed over each sequence in reseed.jsonl, as [seed_count, sequence_count]."""
    lines = Path(__file__).with_name("reseed.jsonl").read_text().splitlines()
    return np.array([json.loads(line)["sequence_kl"] for line in lines])


def estimate_variation(sums):
    """Fit a Variation to `sums` [seed_count, sequence_count]."""
    seed_count, sequence_count = sums.shape
    sequence_means = sums.mean(0)
    seed_factors = sums.sum(1) / sums.sum(1).mean()
    correction = np.sqrt(seed_count / (seed_count - 1) * sequence_count / (sequence_count - 1))
    residuals = (sums / sequence_means / seed_factors[:, None] - 1) * correction
    text_variance = np.square(residuals * sequence_means / sequence_means.sum()).sum() / seed_count
    seed_variance = max(seed_factors.var(ddof=1) - text_variance, 0)
    return Variation(sequence_means, residuals.flatten(), seed_variance**0.5, seed_factors.std(ddof=1))


def build_evaluation(sequence_kl):
    """Return an unvalidated evaluation of `sequence_kl`, with only the fields that a verdict on mean KL reads."""
    sequence_count = len(sequence_kl)
    return ExactEvaluation.model_construct(
        sequence_kl=sequence_kl,
        sequence_tokens=np.full(sequence_count, SEQUENCE_LENGTH),
        distinct_sequences=sequence_count,
        tokens=sequence_count * SEQUENCE_LENGTH,
    )


def compute_outcome(plan_kl, control_kl, policy, analysis_index=1):
    """Return the gate's outcome under `policy`, for the per-sequence sums `plan_kl` and `control_kl`."""
    plan = build_evaluation(plan_kl)
    control = build_evaluation(control_kl)
    return compute_verdict(plan, control, BaselineKind.CONTROL, CHECKPOINT_SIZE, policy, analysis_index).outcome


def simulate_false_passes(variation, sequence_counts, trial_count, policy=DEFAULT_POLICY):
    """Return the fraction of trials that have passed by each analysis. A trial continues until it passes.

    Args:
        variation: The distribution of both the plan's KL and the control's.
        sequence_counts: The length of the text in each analysis, in increasing order.
        trial_count: The number of pairs of a plan and a control.
        policy: The gate's policy.
    """
    generator = np.random.default_rng(0)
    pass_counts = np.zeros(len(sequence_counts))
    max_count = sequence_counts[-1]
    for _ in range(trial_count):
        seed_factors = generator.lognormal(0, variation.seed_deviation, (2, 1))
        residuals = generator.choice(variation.residuals, (2, max_count))
        plan_kl, control_kl = generator.choice(variation.sequence_means, max_count) * seed_factors * (1 + residuals)
        for analysis_index, count in enumerate(sequence_counts, 1):
            if compute_outcome(plan_kl[:count], control_kl[:count], policy, analysis_index) == Outcome.PASS:
                pass_counts[analysis_index - 1 :] += 1
                break
    return pass_counts / trial_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000)
    trial_count = parser.parse_args().trials
    sums = load_reseeded_sums()
    measured = estimate_variation(sums)
    outcomes = Counter(compute_outcome(plan, control, DEFAULT_POLICY).value for plan, control in permutations(sums, 2))
    deviations = f"total deviation {measured.total_deviation:.1%}, seed noise {measured.seed_deviation:.1%}"
    print(f"{deviations}; each encode against each other: {outcomes}")
    for seed_deviation in (0, measured.seed_deviation, 1.25 * measured.seed_deviation):
        variation = measured._replace(seed_deviation=seed_deviation)
        single_rates = ", ".join(
            f"{count * SEQUENCE_LENGTH:,} tokens {simulate_false_passes(variation, [count], trial_count)[0]:.2%}"
            for count in SEQUENCE_COUNTS
        )
        sequential_rate = simulate_false_passes(variation, SEQUENCE_COUNTS, trial_count)[-1]
        print(f"seed noise {seed_deviation:.1%}: {single_rates}; all in turn {sequential_rate:.2%}", flush=True)
