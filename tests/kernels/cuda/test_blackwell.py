"""The NVFP4 multiply's operands, and its kernels in Triton's interpreter."""

import pytest
import torch

from support.kernel_units import (
    build_activations,
    build_matrix,
    build_random_codebook,
    compute_reference_product,
    compute_relative_error,
)
from tessera.kernels import reference
from tessera.kernels.code import E2M1_MAGNITUDES
from tessera.kernels.cuda import blackwell
from tessera.kernels.cuda.batch import build_dense_batch
from tessera.kernels.cuda.device import DeviceProperties
from tessera.kernels.cuda.rotations import transform_input
from tessera.kernels.linear import CodedExperts, CodedLinear
from tessera.kernels.stack import pack_matrices

on_interpreter = pytest.mark.parametrize("device", ["interpreted-sm120"], indirect=True)
on_interpreter_and_gpu = pytest.mark.parametrize(
    "device", ["interpreted-sm120", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@on_interpreter_and_gpu
def test_stream_decodes_to_the_standard_nvfp4_layout(device):
    matrix = build_matrix("e2m1", 128, 256)
    tile = blackwell.decode_nvfp4(pack_matrices([[matrix]], device))
    expected_nibbles, expected_scales = reference.decode_nvfp4(matrix)
    assert torch.equal(tile.nibbles.cpu(), expected_nibbles)
    assert torch.equal(tile.scales.cpu(), expected_scales.view(torch.uint8))


@on_interpreter_and_gpu
@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@pytest.mark.parametrize("rotated", [False, True])
def test_activations_are_quantized_to_the_standard_nvfp4_layout(device, rotated):
    matrix = build_matrix(build_random_codebook("e2m1", [(4, 2, 11)], rotated), 64, 1088)
    x = build_activations(3, 1088) * torch.logspace(-3, 5, 1088)  # block scales range from underflow to saturation
    x[2, 20] = torch.nan
    packed = pack_matrices([[matrix]], device)
    gpu = DeviceProperties(120, 2, use_tuned_kernels=False)
    nibbles, scales = transform_input(x.to(device), packed, build_dense_batch(3, 3), gpu, torch.uint8)
    codes = torch.stack([nibbles & 15, nibbles >> 4], -1).cpu().flatten(1).long()
    signs = 1 - 2 * (codes >> 3)
    values = torch.tensor(E2M1_MAGNITUDES)[codes & 7] * signs * scales.cpu().float().repeat_interleave(16, 1)
    scaled = x[:2] * matrix.column_scales
    expected = reference.round_to_nvfp4(reference.rotate_last_axis(scaled) if rotated else scaled, rotated)
    assert torch.equal(values[:2], expected)
    assert values[2, 16:32].isnan().all()


@on_interpreter
@pytest.mark.parametrize("column_count", [172, 1024])
@pytest.mark.parametrize(("mode", "route"), [("streamed", "portable-decode"), ("resident", "portable-resident")])
def test_dense_modules_match_the_reference(device, mode, route, column_count):
    members = [build_matrix("e2m1", 100, column_count), build_matrix("e2m1", 7, column_count, seed=1)]
    bias = build_activations(107)
    layer = CodedLinear(members, mode, device, bias)
    x = 16 * build_activations(5, column_count)
    assert compute_relative_error(layer(x), compute_reference_product(x, members, bias)) < 3e-3
    assert layer.routes == {route: 1}


@on_interpreter
def test_resident_experts_match_the_reference(device):
    experts = [[build_matrix("e2m1", 64, 128, seed=expert)] for expert in range(3)]
    x = 16 * build_activations(3, 128)
    layer = CodedExperts(experts, "resident", device)
    expected = torch.stack(
        [compute_reference_product(x[:1], experts[2]), torch.zeros(1, 64), compute_reference_product(x[2:], experts[1])]
    )
    assert compute_relative_error(layer(x, torch.tensor([[2], [-1], [1]])), expected) < 3e-3
    assert layer.routes == {"portable-grouped-resident": 1}
