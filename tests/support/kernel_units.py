"""Random matrices and inputs for the kernel tests, and their reference product."""

import numpy as np
import torch

from tessera.kernels.code import Code, Codebook, count_cells
from tessera.kernels.reference import GRID_DTYPES, round_to_e2m1
from tessera.kernels.synthetic import random_matrix


def build_random_codebook(grid, code_shapes, rotated=True):
    """Return a codebook with a code for each (rate, V, Q) in `code_shapes`. Codes of equal V and Q share a table."""
    generator = np.random.default_rng(0)
    tables = {}
    codes = {}
    for rate, values_per_step, index_bits in code_shapes:
        table_shape = 2**index_bits, values_per_step
        if table_shape not in tables:
            gaussian = torch.from_numpy(2 * generator.standard_normal(table_shape))
            gaussian = round_to_e2m1(gaussian) if grid == "e2m1" else 8 * gaussian
            gaussian = (3 * gaussian).clamp(-128, 127) if grid == "int8" else gaussian
            tables[table_shape] = gaussian.to(GRID_DTYPES[grid]).float().numpy()
        window_bits = max(index_bits, rate * values_per_step // 2 + 10)
        multiplier = int(generator.integers(2**window_bits)) | 1
        codes[rate] = Code(rate, window_bits, multiplier, tables[table_shape])
    block_scales = torch.logspace(-2, 1, 16).to(torch.float8_e4m3fn).float().numpy()
    return Codebook(grid, codes, rotated, block_scales if grid == "e2m1" else None)


LOW_RATE_SHAPES = [(rate, 2, 11) for rate in range(2, 10)] + [(rate, 1, 11) for rate in (10, 12, 14)]
CODEBOOKS = {
    "e2m1": build_random_codebook("e2m1", LOW_RATE_SHAPES[:7]),
    "e4m3": build_random_codebook("e4m3", [*LOW_RATE_SHAPES, (16, 1, 11)]),
    "int8": build_random_codebook("int8", [*LOW_RATE_SHAPES, (16, 1, 11)]),
    "bf16": build_random_codebook("bf16", LOW_RATE_SHAPES + [(rate, 1, 14) for rate in range(16, 33, 2)]),
}


def build_matrix(codebook, row_count, column_count, rates=None, seed=0):
    """Return a random CodedMatrix whose cells take `rates` round-robin, in shuffled order.

    Args:
        codebook: A Codebook, or a key of CODEBOOKS.
        rates: By default, all rates of the codebook.
    """
    codebook = CODEBOOKS.get(codebook, codebook)
    rates = torch.tensor(list(rates or codebook.codes))
    cell_count = count_cells(row_count) * count_cells(column_count)
    rate_indices = (torch.randperm(cell_count, generator=torch.Generator().manual_seed(seed)) + seed) % len(rates)
    return random_matrix(codebook, row_count, column_count, rates[rate_indices].view(count_cells(row_count), -1), seed)


def build_activations(*shape, dtype=torch.float32):
    """Return Gaussian values of `shape` and `dtype`, seeded by the first dimension."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(dtype)


def compute_reference_product(x, members, bias=None):
    """Return the float32 output of a CodedLinear of `members` and `bias` for `x`, from the torch reference."""
    y = torch.cat([member.apply_linear(x.float()) for member in members], 1)
    return y if bias is None else y + bias


def compute_relative_error(actual, expected):
    """Return |actual - expected| / |expected|, after asserting that the shapes are equal."""
    assert actual.shape == expected.shape
    return float((actual.cpu().float() - expected).norm() / expected.norm())
