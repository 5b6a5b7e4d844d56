"""Encoding the groups of several experts in one batch."""

from dataclasses import replace

import pytest
import torch

from support.encoder_inputs import QUICK_RECIPE, build_group, compute_relative_squared_error, sample_correlated
from tessera.checkpoint.decode import build_coded_matrix, build_quantized_weight
from tessera.encoder import groups as groups_module
from tessera.encoder.codebook import codebook
from tessera.encoder.encode import encode_groups
from tessera.encoder.groups import Group, list_member_weights, partition_into_batches
from tessera.encoder.hessian import HessianAccumulator
from tessera.encoder.recipe import build_recipe
from tessera.encoder.sensitivity import compute_sensitivities
from tessera.errors import CheckError
from tessera.format.inventory import EXPERT, LAYER, Inventory, Matrix
from tessera.format.rungs import BF16, Rung
from tessera.kernels.weights import dequantize_together, dequantize_weight

IDENTITY = "00" * 32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build_expert_groups(device):
    """Return three groups of two padded members and two stripes. Their magnitudes differ, and one has an outlier."""
    groups = []
    for magnitude in (1e-3, 1, 50):
        weights = [(magnitude * torch.randn(100, 150)).to(device) for _ in range(2)]
        accumulator = HessianAccumulator([100, 100], 150, 2, torch.device(device))
        gradients = [sample_correlated(1024, 100).to(device) for _ in weights]
        accumulator.add_batch(sample_correlated(1024, 150).to(device) / magnitude, gradients)
        groups.append(Group(weights, accumulator.compute_factors(1024)))
    groups[1].weights[1][5, 9] = 300
    return groups


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rung_specs", "recipe_name"),
    [(["fp8@4", "fp8@2.5"], "default"), (["nvfp4@3.75", "nvfp4@3"], "plain"), (["2,4"] * 2, "default")],
)
def test_each_group_of_a_batch_is_encoded_as_if_it_were_alone(rung_specs, recipe_name, device):
    recipe = build_recipe("quick", name=recipe_name)
    rungs = [Rung.parse_ladder(spec) if "," in spec else Rung.parse(spec, recipe_name) for spec in rung_specs]
    groups = build_expert_groups(device)
    together = encode_groups(groups, rungs * len(groups), recipe, IDENTITY)
    alone = [encoded for group in groups for encoded in encode_groups([group], rungs, recipe, IDENTITY)]
    codebooks = {rungs[0].family: codebook(rungs[0].family, recipe.state_bits)}
    if not rungs[0].ladder:
        matrices = [build_coded_matrix(encoded.unit, *codebooks.values(), torch.device(device)) for encoded in together]
        torch.testing.assert_close(dequantize_together(matrices), [matrix.dequantize() for matrix in matrices])
    for actual, expected, weight in zip(together, alone, list_member_weights(groups), strict=True):
        dequantized = dequantize_weight(build_quantized_weight(actual.unit, codebooks))
        error = compute_relative_squared_error(dequantized, weight.cpu())
        assert error == pytest.approx(actual.relative_error, rel=0.01)
        # Rounding differs between batch sizes, and can change a near tie and so every later ring.
        assert actual.predicted_kl == pytest.approx(expected.predicted_kl, rel=0.02)
        assert actual.weighted_error == pytest.approx(expected.weighted_error, rel=0.2)


def test_failed_factorization_affects_only_its_own_group_of_a_batch():
    def build_batch(negative_eigenvalue):
        weight, hessian = build_group()
        H = torch.eye(256)
        H[0, 1] = H[1, 0] = 1 - negative_eigenvalue
        return [Group([weight], hessian, ["experts.0"]), Group([weight], replace(hessian, H=H), ["experts.1"])]

    rungs = [Rung.parse("bf16@4")] * 2
    assert [encoded.attempts for encoded in encode_groups(build_batch(-0.1), rungs, QUICK_RECIPE, IDENTITY)] == [1, 2]
    assert len(compute_sensitivities(build_batch(-0.1), BF16, QUICK_RECIPE)) == 2
    with pytest.raises(CheckError, match=r"experts\.1: the Cholesky factorization"):
        encode_groups(build_batch(-100), rungs, QUICK_RECIPE, IDENTITY)


def test_batches_hold_one_projection_of_one_module_within_the_size_limit(monkeypatch):
    monkeypatch.setitem(groups_module.MAX_BATCH_ELEMENTS, "cpu", 2 * 128**2)
    expert_names = [f"{layer}.experts.{index}.{part}" for layer in "ab" for index in range(3) for part in "xy"]
    matrices = {name: Matrix(64, 64, name, 0, False, name, EXPERT) for name in expert_names}
    matrices |= {name: Matrix(64, 64, name, 0, False, name, LAYER) for name in ("a.q", "b.q")}
    batches = partition_into_batches(Inventory(matrices, {}, {}), list(matrices), torch.device("cpu"))
    assert [list(batch) for batch in batches[:2]] == [["a.experts.0.x", "a.experts.1.x"], ["a.experts.2.x"]]
    assert [len(batch) for batch in batches] == [2, 1] * 4 + [1, 1]
