"""The implementations of QuantizedWeight, and chunked dequantization."""

from dataclasses import fields

import pytest
import torch

from support.kernel_units import CODEBOOKS, build_matrix
from support.original_units import make_column_matrix
from tessera.kernels import reference, weights
from tessera.kernels.weights import Ladder

# Each has 128 rows.
WEIGHT_BUILDERS = {
    "coded": lambda: build_matrix("e2m1", 128, 100),
    "ladder": lambda: Ladder(128, 100, tuple(build_matrix("bf16", 128, 100, seed=seed) for seed in range(2))),
    "columns": lambda: make_column_matrix("E4M3", 1024, 128, 64, 14),
}


@pytest.mark.parametrize("grid", CODEBOOKS)
def test_chunked_dequantization_is_bit_identical_to_reference(grid, monkeypatch):
    monkeypatch.setattr(weights, "CHUNK_WEIGHTS", 1)
    matrix = build_matrix(grid, 150, 440)
    expected = reference.dequantize_weight(matrix)
    assert weights.dequantize_weight(matrix).numpy().tobytes() == expected.numpy().tobytes()


@pytest.mark.parametrize("kind", WEIGHT_BUILDERS)
def test_slice_past_the_last_row_is_truncated(kind):
    weight = WEIGHT_BUILDERS[kind]()
    sliced = weight.slice_rows(64, 256)
    assert (sliced.rows, sliced.columns, sliced.grid) == (64, weight.columns, weight.grid)
    torch.testing.assert_close(sliced.dequantize(), weight.dequantize()[64:])


@pytest.mark.parametrize("kind", WEIGHT_BUILDERS)
def test_to_moves_every_tensor(kind):
    stages = WEIGHT_BUILDERS[kind]().to(torch.device("meta")).stages
    values = [getattr(stage, field.name) for stage in stages for field in fields(stage)]
    assert {value.device.type for value in values if torch.is_tensor(value)} == {"meta"}
