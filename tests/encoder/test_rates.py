"""Rate allocation within one unit."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tessera.encoder.codebook import get_distortions
from tessera.encoder.rates import RateDistortionCurve, compute_loss_factors
from tessera.format.rungs import BF16, FP8


@given(st.lists(st.floats(1e-3, 1e3), min_size=3, max_size=3), st.integers(6, 30))
def test_allocation_is_within_1_percent_of_exhaustive_search(costs, rate_sum):
    distortions = {rate: distortion for rate, distortion in get_distortions(BF16, 8).items() if rate <= 10}
    loss_factors = compute_loss_factors(distortions)
    costs = np.array(costs)
    rates, kl = RateDistortionCurve(costs, distortions).allocate_rates(rate_sum)
    allocations = (list(choice) for choice in itertools.product(distortions, repeat=3) if sum(choice) == rate_sum)
    min_kl = min(costs @ loss_factors[allocation] for allocation in allocations)
    assert rates.sum() == rate_sum
    assert kl == pytest.approx(costs @ loss_factors[rates])
    assert kl <= 1.01 * min_kl


def test_cells_of_equal_cost_get_evenly_spread_rates():
    rates, _ = RateDistortionCurve(np.ones((8, 32)), get_distortions(FP8, 8)).allocate_rates(8 * 32 * 33 // 4)
    assert set(rates.ravel()) == {8, 9}
    assert np.ptp(rates.sum(1)) <= 2
