import numpy as np

from tessera.gates.intervals import compute_ratio_interval


def test_the_interval_covers_the_true_ratio_19_times_in_20():
    generator = np.random.default_rng(0)
    covered_count = 0
    for _ in range(2000):
        difficulty = generator.lognormal(0, 0.4, 16)
        interval = compute_ratio_interval(
            0.9 * difficulty * generator.gamma(50, size=16), difficulty * generator.gamma(50, size=16)
        )
        covered_count += interval.low < 0.9 < interval.high
    assert 0.935 < covered_count / 2000 < 0.965
