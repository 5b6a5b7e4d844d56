"""The batched LDLQ sweep, against its sequential definition."""

import itertools

import torch

from tessera.encoder.codebook import codebook
from tessera.encoder.ldlq import quantize_tiles_ldlq
from tessera.kernels.reference import from_ring_order, to_ring_order
from tessera.kernels.viterbi.search import search_trellis


def sample_unit_upper_triangular(size):
    """Return a random [size, size] matrix that is unit upper triangular in blocks of 16."""
    mask = torch.ones(size // 16, size // 16).triu(1).kron(torch.ones(16, 16))
    return torch.eye(size) + torch.randn(size, size) * mask * 0.05


def test_anti_diagonal_sweep_equals_sequential_ldlq():
    tile = torch.randn(256, 192)
    U_H = sample_unit_upper_triangular(192)
    U_G = torch.stack([sample_unit_upper_triangular(128), sample_unit_upper_triangular(128)])
    rates = torch.randint(4, 9, (4, 3), dtype=torch.uint8)
    bf16_codebook = codebook("bf16", 8)

    expected_error = torch.zeros_like(tile)
    dense_U_G = torch.block_diag(*U_G)
    for i, j in itertools.product(range(16), range(12)):
        ring = slice(16 * i, 16 * i + 16), slice(16 * j, 16 * j + 16)
        target = (tile + dense_U_G.T @ expected_error @ U_H)[ring]
        _, decoded = search_trellis(to_ring_order(target), rates[i // 4, j // 4][None], bf16_codebook)
        expected_error[ring] = tile[ring] - from_ring_order(decoded)[0]

    _, (error,), _ = quantize_tiles_ldlq(tile[None], U_H[None], U_G[None], rates[None], bf16_codebook)
    assert (error == expected_error).float().mean() > 0.9  # a different summation order can change a near tie
