"""Lagrangian rate allocation: with one lambda for the model, each module minimizes predicted KL + lambda * size."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from tessera.allocator.budget import Budget
from tessera.encoder.codebook import get_distortions
from tessera.encoder.rates import RateDistortionCurve, bisect_threshold
from tessera.encoder.sensitivity import Sensitivity
from tessera.format.accountant import compute_encoded_bytes, compute_held_bytes
from tessera.format.inventory import EMBEDDING, Inventory
from tessera.format.plans import Assignment
from tessera.format.rungs import Family, Rung
from tessera.kernels.code import CELL_WORDS, Grid

HALF_BIT_BYTES = 4 * CELL_WORDS  # the size of one half bit per weight in one cell
HALF_BIT_Q256 = 128  # a rung's q256 is in 1/256 bit per weight

# By recipe, the relative squared error of quantizing Gaussian activations. That of INT8 grows with a token's outliers,
# so it is E4M3's times the ratio of their measured KL on SmolLM2.
ACTIVATION_NOISE: dict[str, dict[Grid, float]] = {
    "default": {"e2m1": 6.9e-3, "e4m3": 7.0e-4, "int8": 1.0e-4, "bf16": 2.8e-6},
    "plain": {"e2m1": 9.0e-3, "e4m3": 7.0e-4, "int8": 3.4e-3, "bf16": 2.8e-6},
}
# A grid counts as saturated at a rate whose distortion is below this multiple of its minimum.
SATURATION_RATIO = 1.25
# A plan gives up at most this fraction of its bytes to match a uniform rung, so that its control attests that rung.
MAX_SNAP_FRACTION = 0.002
# Extends the search for log(lambda) beyond the curves' range, where the choice of family can still change.
LOG_LAMBDA_MARGIN = 20
# Adjacent points of `trace_curve` differ by at most this many bits per weight, unless they do by less in log(lambda).
CURVE_STEP_BITS = 0.25
MIN_LOG_LAMBDA_STEP = 0.05


class _Solution(NamedTuple):
    """The optimum at one lambda, for a module or a model.

    Attributes:
        plan: Each unit's rung, with its q256 rounded down.
        deficits: The fraction that rounding took from each unit's q256.
        predicted_kl: The KL before that rounding.
    """

    plan: dict[str, Rung]
    deficits: dict[str, float]
    predicted_kl: float


class Allocator:
    """Chooses a family for each runtime module and a rate for each of its units.

    Args:
        inventory: The model's matrices.
        sensitivities: By name, the units to plan.
        families: The families to choose among.
        state_bits: The recipe's trellis size, which determines the codes' distortions.
    """

    def __init__(
        self,
        inventory: Inventory,
        sensitivities: Mapping[str, Sensitivity],
        families: Sequence[Family],
        state_bits: int,
    ) -> None:
        self.inventory = inventory
        self.sensitivities = sensitivities
        self.families = families
        self.modules = inventory.partition_by_module(sensitivities)
        self.distortions = {family: get_distortions(family, state_bits) for family in families}
        self.curves = {
            (name, family): RateDistortionCurve(sensitivity.cell_costs, self.distortions[family])
            for name, sensitivity in sensitivities.items()
            for family in families
        }

    def _compute_rate_sum(self, name: str, rung: Rung) -> int:
        matrix = self.inventory.matrices[name]
        return rung.compute_rate_sum(matrix.rows, matrix.columns)

    def _predict_activation_kl(self, name: str, family: Family) -> float:
        if self.inventory.matrices[name].role == EMBEDDING:  # a lookup quantizes no activations
            return 0
        return self.sensitivities[name].input_cost * ACTIVATION_NOISE[family.recipe][family.grid]

    def _predict_unit_kl(self, name: str, rung: Rung) -> float:
        _, weight_kl = self.curves[name, rung.family].allocate_rates(self._compute_rate_sum(name, rung))
        return weight_kl + self._predict_activation_kl(name, rung.family)

    def predict_kl(self, assignment: Assignment) -> float:
        """Return the second-order estimate of the KL of `assignment`. It counts the damping as part of the Hessian."""
        return sum(self._predict_unit_kl(name, rung) for name, rung in assignment.items())

    def _evaluate_family(
        self, members: Sequence[str], family: Family, log_lambda: float, is_resident: bool
    ) -> tuple[float, _Solution]:
        """Return the Lagrangian of the module with the units `members` in `family`, and its solution."""
        distortions = self.distortions[family]
        # Resident memory does not depend on the rate, so take the lowest rate at which the grid saturates.
        max_distortion = SATURATION_RATIO * min(distortions.values())
        saturated_rate = min(rate for rate, distortion in distortions.items() if distortion < max_distortion)

        module_kl = 0.0
        q256_by_name: dict[str, float] = {}
        for name in members:
            curve = self.curves[name, family]
            rate_sum, weight_kl = curve.evaluate_lambda(log_lambda)
            if is_resident:
                q256_by_name[name] = HALF_BIT_Q256 * saturated_rate
            else:
                q256_by_name[name] = max(HALF_BIT_Q256 * rate_sum / curve.cell_count, family.min_q256)
            if is_resident or q256_by_name[name] == family.min_q256:
                weight_kl = curve.total_cost * distortions[int(q256_by_name[name]) // HALF_BIT_Q256]
            module_kl += weight_kl + self._predict_activation_kl(name, family)

        rungs = {name: Rung(family, int(q256)) for name, q256 in q256_by_name.items()}
        if is_resident:
            byte_count = sum(compute_held_bytes(self.inventory, rungs, "resident").values())
        else:
            byte_count = compute_encoded_bytes(self.inventory, rungs)
        deficits = {name: q256 % 1 for name, q256 in q256_by_name.items()}
        return module_kl + math.exp(log_lambda) * byte_count / HALF_BIT_BYTES, _Solution(rungs, deficits, module_kl)

    def _plan_at_lambda(self, log_lambda: float, is_resident: bool) -> _Solution:
        plan: dict[str, Rung] = {}
        deficits: dict[str, float] = {}
        predicted_kl = 0.0
        for members in self.modules.values():
            options = (self._evaluate_family(members, family, log_lambda, is_resident) for family in self.families)
            _, best = min(options, key=lambda option: option[0])
            plan |= best.plan
            deficits |= best.deficits
            predicted_kl += best.predicted_kl
        return _Solution(plan, deficits, predicted_kl)

    @property
    def _log_lambda_range(self) -> tuple[float, float]:
        lows, highs = zip(*(curve.log_lambda_range for curve in self.curves.values()), strict=True)
        return min(lows) - LOG_LAMBDA_MARGIN, max(highs) + LOG_LAMBDA_MARGIN

    def trace_curve(self) -> list[tuple[int, float]]:
        """Return the encoded bytes and the predicted KL of optimal plans, from the smallest plan to the largest."""
        max_step_bytes = CURVE_STEP_BITS * self.inventory.count_weights(self.sensitivities) / 8

        @cache
        def compute_point(log_lambda: float) -> tuple[int, float]:
            plan, _, predicted_kl = self._plan_at_lambda(log_lambda, is_resident=False)
            return compute_encoded_bytes(self.inventory, plan), predicted_kl

        def subdivide_range(low: float, high: float) -> set[tuple[int, float]]:
            if compute_point(low)[0] - compute_point(high)[0] <= max_step_bytes or high - low < MIN_LOG_LAMBDA_STEP:
                return {compute_point(low), compute_point(high)}
            return subdivide_range(low, (low + high) / 2) | subdivide_range((low + high) / 2, high)

        return sorted(subdivide_range(*self._log_lambda_range))

    def _distribute_remainder(
        self, plan: Assignment, deficits: Mapping[str, float], remaining_bytes: int
    ) -> dict[str, Rung]:
        """Return `plan` with up to `remaining_bytes` spent on higher rungs, for the largest `deficits` first."""
        result = dict(plan)
        heap = sorted((-deficits[name], name) for name in plan)
        while heap:
            surplus, name = heapq.heappop(heap)
            rung = result[name]
            rate_sum = self._compute_rate_sum(name, rung)
            higher_rungs = (Rung(rung.family, q256) for q256 in range(rung.q256 + 1, rung.family.q256_range.stop))
            next_rung = next(
                (higher for higher in higher_rungs if self._compute_rate_sum(name, higher) > rate_sum), None
            )
            if next_rung is None:
                continue
            added_bytes = (self._compute_rate_sum(name, next_rung) - rate_sum) * HALF_BIT_BYTES
            if added_bytes <= remaining_bytes:
                heapq.heappush(heap, (surplus + next_rung.q256 - rung.q256, name))
                result[name] = next_rung
                remaining_bytes -= added_bytes
        return result

    def _fill_budget(self, budget: Budget) -> dict[str, Rung]:
        """Bisect for the least lambda whose plan fits `budget`, and then spend the bytes that remain."""
        is_resident = budget.figure == "resident_bytes"

        def compute_remaining_bytes(plan: Assignment) -> int:
            return budget.limit - budget.compute_spent_bytes(self.inventory, plan)

        def is_within_budget(log_lambda: float) -> bool:
            return compute_remaining_bytes(self._plan_at_lambda(log_lambda, is_resident).plan) >= 0

        log_lambda = bisect_threshold(is_within_budget, *self._log_lambda_range)
        plan, deficits, _ = self._plan_at_lambda(log_lambda, is_resident)

        # A file's header grows a little with its tensors, so distributing the whole remainder can exceed the budget.
        remaining_bytes = 0 if is_resident else compute_remaining_bytes(plan)
        while remaining_bytes > 0:
            filled_plan = self._distribute_remainder(plan, deficits, remaining_bytes)
            excess_bytes = -compute_remaining_bytes(filled_plan)
            if excess_bytes <= 0:
                return filled_plan
            remaining_bytes -= max(excess_bytes, HALF_BIT_BYTES)
        return plan

    def _snap_to_uniform_size(self, plan: dict[str, Rung], family: Family, budget: Budget) -> dict[str, Rung]:
        """Plan again at the size of the next smaller uniform rung of `family`, if that is within MAX_SNAP_FRACTION."""

        def compute_uniform_bytes(q256: int) -> int:
            return compute_encoded_bytes(self.inventory, dict.fromkeys(plan, Rung(family, q256)))

        plan_bytes = compute_encoded_bytes(self.inventory, plan)
        index = bisect_right(family.q256_range, plan_bytes, key=compute_uniform_bytes) - 1
        uniform_bytes = compute_uniform_bytes(family.q256_range[index])
        if 0 < plan_bytes - uniform_bytes <= MAX_SNAP_FRACTION * plan_bytes:
            snapped_plan = self._fill_budget(Budget("encoded_bytes", uniform_bytes))
            if budget.compute_spent_bytes(self.inventory, snapped_plan) <= budget.limit:
                return snapped_plan
        return plan

    def allocate(self, budget: Budget) -> dict[str, Rung]:
        """Return the plan that minimizes predicted KL within `budget`: each unit's rung, in the inventory's order."""
        plan = self._fill_budget(budget)
        used_families = {rung.family for rung in plan.values()}
        if len(used_families) == 1 and budget.figure != "resident_bytes":
            plan = self._snap_to_uniform_size(plan, used_families.pop(), budget)
        return {name: plan[name] for name in self.inventory.matrices if name in plan}
