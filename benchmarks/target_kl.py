"""Replay the search of `promote --target-kl` on the measured KL of SmolLM2-135M, and print a table of its results.

curves.jsonl has the `curve` stage's output for each family, with the CPU's defaults. The served KL at any size is that
prediction, times the ratio of quality.jsonl's measurements to it, interpolated. Each probe adds seed noise.
The confirmation is replayed on texts that are resampled from the sequences of reseed.jsonl.
"""

import json
from pathlib import Path

import numpy as np

from tessera.allocator.search import BF16_ENGINE_KL, Probe, SizeSearch
from tessera.gates.intervals import compute_ratio_interval
from tessera.gates.results import ExactEvaluation
from tessera.gates.target import predict_upper_bound

DIRECTORY = Path(__file__).parent
SEED_NOISE = 0.021  # the relative standard deviation that reseed.py measured
TRIAL_COUNT = 200
CONFIRMATION_TRIAL_COUNT = 1000  # for each seed
MIN_FLOOR_MULTIPLE = 1.25  # of the lowest target to the family's lowest KL
MAX_TARGET_KL = 0.25
# The family, a factor on the measured KL, and an added KL. 0.64 is the GPU's `best` effort in targets.jsonl, 2 is text
# unlike the calibration text, and 0.002 is the most that vLLM's BF16 added.
CASES = [
    ("bf16", 1, 0),
    ("fp8", 1, 0),
    ("nvfp4", 1, 0),
    ("bf16", 0.64, 0.002),
    ("fp8", 0.64, 0.002),
    ("bf16", 2, 0),
    ("fp8", 2, 0),
]


def read_rows(filename):
    return [json.loads(line) for line in (DIRECTORY / filename).read_text().splitlines()]


def interpolate_served_kl(curve):
    """Return the served KL at each size of `curve`, a row of curves.jsonl."""
    rows = [row for row in read_rows("quality.jsonl") if row["case"].startswith(f"{curve['family']}:")]
    log_predicted = np.log(curve["predicted_kl"])
    sizes = [row["bits_per_weight"] * curve["weights"] / 8 for row in rows]
    log_predicted_rows = np.interp(sizes, curve["encoded_bytes"], log_predicted)
    log_ratios = np.log([row["standard"][0] for row in rows]) - log_predicted_rows
    return np.exp(log_predicted + np.interp(-log_predicted, -log_predicted_rows, log_ratios))


def replay_search(curve, served_kl, target_kl, generator):
    """Return the number of probes, whether one met `target_kl`, and its size over the smallest size that does."""
    sizes = curve["encoded_bytes"]
    search = SizeSearch(sizes, curve["predicted_kl"], target_kl)
    while (size := search.propose_size()) is not None:
        log_kl = np.interp(size, sizes, np.log(served_kl)) + generator.normal(0, SEED_NOISE)
        search.probes.append(Probe(size, np.exp(log_kl)))
    selected = search.probes[search.select_probe()]
    optimal_size = np.interp(-np.log(target_kl), -np.log(served_kl), sizes)
    return len(search.probes), selected.kl <= target_kl, selected.encoded_bytes / optimal_size


def replay_confirmation(row, generator):
    """Return whether a probe of `row`, from reseed.jsonl, is confirmed if its KL with headroom equals the target."""
    sequences = np.array([row["sequence_kl"], row["sequence_tokens"]])
    search, confirmation = (
        compute_ratio_interval(*generator.choice(sequences, sequences.shape[1], axis=1)) for _ in range(2)
    )
    evaluation = ExactEvaluation.model_construct(kl_mean=search.value, kl_high=search.high)
    return confirmation.high <= predict_upper_bound(evaluation, per_domain=False)


if __name__ == "__main__":
    curves = {row["family"]: row for row in read_rows("curves.jsonl")}
    generator = np.random.default_rng(0)
    print(
        "| Family | Served KL | Targets | Probes | Met | Excess bytes: median, 95th percentile |\n" + "|---" * 6 + "|"
    )
    for family, factor, added_kl in CASES:
        served_kl = factor * interpolate_served_kl(curves[family]) + added_kl
        min_target_kl = max(MIN_FLOOR_MULTIPLE * served_kl.min(), 0.001)
        targets = np.geomspace(min_target_kl, MAX_TARGET_KL, TRIAL_COUNT)
        curve = dict(curves[family])
        curve["predicted_kl"] = np.add(curve["predicted_kl"], BF16_ENGINE_KL if added_kl else 0)
        results = [replay_search(curve, served_kl, target_kl, generator) for target_kl in targets]
        probe_counts, is_met, size_ratios = map(np.array, zip(*results, strict=True))
        median, percentile = np.quantile(size_ratios[is_met] - 1, [0.5, 0.95])
        print(
            f"| `{family}` | x {factor} + {added_kl} | {min_target_kl:.2g} to {MAX_TARGET_KL} | "
            f"{probe_counts.mean():.1f} | {is_met.mean():.1%} | {median:.1%}, {percentile:.1%} |"
        )
    rows = read_rows("reseed.jsonl") * CONFIRMATION_TRIAL_COUNT
    print(f"\nConfirmed: {np.mean([replay_confirmation(row, generator) for row in rows]):.1%}")
