"""The uniform control that a plan is compared with matches its size."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from support.tiny import build_bf16_inventory
from tessera.format.accountant import compute_encoded_bytes
from tessera.format.rungs import BF16, FP8, Rung
from tessera.gates.control import build_uniform_control

SHAPES = st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 3000)), min_size=1, max_size=12)


@given(SHAPES, st.data())
def test_control_is_no_smaller_than_plan_and_at_most_slightly_larger(shapes, data):
    inventory = build_bf16_inventory({f"m{index}": shape for index, shape in enumerate(shapes)})
    plan = {
        name: Rung(data.draw(st.sampled_from([FP8, BF16])), data.draw(st.integers(256, 2048)))
        for name in inventory.matrices
    }
    control = build_uniform_control(inventory, plan)
    plan_bytes = compute_encoded_bytes(inventory, plan)
    assert plan_bytes <= compute_encoded_bytes(inventory, control) <= plan_bytes + max(0.004 * plan_bytes, 512)
    assert [rung.family for rung in control.values()] == [rung.family for rung in plan.values()]
    assert np.ptp([rung.q256 for rung in control.values()]) <= 1


@given(st.integers(0, 2**32), st.integers(300, 2000))
def test_control_is_within_a_thousandth_of_plan_at_realistic_size(seed, q256):
    inventory = build_bf16_inventory({f"m{index}": (576 * (1 + index % 3), 1536) for index in range(60)})
    offsets = np.random.default_rng(seed).integers(-40, 40, 60)
    plan = {name: Rung(FP8, q256 + int(offset)) for name, offset in zip(inventory.matrices, offsets, strict=True)}
    control_bytes = compute_encoded_bytes(inventory, build_uniform_control(inventory, plan))
    assert 1 <= control_bytes / compute_encoded_bytes(inventory, plan) <= 1.001
