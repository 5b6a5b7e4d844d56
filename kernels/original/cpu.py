"""The CPU backend for column matrices. It dequantizes a range of rows at a time, and multiplies that as a tile."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from tessera.kernels.code import CELL_SIZE
from tessera.kernels.columns import GROUP_BITS, TAPS
from tessera.kernels.cpu.backend import CpuBackend, view_as_unsigned
from tessera.kernels.cpu.loops import Array, round_to_bf16, u64, widen_bf16
from tessera.kernels.footprint import SLAB_WIDTH
from tessera.kernels.original.layout import PackedColumnWeights

# The subset that the convolutional code selects for each value of its 7-bit shift register.
SUBSETS = np.array(
    [sum((register & taps).bit_count() % 2 << bit for bit, taps in enumerate(TAPS)) for register in range(128)]
)


@njit(inline="always")
def _read_bits(slab_words: Array, last_bit: int, position: int) -> Any:
    """Return at least 32 bits of the column at `position` in a slab, with `last_bit` as the least significant."""
    index = u64(SLAB_WIDTH * (last_bit >> 5) + position)
    previous_word = u64(slab_words[index - u64(SLAB_WIDTH * (last_bit >= 32))])
    return (previous_word << u64(32) | u64(slab_words[index])) >> u64(~last_bit & 31)


@njit(cache=True)
def _dequantize_window_slab(
    slab_words: Array, columns: Array, table: Array, rate: int, window_bits: int, first_row: int, output: Array
) -> None:
    """Write a slab's CELL_SIZE rows from `first_row` on into its `columns` of `output`."""
    mask = u64((1 << window_bits) - 1)
    column_count = (columns >= 0).sum()
    for row in range(CELL_SIZE):
        last_bit = 31 + (first_row + row + 1) * rate // 4
        for position in range(column_count):
            output[row, u64(columns[position])] = table[_read_bits(slab_words, last_bit, position) & mask]


@njit(cache=True)
def _dequantize_trellis_slab(
    slab_words: Array, first_column: int, table: Array, scale_indices: Array, first_row: int, output: Array
) -> None:
    """Write an E2M1 slab's CELL_SIZE rows from `first_row` on into `output`, from `first_column` on."""
    for position in range(SLAB_WIDTH):
        register = np.int64(0)
        for group in range(-6, CELL_SIZE // 4):  # the six earlier groups only fill the shift register
            last_bit = 95 + GROUP_BITS * (first_row // 4 + group + 1)
            field = np.int64(_read_bits(slab_words, last_bit, position) & u64(0x7FFF))
            register = register >> 1 | field >> 14 << 6
            for i in range(4 if group >= 0 else 0):
                row = 4 * group + i
                pair = field & 255 if i > 1 else (SUBSETS[register] - (field >> 6) & 3) << 6 | field >> 8 & 63
                scale = table[512 + (scale_indices[row, first_column >> 5] >> (first_column >> 2 & 4) & 15)]
                value = widen_bf16(table[2 * pair + i % 2]) * widen_bf16(scale)
                output[row, first_column + position] = round_to_bf16(value)


@njit(parallel=True, cache=True)
def _dequantize_row_blocks(
    words: Array,
    entries: Array,
    column_order: Array,
    tables: Array,
    table_metadata: Array,
    row_blocks: Array,
    scale_indices: Array,
    first_block: int,
    tile: Array,
) -> None:
    """Fill `tile` with the row blocks from `first_block` on. The other parameters are the fields of ColumnSlabs."""
    for index in prange(len(tile) // CELL_SIZE):
        global_block = first_block + np.int64(index)
        expert, block = divmod(global_block, len(row_blocks))
        member_count = row_blocks[-1, 0] + 1
        matrix = expert * member_count + row_blocks[block, 0]
        first_row = row_blocks[block, 1] * CELL_SIZE
        output = tile[index * CELL_SIZE : (index + 1) * CELL_SIZE]
        table = tables[table_metadata[matrix, 0] :]
        for slab in range(entries.shape[1]):
            rate = entries[matrix, slab] & 255
            slab_words = words[(entries[matrix, slab] >> 8) * SLAB_WIDTH :]
            if rate == GROUP_BITS:
                block_indices = scale_indices[global_block * CELL_SIZE :]
                _dequantize_trellis_slab(slab_words, slab * SLAB_WIDTH, table, block_indices, first_row, output)
            elif rate:
                columns = column_order[matrix, slab * SLAB_WIDTH : (slab + 1) * SLAB_WIDTH]
                _dequantize_window_slab(slab_words, columns, table, rate, table_metadata[matrix, 1], first_row, output)


class ColumnCpuBackend(CpuBackend):
    """Multiplies by one module's column matrices on the CPU."""

    packed: PackedColumnWeights

    def dequantize_rows(self, rows: slice) -> Tensor:
        """Return `rows`, which are whole row blocks, as BF16 [row count, padded columns] without row scales."""
        slabs = self.packed.slabs
        tile = slabs.tables.new_empty(rows.stop - rows.start, self.packed.padded_columns)
        tile[:, self.packed.columns :] = 0
        _dequantize_row_blocks(
            view_as_unsigned(slabs.words),
            slabs.entries.numpy(),
            slabs.column_order.numpy(),
            view_as_unsigned(slabs.tables),
            slabs.table_metadata.numpy(),
            slabs.row_blocks.numpy(),
            np.zeros((0, 0), np.uint8) if slabs.scale_indices is None else slabs.scale_indices.numpy(),
            rows.start // CELL_SIZE,
            view_as_unsigned(tile),
        )
        return tile

    def dequantize_tile(self, dtype: torch.dtype) -> Tensor:
        """Return all weights as `dtype` [experts * padded rows, padded columns], without row scales."""
        return self.dequantize_rows(slice(0, self.packed.row_scales.numel())).to(dtype)

    def multiply(self, x: Tensor, choices: Tensor | None) -> tuple[str, Tensor]:
        """Multiply as CpuBackend does, and return the column route's name with the product."""
        _, y = super().multiply(x, choices)
        return "cpu-column-decode" if choices is None else "cpu-column-grouped", y
