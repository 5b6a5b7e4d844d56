"""Modules whose weights are ladders: sums of coded stages."""

import pytest
import torch

from support.kernel_units import build_activations, build_matrix, compute_reference_product, compute_relative_error
from tessera.checkpoint.decode import compute_priced_bytes
from tessera.kernels.linear import CodedLinear
from tessera.kernels.weights import Ladder


@pytest.mark.parametrize("mode", ["streamed", "resident"])
@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ladder_matches_the_sum_of_its_stages_and_the_priced_bytes(device_type, mode):
    device = torch.device(device_type)
    stages = [
        [build_matrix("bf16", row_count, 100, rates, seed=rates[0]) for row_count in (70, 64)]
        for rates in ([5, 6, 7], [2], [3, 4])
    ]
    members = [Ladder(member_stages[0].rows, 100, member_stages) for member_stages in zip(*stages, strict=True)]
    x = build_activations(3, 100, dtype=torch.bfloat16)
    bias = build_activations(134)
    layer = CodedLinear(members, mode, device, bias)
    expected = sum(compute_reference_product(x, stage) for stage in stages) + bias
    assert compute_relative_error(layer(x.to(device)), expected) < 6e-3
    assert layer.held_bytes == compute_priced_bytes([members], mode)
    with pytest.raises(ValueError, match="as many stages"):
        CodedLinear([members[0], stages[0][1]], mode, device)
