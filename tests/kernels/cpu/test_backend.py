"""The code paths that only the CPU backend has."""

from dataclasses import replace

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
from tessera.kernels.cpu import backend, loops
from tessera.kernels.linear import CodedLinear


@pytest.mark.parametrize("has_fast_bf16", [False, True])
@pytest.mark.parametrize("mode", ["streamed", "resident"])
def test_gemm_in_several_chunks_keeps_float32_precision(monkeypatch, has_fast_bf16, mode):
    monkeypatch.setattr(backend, "HAS_FAST_BF16", has_fast_bf16)
    monkeypatch.setattr(backend, "WORKSPACE_WEIGHTS", 128 * 128)
    matrix = build_matrix("bf16", 300, 128)
    x = build_activations(20, 128)
    bias = build_activations(300)
    y = CodedLinear([matrix], mode, torch.device("cpu"), bias)(x)
    assert compute_relative_error(y, compute_reference_product(x, [matrix], bias)) < 3e-4


@pytest.mark.parametrize("grid", ["e4m3", "int8"])
def test_every_finite_byte_is_widened_exactly(grid):
    tile = torch.arange(256, dtype=torch.uint8).repeat(64, 1)
    expected = tile.view(reference.GRID_DTYPES[grid]).bfloat16()
    values = torch.empty_like(expected)
    loops.widen_tile(tile.numpy(), loops.GRID_IDS[grid], backend.view_as_unsigned(values))
    assert torch.equal(values.view(torch.int16)[expected.isfinite()], expected.view(torch.int16)[expected.isfinite()])


@pytest.mark.parametrize(
    "code_shapes",
    [
        pytest.param([(1, 2, 11), (10, 2, 11), (11, 2, 11), (20, 1, 11), (22, 1, 11)], id="one or two values per step"),
        pytest.param([(1, 4, 9), (3, 16, 5)], id="more values per step"),
        pytest.param([(2, 1, 0), (5, 2, 4)], id="pair table at an odd offset"),
    ],
)
def test_longest_windows_are_decoded_exactly(code_shapes):
    codebook = build_random_codebook("bf16", code_shapes)
    codes = {rate: replace(code, window_bits=32, multiplier=0x3779B1) for rate, code in codebook.codes.items()}
    matrix = build_matrix(replace(codebook, codes=codes), 128, 320)
    assert torch.equal(backend.decode_grid_values(matrix), reference.decode_grid_values(matrix))
