"""The CPU and CUDA backends for tessera-quant's column matrices."""

from dataclasses import replace

import pytest
import torch

from support.kernel_units import build_activations, compute_relative_error
from support.original_units import make_column_matrix, make_column_unit
from tessera.checkpoint.decode import build_column_matrix, compute_priced_bytes
from tessera.contracts.runtime import load_runtime_contract
from tessera.kernels.columns import dequantize_columns
from tessera.kernels.cuda.device import DeviceProperties
from tessera.kernels.linear import CodedExperts, CodedLinear
from tessera.kernels.original.gpu import ColumnCudaBackend
from tessera.kernels.original.layout import pack_column_matrices
from tessera.kernels.reference import quantize_activations
from tessera.kernels.weights import dequantize_weight

DEVICE_TYPES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MODES = ["streamed", "resident"]
COLUMN_COUNT = 208
# By grid, the (q256, rows, window bits) of each member of a module.
MEMBER_SPECS = {
    "E4M3": [(1024, 300, 14), (1088, 7, 14), (272, 64, 5)],
    "BF16": [(2432, 70, 14), (3840, 33, 15)],
    "E2M1x2": [(896, 68, 0), (896, 8, 0)],
}


def build_members(grid):
    """Slice each member from a larger unit, so that its streams start in a nonzero state and not on a byte boundary."""
    members = []
    for q256, row_count, window_bits in MEMBER_SPECS[grid]:
        unit = make_column_unit(grid, q256, 36 + row_count, 16 + COLUMN_COUNT, window_bits, seed=row_count)
        region = unit.slice_region(range(36, unit.rows), range(16, 16 + COLUMN_COUNT))
        members.append(replace(build_column_matrix(region), input_scale=37.5 if grid == "E2M1x2" else 1))
    return members


def compute_expected_product(x, members):
    """Multiply by `members`, with `x` quantized as the format specifies."""
    input_scale = members[0].input_scale
    values, scales = quantize_activations(x.float() * input_scale, members[0].grid)
    weight = torch.cat([dequantize_weight(member) for member in members])
    return (values.float() * scales / input_scale) @ weight.T


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("grid", MEMBER_SPECS)
@pytest.mark.parametrize("device_type", DEVICE_TYPES)
def test_mixed_rate_members_match_the_reference_and_the_priced_bytes(device_type, grid, mode):
    members = build_members(grid)
    bias = build_activations(sum(member.rows for member in members))
    layer = CodedLinear(members, mode, torch.device(device_type), bias)
    for token_count in 1, 5, 13, 70:
        x = build_activations(token_count, COLUMN_COUNT, dtype=torch.bfloat16)
        assert compute_relative_error(layer(x.to(device_type)), compute_expected_product(x, members) + bias) < 5e-3
    assert layer.held_bytes == compute_priced_bytes([members], mode)
    declared_routes = {route["name"] for route in load_runtime_contract()["routes"] if route["mode"] == mode}
    assert layer.routes.keys() <= declared_routes


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("device_type", DEVICE_TYPES)
def test_experts_use_separate_tables_and_invalid_choices_give_zeros(device_type, mode):
    experts = [
        [make_column_matrix("E4M3", 1024, 96, 80, 14, seed=2 * expert + member) for member in range(2)]
        for expert in range(3)
    ]
    layer = CodedExperts(experts, mode, torch.device(device_type))
    for token_count in 1, 9, 120:
        x = build_activations(token_count, 80, dtype=torch.bfloat16)
        choices = (torch.arange(2 * token_count).view(-1, 2) * 3 + 1) % 4 - 1
        products = [compute_expected_product(x, members) for members in experts]
        products.append(torch.zeros(token_count, 192))  # selected by the choice -1
        expected = torch.stack(products, 1)[torch.arange(token_count)[:, None], choices]
        assert compute_relative_error(layer(x.to(device_type), choices.to(device_type)), expected) < 5e-3
    assert layer.held_bytes == compute_priced_bytes(experts, mode)


@pytest.mark.parametrize("grid", MEMBER_SPECS)
@pytest.mark.parametrize("device_type", DEVICE_TYPES)
def test_cuda_backend_dequantizes_exactly(device_type, grid, request):
    if device_type == "cpu":
        request.getfixturevalue("exact_interpreter")
    member = build_members(grid)[1]
    packed = pack_column_matrices([[member]], torch.device(device_type), None)
    backend = ColumnCudaBackend(packed, DeviceProperties(80, 2, use_tuned_kernels=False), use_gluon=False)
    tile = backend.dequantize_tile(torch.bfloat16).cpu().float()[: member.rows]
    assert torch.equal(tile[:, :COLUMN_COUNT], dequantize_columns(member, torch.ones(member.rows)))
    assert not tile[:, COLUMN_COUNT:].any()


@pytest.mark.parametrize("device", ["interpreted-sm80"], indirect=True)
def test_resident_nvfp4_runs_on_the_cuda_backend(device):
    members = build_members("E2M1x2")[1:]
    x = build_activations(2, COLUMN_COUNT)
    layer = CodedLinear(members, "resident", device)
    assert compute_relative_error(layer(x), compute_expected_product(x, members)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("token_count", [1, 100])
def test_cuda_graph_replays_on_new_inputs(token_count):
    members = build_members("E4M3")
    layer = CodedLinear(members, "streamed", torch.device("cuda"))
    x = torch.zeros(token_count, COLUMN_COUNT, device="cuda").bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(build_activations(token_count, COLUMN_COUNT))
    graph.replay()
    assert compute_relative_error(y, compute_expected_product(x.cpu(), members)) < 5e-3
