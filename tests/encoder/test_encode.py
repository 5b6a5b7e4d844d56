"""Encoding whole groups, checked by dequantizing their serialized units."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from support.encoder_inputs import compute_relative_squared_error, sample_correlated
from tessera.allocator.allocate import ACTIVATION_NOISE
from tessera.checkpoint.decode import build_coded_matrix
from tessera.encoder.codebook import codebook, get_distortions
from tessera.encoder.encode import encode_groups
from tessera.encoder.groups import Group
from tessera.encoder.hessian import HessianAccumulator
from tessera.encoder.recipe import build_recipe
from tessera.encoder.retries import EncodedUnit
from tessera.format.rungs import Rung
from tessera.format.unit import parse_unit, serialize_unit
from tessera.kernels.reference import CodedMatrix, decode_nvfp4, decode_tile

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class RoundTrip(NamedTuple):
    """The encoder's result for one member, and what its serialized unit parses and dequantizes to."""

    encoded: EncodedUnit
    matrix: CodedMatrix
    dequantized: torch.Tensor


def encode_members(weights, rung_specs, x=None, g=None, effort="quick", device="cpu", recipe_name="default"):
    """Return a RoundTrip for each of `weights`, calibrated on inputs `x` and gradients `g` (by default, Gaussian)."""
    row_counts = [len(weight) for weight in weights]
    column_count = weights[0].shape[1]
    recipe = build_recipe(effort, 0, recipe_name)
    x = torch.randn(2048, column_count) if x is None else x
    g = torch.randn(len(x), sum(row_counts)) if g is None else g
    accumulator = HessianAccumulator(row_counts, column_count, recipe.stripe_cells, torch.device(device))
    accumulator.add_batch(x.to(device), g.to(device).split(row_counts, 1))
    rungs = [Rung.parse(rung_spec, recipe_name) for rung_spec in rung_specs]
    results = []
    for encoded in encode_groups([Group(weights, accumulator.compute_factors(len(x)))], rungs, recipe, "00" * 32):
        unit = parse_unit(bytearray(serialize_unit(encoded.unit)), "unit")
        matrix = build_coded_matrix(unit, codebook(unit.rung.family, recipe.state_bits))
        results.append(RoundTrip(encoded, matrix, matrix.dequantize()))
    return results


def encode_weight(weight, rung_spec, *args, **kwargs):
    """Call `encode_members` for a group of one."""
    return encode_members([weight], [rung_spec], *args, **kwargs)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("effort", ["quick", "best"])
@pytest.mark.parametrize(
    "rung_spec", ["fp8@1", "fp8@2.3", "fp8@4.75", "fp8@8", "int8@2.3", "int8@8", "bf16@3.5", "bf16@7.5", "bf16@16"]
)
def test_gaussian_weights_are_near_the_rate_distortion_bound(rung_spec, effort, device):
    weight = torch.randn(128, 256) * 0.02
    result = encode_weight(weight, rung_spec, effort=effort, device=device)
    error = compute_relative_squared_error(result.dequantized, weight)
    rung = Rung.parse(rung_spec)
    effective_bits = min(rung.q256 / 256, {"fp8": 5.4, "int8": 6.7, "bf16": 9.2}[rung.family.name])
    assert error < 2.1 * 4**-effective_bits
    assert result.encoded.relative_error == pytest.approx(error, rel=0.01)


def test_unaligned_members_keep_their_shapes_and_rates_and_share_column_scales():
    weights = [torch.randn(172, 288), torch.randn(1, 288), torch.randn(70, 288)]
    results = encode_members(weights, ["bf16@3", "bf16@4", "bf16@5"])
    assert [result.dequantized.shape for result in results] == [weight.shape for weight in weights]
    error_at_3_bits = compute_relative_squared_error(results[0].dequantized, weights[0])
    error_at_5_bits = compute_relative_squared_error(results[2].dequantized, weights[2])
    assert error_at_5_bits < error_at_3_bits / 8 < 0.004
    column_scales = [result.encoded.unit.column_scales for result in results]
    assert all(np.array_equal(scales, column_scales[0]) for scales in column_scales)


@pytest.mark.parametrize(("effort", "max_ratio"), [("quick", 0.3), ("best", 0.2)])
def test_ldlq_lowers_the_weighted_error_as_predicted(effort, max_ratio):
    weight = torch.randn(256, 256)
    x = sample_correlated(4096, 256)
    g = sample_correlated(4096, 256)
    calibrated = encode_weight(weight, "bf16@4", x, g, effort)
    uncalibrated = encode_weight(weight, "bf16@4", effort=effort)

    def estimate_kl(result):
        return ((x @ (result.dequantized - weight).T) * g).sum(1).square().mean().item() / 2

    kl = estimate_kl(calibrated)
    assert kl < max_ratio * estimate_kl(uncalibrated)
    assert kl < calibrated.encoded.predicted_kl < 3 * kl  # the prediction includes the damping


