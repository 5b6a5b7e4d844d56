"""The search for the fewest bytes that meet a KL, in a few probes. A probe is a plan that is encoded and served.

The allocator predicts KL as W(size) + F. W is due to the weights' error, and F is the floor that no size removes.
After each probe, the served KL is modelled as a * W^g + b * F, with a, b and g fitted to the probes under a prior.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

MAX_PROBE_COUNT = 3
KL_TOLERANCE = 0.06  # a probe within this fraction below the target ends the search. It is about 0.04 bits per weight
SIZE_TOLERANCE = 0.004  # so does a proposal within this fraction of a probe's size
SATURATION_RATIO = 1.02  # no plan is larger than the first whose predicted KL is within this multiple of the floor
# The means and standard deviations of log(a), log(b) and g. The allocator overpredicts the floor.
PRIOR_MEANS = np.array([0, -0.3, 1])
PRIOR_DEVIATIONS = np.array([0.5, 1, 0.07])
PROBE_DEVIATION = 0.025  # of log KL, from the encoder's seed noise
REFERENCE_KL = 0.03  # the W at which g has no effect
BF16_ENGINE_KL = 0.0015  # to add to the predictions for an engine that computes in BF16


class Probe(NamedTuple):
    """A plan's size, and the served KL that is compared with the target."""

    encoded_bytes: int
    kl: float


class SizeSearch:
    """Proposes sizes. The caller measures each proposal, and appends the result to `probes`.

    Args:
        encoded_bytes: The sizes from `Allocator.trace_curve`, in ascending order.
        predicted_kl: The predicted KL at each.
        target_kl: The KL to meet.
    """

    def __init__(self, encoded_bytes: Sequence[int], predicted_kl: Sequence[float], target_kl: float) -> None:
        self.target_kl = target_kl
        self.probes: list[Probe] = []
        kls = np.minimum.accumulate(np.maximum(predicted_kl, np.finfo(float).tiny))
        self._floor_kl = kls.min()
        point_count = 1 + int(np.argmax(kls <= SATURATION_RATIO * self._floor_kl))
        self._sizes = np.array(encoded_bytes[:point_count])
        self._log_kls = np.log(kls[:point_count])

    @property
    def is_saturated(self) -> bool:
        """Whether a probe has the largest size that the search would propose."""
        return any(probe.encoded_bytes >= (1 - SIZE_TOLERANCE) * self._sizes[-1] for probe in self.probes)

    def _predict_log_kl(self, parameters: NDArray[np.float64], sizes: Sequence[float]) -> NDArray[np.float64]:
        log_weight_scale, log_floor_scale, exponent = parameters
        weight_kl = np.maximum(np.exp(np.interp(sizes, self._sizes, self._log_kls)) - self._floor_kl, 1e-30)
        log_weight_kl = log_weight_scale + math.log(REFERENCE_KL) + exponent * np.log(weight_kl / REFERENCE_KL)
        return np.asarray(np.logaddexp(log_weight_kl, log_floor_scale + math.log(self._floor_kl)))

    def _fit_parameters(self) -> NDArray[np.float64]:
        sizes = [probe.encoded_bytes for probe in self.probes]
        log_kls = np.log([probe.kl for probe in self.probes])

        def compute_residuals(parameters: NDArray[np.float64]) -> NDArray[np.float64]:
            errors = (self._predict_log_kl(parameters, sizes) - log_kls) / PROBE_DEVIATION
            return np.concatenate([errors, (parameters - PRIOR_MEANS) / PRIOR_DEVIATIONS])

        return np.asarray(least_squares(compute_residuals, PRIOR_MEANS).x)

    def select_probe(self) -> int:
        """Return the index of the smallest probe that meets the target, or else of the one with the lowest KL."""
        keys = [(max(probe.kl, self.target_kl), probe.encoded_bytes) for probe in self.probes]
        return keys.index(min(keys))

    def propose_size(self) -> int | None:
        """Return the encoded bytes of the next probe, or None if the search has ended."""
        best = self.probes[self.select_probe()] if self.probes else Probe(0, math.inf)
        is_met = best.kl <= self.target_kl
        if len(self.probes) == MAX_PROBE_COUNT or (is_met and best.kl >= (1 - KL_TOLERANCE) * self.target_kl):
            return None
        # Aim at the middle of the tolerance. If only the last probe can still meet the target, aim lower.
        is_last_attempt = len(self.probes) == MAX_PROBE_COUNT - 1 and not is_met
        aim_kl = self.target_kl * (1 - KL_TOLERANCE * (1.25 if is_last_attempt else 0.5))
        log_kls = self._predict_log_kl(self._fit_parameters(), self._sizes.tolist())
        size = round(float(np.interp(-math.log(aim_kl), -log_kls, self._sizes)))
        if is_met and size >= best.encoded_bytes:
            return None
        return None if any(abs(size - probe.encoded_bytes) <= SIZE_TOLERANCE * size for probe in self.probes) else size
