"""Random matrices for tests and benchmarks. Any bits are a valid stream, so no encoder is needed."""

import torch
from torch import Tensor

from tessera.kernels.code import CELL_SIZE, CELL_WORDS, SCALE_BLOCK_SIZE, Codebook, count_cells
from tessera.kernels.reference import CodedMatrix


def _sample_scales(length: int, generator: torch.Generator) -> Tensor:
    """Return `length` signed bfloat16 scales of magnitude 1/32 or more, zero-padded to whole cells."""
    scales = torch.randn(CELL_SIZE * count_cells(length), generator=generator)
    scales = (scales + scales.sign()) / 32
    scales[length:] = 0
    return scales.bfloat16()


def random_matrix(codebook: Codebook, rows: int, columns: int, rates: Tensor, seed: int = 0) -> CodedMatrix:
    """Return a [rows, columns] matrix with random words and scales, on the CPU.

    Args:
        codebook: Must have a code for each of `rates`.
        rates: Integers [ceil(rows / 64), ceil(columns / 64)], each cell's half bits per weight.
        seed: Seeds everything but the column scales. Those depend only on `columns`, so that matrices of equal width
            can be members of one module.
    """
    generator = torch.Generator().manual_seed(seed + 1)
    word_count = CELL_WORDS * int(rates.sum())
    words = torch.randint(-(2**31), 2**31, (word_count,), generator=generator, dtype=torch.int32)
    row_scales = _sample_scales(rows, generator)
    column_scales = _sample_scales(columns, torch.Generator().manual_seed(0))
    scale_indices = None
    if codebook.grid == "e2m1":
        shape = len(row_scales), len(column_scales) // (2 * SCALE_BLOCK_SIZE)
        scale_indices = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    return CodedMatrix(codebook, rows, columns, rates.to(torch.uint8), words, row_scales, column_scales, scale_indices)