def test_zero_rows_columns_and_matrices_dequantize_to_zero():
    weight = torch.randn(200, 130)
    weight[3] = 0
    weight[64:128] = 0
    weight[:, 7] = 0
    partly_zero, all_zero = encode_members([weight, torch.zeros(64, 130)], ["fp8@4", "fp8@4"])
    assert not partly_zero.dequantized[weight == 0].any()
    assert not all_zero.dequantized.any()
    assert compute_relative_squared_error(partly_zero.dequantized, weight) < 0.01
    assert not encode_weight(torch.zeros(64, 64), "fp8@4").dequantized.any()


def test_outlier_is_preserved_without_degrading_other_weights():
    weight = torch.randn(256, 256)
    baseline_error = compute_relative_squared_error(encode_weight(weight, "bf16@4").dequantized, weight)
    weight[5, 9] = 1000
    dequantized = encode_weight(weight, "bf16@4").dequantized
    assert dequantized[5, 9] == pytest.approx(1000, rel=0.01)
    dequantized[5, 9] = 0
    weight[5, 9] = 0
    assert compute_relative_squared_error(dequantized, weight) < 2 * baseline_error


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_error_is_independent_of_weight_scale(scale):
    weight = torch.randn(64, 128)
    dequantized = encode_weight(weight * scale, "fp8@4").dequantized
    assert compute_relative_squared_error(dequantized / scale, weight) < 0.007


@pytest.mark.parametrize("token_count", [1, 40, 2048])
def test_singular_hessian_gives_bounded_error(token_count):
    weight = torch.randn(128, 256)
    x = torch.randn(token_count, 256)
    x[:, 0] = 0
    x[:, 1] = x[:, 2]
    x[:, 3] *= 10000
    assert compute_relative_squared_error(encode_weight(weight, "fp8@4", x).dequantized, weight) < 0.03


def test_module_with_zero_gradient_is_encoded():
    weight = torch.randn(128, 128)
    dequantized = encode_weight(weight, "fp8@4", g=torch.zeros(2048, 128)).dequantized
    assert compute_relative_squared_error(dequantized, weight) < 0.007


@pytest.mark.parametrize("device", DEVICES)
def test_same_inputs_give_same_bytes(device):
    weight = torch.randn(192, 320)
    x = sample_correlated(512, 320)
    g = torch.randn(512, 192)
    first, second = (encode_weight(weight, "fp8@3.7", x, g, "best", device).encoded.unit for _ in range(2))
    assert serialize_unit(first) == serialize_unit(second)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rung_spec", ["fp8@1", "fp8@2.5", "fp8@4", "int8@4", "bf16@7", "bf16@16", "nvfp4@3.5"])
def test_plain_recipe_has_only_row_scales_and_even_rates(rung_spec, device):
    weight = torch.randn(100, 200) * torch.logspace(-3, 1, 100)[:, None]
    weight[7] = 0
    encoded, matrix, dequantized = encode_weight(weight, rung_spec, recipe_name="plain", device=device)
    row_norms = weight.norm(dim=1, keepdim=True).clamp_min(1e-9)
    distortions = get_distortions(encoded.unit.rung.family, 8)
    expected_error = np.mean([distortions[rate] for rate in encoded.unit.rates])
    assert compute_relative_squared_error(dequantized / row_norms, weight / row_norms) < 1.4 * max(expected_error, 1e-5)
    assert not dequantized[7].any()
    assert encoded.unit.column_scales.size == 1
    assert np.ptp(encoded.unit.rates) <= 2
    scaled_tile = decode_tile(matrix).float() * matrix.row_scales[:, None] * matrix.column_scales[0]
    assert torch.equal(dequantized, scaled_tile[:100, :200])


def test_nvfp4_beats_the_span_2_trellis_at_4_bits_including_scales():
    weight = torch.randn(512, 512)
    dequantized = encode_weight(weight, "nvfp4@3.75", torch.eye(512), torch.eye(512), "best").dequantized
    assert compute_relative_squared_error(dequantized, weight) < 0.0079


@pytest.mark.parametrize("recipe_name", ["default", "plain"])
@pytest.mark.parametrize("input_scale", [1e-4, 1, 1e4])
def test_nvfp4_decodes_to_the_standard_layout_with_a_calibrated_global_scale(recipe_name, input_scale):
    weight = torch.randn(70, 130)
    x = torch.randn(512, 130) * input_scale
    _, matrix, dequantized = encode_weight(weight, "nvfp4@3.25", x, recipe_name=recipe_name)
    nibbles, block_scales = decode_nvfp4(matrix)
    e2m1_values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = e2m1_values[torch.stack([nibbles & 15, nibbles >> 4], -1).flatten(1).long()]
    assert torch.equal(values * block_scales.float().repeat_interleave(16, 1), decode_tile(matrix).float())
    activation_error = compute_relative_squared_error(matrix.apply_linear(x), x @ dequantized.T)
    assert activation_error == pytest.approx(ACTIVATION_NOISE[recipe_name]["e2m1"], rel=0.1)
