"""A chain of modules, norms and gates equals its separate kernels."""

import pytest
import torch

from support.kernel_units import build_activations, build_matrix, compute_relative_error
from tessera.kernels.chain import RmsNorm, multiply_chain
from tessera.kernels.cuda import fused_ops, rotations
from tessera.kernels.linear import CodedLinear


def build_layer(device, grid, hidden_size, intermediate_size, mode="streamed"):
    """Return the modules and the links from an attention's output to the next attention's input."""
    shapes = (
        (hidden_size, 64),
        (2 * intermediate_size, hidden_size),
        (hidden_size, intermediate_size),
        (70, hidden_size),
    )
    modules = []
    for seed, (row_count, column_count) in enumerate(shapes):
        matrix = build_matrix(grid, row_count, column_count, [8], seed)
        bias = build_activations(row_count) if seed < 2 else None
        modules.append(CodedLinear([matrix], mode, device, bias))
    first_weight, second_weight = build_activations(2, hidden_size).to(device)
    return modules, [RmsNorm(first_weight, 1e-5), None, RmsNorm(second_weight, 1e-2)]


def multiply_separately(x, residual, modules, links):
    gpu = modules[0].backend.gpu
    x = modules[0](x)
    for module, norm in zip(modules[1:], links, strict=True):
        if norm:
            x, residual = fused_ops.add_rms_norm(x, residual, *norm, gpu)
        x = module(x if norm else fused_ops.apply_swiglu(x, gpu))
    return x, residual


def assert_chain_matches(modules, links, token_count, dtype):
    device = modules[0].device
    x = build_activations(token_count, 64, dtype=dtype).to(device)
    residual = build_activations(token_count, modules[0].rows, dtype=dtype).to(device)
    for module in modules:
        module.routes.clear()
    results = multiply_chain(x, residual, modules, links, modules[0].backend.gpu)
    for actual, expected in zip(results, multiply_separately(x, residual, modules, links), strict=True):
        assert compute_relative_error(actual, expected.float().cpu()) < 0.01
    assert [list(module.routes.values()) for module in modules] == [[2]] * len(modules)


@pytest.mark.parametrize("device", ["interpreted-sm89"], indirect=True)
@pytest.mark.parametrize(
    ("intermediate_size", "mode"), [(128, "streamed"), (96, "resident")], ids=["fused", "unaligned"]
)
def test_chain_equals_separate_kernels(device, intermediate_size, mode):
    assert_chain_matches(*build_layer(device, "e4m3", 100, intermediate_size, mode), 2, torch.bfloat16)


@pytest.mark.parametrize("device", ["interpreted-sm89"], indirect=True)
def test_gate_of_several_segments_has_one_token_scale(device, monkeypatch):
    modules, links = build_layer(device, "int8", 64, 256)
    select_size = rotations._select_segment_size
    monkeypatch.setattr(rotations, "_select_segment_size", lambda *a: 128 if a[0] == 256 else select_size(*a))
    assert_chain_matches(modules, links, 2, torch.float32)


@pytest.mark.parametrize("device", ["interpreted-sm89"], indirect=True)
def test_module_with_padding_between_its_members_runs_without_fusion(device):
    modules, links = build_layer(device, "e4m3", 64, 40)
    modules[1] = CodedLinear([build_matrix("e4m3", 40, 64)] * 2, "streamed", device)
    assert_chain_matches(modules, links, 2, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("grid", ["e4m3", "int8", "bf16", "e2m1"])
def test_chain_equals_separate_kernels_on_every_route(grid):
    modules, links = build_layer(torch.device("cuda"), grid, 1100, 4160)
    for token_count in 1, 24, 100, 300:
        assert_chain_matches(modules, links, token_count, torch.bfloat16)
