"""The codes' tables before any training: Gaussian pairs, Gaussian quantiles, and set-partitioned E2M1 pairs."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from tessera.format.rungs import PAIR_TABLE_SHAPE, SCALAR_TABLE_SHAPE, WIDE_TABLE_SHAPE, Family
from tessera.kernels.code import E2M1_MAGNITUDES, Grid
from tessera.kernels.reference import GRID_DTYPES, INT8_MAX

# The RMS of a tile, in units of its grid. At 32 the INT8 range ends near 4 standard deviations, like the other tables.
# That is also where the sum of its rounding and clipping errors is least.
TILE_RMS: dict[Grid, float] = {"e2m1": 1, "e4m3": 1, "int8": 32, "bf16": 1}

# By table shape. A trellis with few states does best on a table somewhat wider than its unit Gaussian source.
STANDARD_DEVIATIONS = {PAIR_TABLE_SHAPE: 1.13, SCALAR_TABLE_SHAPE: 1.18, WIDE_TABLE_SHAPE: 1.25}

# By whether the tile is rotated. A rotated tile's blocks have similar norms, and get every E4M3 value of two octaves.
BLOCK_SCALES: dict[bool, NDArray[np.float32]] = {
    True: np.array([13, 14, 15, 16, 18, 20, 22, 24, 26, 28, 30, 32, 36, 40, 44, 48], np.float32) / np.float32(64),
    False: np.array([8, 11, 13, 15, 18, 20, 22, 24, 28, 32, 36, 44, 56, 80, 112, 160], np.float32) / np.float32(64),
}


def _sample_nested_permutation(count: int, generator: np.random.RandomState) -> NDArray[np.intp]:
    """Return a random permutation of range(count) that maps residue classes mod 2^j to residue classes, for every j."""
    permutation = np.arange(count)
    for j in range(count.bit_length() - 1):
        permutation ^= generator.randint(0, 2, 1 << j)[np.arange(count) & ((1 << j) - 1)] << j
    return permutation


def _build_gaussian_pairs(row_count: int, generator: np.random.RandomState) -> NDArray[np.float64]:
    """Return [row_count, 2] points on a golden-angle spiral, so that each residue class covers the Gaussian evenly."""
    indices = _sample_nested_permutation(row_count, generator)
    radii = np.sqrt(-2 * np.log1p(-(indices + 0.5) / row_count))
    angles = indices * math.pi * (3 - math.sqrt(5))
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], 1)


def _build_e2m1_pairs(row_count: int, generator: np.random.RandomState) -> NDArray[np.float64]:
    """Return [row_count, 2]: copies of all 16 x 16 pairs of E2M1 values, in Ungerboeck's set partitioning.

    At 4 bits a subset is one whole copy. Each half bit less halves it in a checkerboard pattern.
    """
    values = np.array([*(-value for value in reversed(E2M1_MAGNITUDES)), *E2M1_MAGNITUDES])
    labels = np.stack([_sample_nested_permutation(256, generator) for _ in range(row_count // 256)], 1).ravel()
    even_bits, odd_bits = (sum((labels >> (2 * k + parity) & 1) << k for k in range(4)) for parity in (0, 1))
    return np.stack([values[(even_bits + odd_bits) % 16], values[odd_bits]], 1)


def round_to_grid(points: torch.Tensor, family: Family) -> NDArray[np.float32]:
    """Round `points` to the dtype of the tiles of `family`, and return them as float32."""
    if family.grid == "int8":
        points = points.round().clamp(-INT8_MAX, INT8_MAX)
    return points.float().to(GRID_DTYPES[family.grid]).float().numpy()


def build_untrained_table(shape: tuple[int, int], family: Family) -> NDArray[np.float32]:
    """Return the deterministic table of `shape`, (2^Q, V), with values on the grid of `family`."""
    row_count, _ = shape
    generator = np.random.RandomState(0)  # the only generator whose stream NumPy keeps stable across versions
    if family.grid == "e2m1":
        return round_to_grid(torch.from_numpy(_build_e2m1_pairs(row_count, generator)), family)
    tile_rms = TILE_RMS[family.grid]
    if shape == PAIR_TABLE_SHAPE:
        pairs = _build_gaussian_pairs(row_count, generator) * STANDARD_DEVIATIONS[shape]
        return round_to_grid(torch.from_numpy(pairs * tile_rms), family)
    quantiles = torch.special.ndtri((torch.arange(row_count, dtype=torch.float64)[:, None] + 0.5) / row_count)
    quantiles *= tile_rms
    if family.rotated:
        return round_to_grid(quantiles * STANDARD_DEVIATIONS[shape], family)
    # The classic window has no multiplier to hash it, so its table is shuffled instead.
    return round_to_grid(quantiles[generator.permutation(row_count)], family)
