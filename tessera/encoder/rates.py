"""Allocate a total of half bits to cells by reverse water-filling: each bit goes where it reduces KL the most."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def compute_loss_factors(distortions: Mapping[int, float]) -> NDArray[np.float64]:
    """Return d / (1 - d), indexed by rate, for each d in `distortions`.

    LDLQ feeds each error into later targets, where a fraction d of it is lost again. The series sums to d / (1 - d).
    """
    factors = np.zeros(max(distortions) + 1)
    for rate, distortion in distortions.items():
        factors[rate] = distortion / (1 - distortion)
    return factors


class RateDistortionCurve:
    """Predicted KL as a function of the total rate, for a set of cells.

    At a Lagrange multiplier lambda, each cell takes the rate that minimizes cost * d / (1 - d) + lambda * rate.
    An increment is the step from one available rate to the next. With cells sorted by cost, an allocation is described
    by its thresholds: for each increment, the number of cells that do not take it, which are always the first ones.

    Args:
        costs: Each cell's KL per unit of mean squared error, in any shape.
        distortions: The mean squared error d at each available rate.
    """

    def __init__(self, costs: NDArray[np.float64], distortions: Mapping[int, float]) -> None:
        self.shape = costs.shape
        self.cell_count = costs.size
        self.rates = np.array(sorted(distortions))
        self.increments = np.diff(self.rates)
        self.loss_factors = compute_loss_factors(distortions)[self.rates]

        # The loss reduction per half bit of each increment. Once a grid saturates, the measured values are noise, but
        # they must still be strictly decreasing.
        gains = np.minimum.accumulate(np.maximum(-np.diff(self.loss_factors) / self.increments, 1e-12))
        self.log_gains = np.log(gains) - 1e-3 * np.arange(len(gains))

        # A low-discrepancy sequence breaks ties, so that higher rates are spread evenly over cells of equal cost.
        tie_breakers = 1e-6 * (np.arange(costs.size) * INVERSE_GOLDEN_RATIO % 1)
        log_sensitivities = np.log(np.maximum(costs.ravel(), 1e-200)) + tie_breakers
        self.order = np.argsort(log_sensitivities, kind="stable")
        self.log_sensitivities = log_sensitivities[self.order]
        self.cumulative_costs = np.r_[0, costs.ravel()[self.order].cumsum()]

    @property
    def total_cost(self) -> float:
        """The sum of the cells' costs."""
        return float(self.cumulative_costs[-1])

    @property
    def log_lambda_range(self) -> tuple[float, float]:
        """A log(lambda) at which every cell has the highest rate, and one at which every cell has the lowest."""
        return self.log_sensitivities[0] + self.log_gains[-1] - 1, self.log_sensitivities[-1] + self.log_gains[0] + 1

    def _find_thresholds(self, log_lambda: float) -> NDArray[np.intp]:
        return np.asarray(np.searchsorted(self.log_sensitivities, log_lambda - self.log_gains))

    def _compute_rate_sum(self, thresholds: NDArray[np.intp]) -> int:
        return int(self.rates[-1] * self.cell_count - thresholds @ self.increments)

    def _compute_kl(self, thresholds: NDArray[np.intp]) -> float:
        return float(np.diff(self.cumulative_costs[[0, *thresholds, self.cell_count]]) @ self.loss_factors)

    def evaluate_lambda(self, log_lambda: float) -> tuple[int, float]:
        """Return the sum of the rates and the predicted KL, when one cell's half bit costs exp(log_lambda) of KL."""
        thresholds = self._find_thresholds(log_lambda)
        return self._compute_rate_sum(thresholds), self._compute_kl(thresholds)

    def allocate_rates(self, rate_sum: int) -> tuple[NDArray[np.uint8], float]:
        """Choose rates that add up to `rate_sum`, or to the nearest reachable sum below it.

        Returns:
            The rates, in the shape of the costs, and their predicted KL.
        """

        def is_within_budget(log_lambda: float) -> bool:
            return self._compute_rate_sum(self._find_thresholds(log_lambda)) <= rate_sum

        thresholds = self._find_thresholds(bisect_threshold(is_within_budget, *self.log_lambda_range))
        # Spend the remainder greedily, one cell's increment at a time.
        while True:
            has_eligible_cell = thresholds > np.r_[0, thresholds[:-1]]
            is_affordable = self.increments <= rate_sum - self._compute_rate_sum(thresholds)
            candidates = np.flatnonzero(has_eligible_cell & is_affordable)
            if not len(candidates):
                break
            log_benefits = self.log_sensitivities[thresholds[candidates] - 1] + self.log_gains[candidates]
            thresholds[candidates[np.argmax(log_benefits)]] -= 1

        rates = np.empty(self.cell_count, np.uint8)
        rates[self.order] = np.repeat(self.rates, np.diff(np.r_[0, thresholds, self.cell_count]))
        return rates.reshape(self.shape), self._compute_kl(thresholds)


def bisect_threshold(predicate: Callable[[float], bool], low: float, high: float) -> float:
    """Return the least value from `low` to `high`, within 1e-10, at which the monotonic `predicate` becomes True."""
    while high - low > 1e-10:
        middle = (low + high) / 2
        if predicate(middle):
            high = middle
        else:
            low = middle
    return high
