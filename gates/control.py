"""The byte-matched uniform control that a plan is compared with."""

from bisect import bisect_left, bisect_right

from tessera.format.accountant import compute_encoded_bytes
from tessera.format.inventory import Inventory
from tessera.format.plans import Assignment
from tessera.format.rungs import Rung

SIZE_TOLERANCE = 0.001


def build_uniform_control(inventory: Inventory, plan: Assignment) -> dict[str, Rung]:
    """Assign one rate to the units of `plan`, so that they take at least its bytes and at most 0.1% more.

    If no single q256 is within that range, units move to the next q256, smallest increase first, until the plan's bytes
    are reached. Each unit keeps its family, and its rate is clamped to that family's range.

    Args:
        inventory: The source model's matrices.
        plan: Each unit's rung.
    """

    def assign_rate(q256: int) -> dict[str, Rung]:
        return {name: rung.family.get_nearest_rung(q256) for name, rung in plan.items()}

    def count_bytes(q256: int) -> int:
        return compute_encoded_bytes(inventory, assign_rate(q256))

    target_bytes = compute_encoded_bytes(inventory, plan)
    rates = range(min(rung.q256 for rung in plan.values()), max(rung.q256 for rung in plan.values()) + 1)
    lower_rate = rates[bisect_right(rates, target_bytes, key=count_bytes) - 1]
    missing_bytes = target_bytes - count_bytes(lower_rate)
    if missing_bytes == 0:  # on a tiny model several rates round to these bytes, and the lowest is the effective one
        return assign_rate(rates[bisect_left(rates, target_bytes, key=count_bytes)])
    control = assign_rate(lower_rate)
    upper = assign_rate(lower_rate + 1)
    if count_bytes(lower_rate + 1) <= target_bytes * (1 + SIZE_TOLERANCE):
        return upper
    increases = {
        name: compute_encoded_bytes(inventory, {name: upper[name]})
        - compute_encoded_bytes(inventory, {name: control[name]})
        for name in plan
    }
    for increase, name in sorted((increase, name) for name, increase in increases.items() if increase):
        if missing_bytes > 0:
            control[name] = upper[name]
            missing_bytes -= increase
    return control
