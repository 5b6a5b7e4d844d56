"""Allocating rungs under a budget."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.tiny import build_bf16_inventory
from tessera.allocator.allocate import CURVE_STEP_BITS, Allocator
from tessera.allocator.budget import Budget, build_bits_budget, build_size_budget
from tessera.encoder.sensitivity import Sensitivity
from tessera.format.accountant import compute_price
from tessera.format.plans import get_uniform_rung
from tessera.format.rungs import BF16, FP8, INT8, NVFP4
from tessera.gates.control import build_uniform_control
from tessera.kernels.code import count_cells

SHAPES = {"sensitive": (1536, 576), "insensitive": (1536, 576), "padded": (172, 288), "wide": (2048, 2048)}


def build_allocator(shapes, families, multipliers=None):
    """Return an allocator with random cell sensitivities, which `multipliers` scales by matrix name."""
    rng = np.random.default_rng(0)
    sensitivities = {}
    for name, (rows, columns) in shapes.items():
        by_cell = rng.lognormal(0, 1, (count_cells(rows), count_cells(columns))) * (multipliers or {}).get(name, 1)
        sensitivities[name] = Sensitivity(by_cell, by_cell.sum())
    return Allocator(build_bf16_inventory(shapes), sensitivities, families, 8)


@given(st.floats(1.3, 7.9))
def test_plan_uses_its_budget_and_favours_sensitive_matrices(bits):
    allocator = build_allocator(SHAPES, [FP8], {"sensitive": 16})
    inventory = allocator.inventory
    plan = allocator.allocate(build_bits_budget(inventory, list(SHAPES), [FP8], bits))
    assert bits * 0.995 <= compute_price(inventory, plan).to_dict()["bits_per_weight"] <= bits
    assert plan["sensitive"].q256 > plan["insensitive"].q256
    assert allocator.predict_kl(plan) <= 1.001 * allocator.predict_kl(build_uniform_control(inventory, plan))


@given(
    st.sampled_from(["file_bytes", "streamed_bytes"]),
    st.sampled_from([[FP8], [NVFP4, FP8]]),
    st.integers(1900000, 5000000),
)
def test_size_budget_includes_all_overheads(price_field, families, limit_bytes):
    allocator = build_allocator(SHAPES, families)
    plan = allocator.allocate(build_size_budget(allocator.inventory, list(SHAPES), families, price_field, limit_bytes))
    assert 0.995 * limit_bytes <= getattr(compute_price(allocator.inventory, plan), price_field) <= limit_bytes


def test_resident_budget_gives_wider_grids_to_sensitive_modules():
    shapes = dict.fromkeys(["sensitive", "moderate", "insensitive"], (1024, 1024))
    allocator = build_allocator(shapes, [NVFP4, FP8, BF16], {"sensitive": 1000, "moderate": 30})
    budget = build_size_budget(allocator.inventory, list(shapes), [NVFP4], "resident_bytes", "3.6MiB")
    plan = allocator.allocate(budget)
    assert [rung.family for rung in plan.values()] == [BF16, FP8, NVFP4]
    assert compute_price(allocator.inventory, plan).resident_bytes <= budget.limit == 3774873


@pytest.mark.parametrize(("recipe", "expected_name"), [("default", "int8"), ("plain", "fp8")])
def test_int8_is_preferred_to_fp8_only_after_the_rotation(recipe, expected_name):
    families = [family.with_recipe(recipe) for family in (FP8, INT8)]
    allocator = build_allocator(SHAPES, families)
    plan = allocator.allocate(build_bits_budget(allocator.inventory, list(SHAPES), families, 4))
    assert {rung.family.name for rung in plan.values()} == {expected_name}


def test_control_of_allocated_plan_is_uniform():
    shapes = {f"m{index}": (192 * (1 + index % 8), 576) for index in range(80)}
    allocator = build_allocator(shapes, [FP8], {name: 1.1**index for index, name in enumerate(shapes)})
    plan = allocator.allocate(build_bits_budget(allocator.inventory, list(shapes), [FP8], 4))
    assert get_uniform_rung(plan) is None
    assert get_uniform_rung(build_uniform_control(allocator.inventory, plan)) is not None


def test_the_curve_gives_the_predicted_kl_of_the_plan_at_each_size():
    allocator = build_allocator(SHAPES, [FP8], {"sensitive": 16})
    curve = allocator.trace_curve()
    bits = 8 * np.array([size for size, _ in curve]) / allocator.inventory.count_weights(SHAPES)
    assert bits[0] < 1.1 and bits[-1] > 7.9 and np.diff(bits).max() <= CURVE_STEP_BITS
    for size, predicted_kl in curve[10::10]:
        plan = allocator.allocate(Budget("encoded_bytes", size))
        assert allocator.predict_kl(plan) == pytest.approx(predicted_kl, rel=0.02)
