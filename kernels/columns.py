"""The reference decoder, in plain torch, for tessera-quant's matrices, in which each column is its own bit stream."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tessera.kernels.code import E2M1_MAGNITUDES, SCALE_BLOCK_SIZE, Grid
from tessera.kernels.footprint import Extent
from tessera.kernels.reference import TrellisDecoder, multiply_tile, pack_nibbles

E2M1_VALUES = (*E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES))

# On the E2M1 grid, a group of four rows takes 15 bits. From the top, the fields are u (1), a (6), k (2) and b (6).
GROUP_BITS = 15
# The generator polynomials of a convolutional code on the last seven u bits. Each gives one bit of a subset index.
TAPS = (0o133, 0o171)
CONSTRAINT_LENGTH = 7


@dataclass(frozen=True)
class ColumnMatrix:
    """A column-coded matrix: W = diag(row_scales) . tile. Each column's stream starts from a state of zero.

    It implements `weights.QuantizedWeight`, which documents the methods. It has no rings, so they ignore `decoder`.

    Attributes:
        top: The row of the streams at which this matrix starts.
        table: A window's 2^L values, as E4M3 bytes or bfloat16. On the E2M1 grid, four subsets of 64 nibble pairs.
        words: int32. A word's top bit is first.
        starts: int64 [columns], the bit offset of each stream.
        rates: [columns], the bits per four rows of each stream.
        row_scales: float32 [rows].
        input_scale: Multiplies the input while it is quantized.
        scale_indices: On the E2M1 grid, uint8 [rows, columns / 16] indices into `block_scales`.
        block_scales: float32.
    """

    grid: Grid
    rows: int
    columns: int
    top: int
    table: Tensor
    words: Tensor
    starts: Tensor
    rates: Tensor
    row_scales: Tensor
    input_scale: float
    scale_indices: Tensor
    block_scales: Tensor

    @property
    def window_bits(self) -> int:
        """L: the number of bits that index `table`."""
        return len(self.table).bit_length() - 1

    @property
    def extent(self) -> Extent:
        column_counts = {rate: count for rate, count in enumerate(self.rates.bincount().tolist()) if count}
        return Extent(self.rows, self.columns, column_rates=column_counts)

    @property
    def stages(self) -> tuple[Self]:
        return (self,)

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            table=self.table.to(device),
            words=self.words.to(device),
            starts=self.starts.to(device),
            rates=self.rates.to(device),
            row_scales=self.row_scales.to(device),
            scale_indices=self.scale_indices.to(device),
            block_scales=self.block_scales.to(device),
        )

    def slice_rows(self, start: int, row_count: int) -> Self:
        row_count = min(row_count, self.rows - start)
        return replace(
            self,
            rows=row_count,
            top=self.top + start,
            row_scales=self.row_scales[start : start + row_count],
            scale_indices=self.scale_indices[start : start + row_count],
        )

    def dequantize(self, decoder: TrellisDecoder | None = None) -> Tensor:
        return dequantize_columns(self, self.row_scales)

    def decode_native_layout(self, decoder: TrellisDecoder | None = None) -> tuple[Tensor, ...]:
        if self.grid == "e4m3":
            return self.row_scales, decode_codes(self)
        block_scales = self.block_scales.to(torch.float8_e4m3fn).view(torch.uint8)[self.scale_indices.long()]
        return self.row_scales, pack_nibbles(decode_codes(self)), block_scales

    def apply_linear(self, x: Tensor) -> Tensor:
        tile = dequantize_columns(self, torch.ones_like(self.row_scales))
        row_scales = self.row_scales / self.input_scale
        column_scales = torch.full_like(x[0], self.input_scale)
        return multiply_tile(x, tile, row_scales, column_scales, self.grid, rotated=False)


def read_bits_before(
    matrix: ColumnMatrix, end_offsets: Tensor, bit_count: int, columns: Tensor | slice = slice(None)
) -> Tensor:
    """Read bit fields from the streams of `matrix`. Bits before the start of a stream read as zero.

    Args:
        end_offsets: int64 [field_count, 1 or column_count], the exclusive end of each field within its stream.
        bit_count: The width of each field, at most 32.
        columns: The streams to read.

    Returns:
        int64 [field_count, column_count].
    """
    last_bits = matrix.starts[columns] + end_offsets - 1
    max_index = len(matrix.words) - 1
    older = matrix.words[((last_bits >> 5) - 1).clamp_(0, max_index)].long()
    newer = matrix.words[(last_bits >> 5).clamp_(0, max_index)].long()
    return ((older << 32 | newer & 0xFFFFFFFF) >> (~last_bits & 31)) & ((1 << end_offsets.clamp(0, bit_count)) - 1)


def _decode_e2m1_nibbles(matrix: ColumnMatrix) -> Tensor:
    history = CONSTRAINT_LENGTH - 1  # earlier groups, whose u bits are still in the shift register
    groups = torch.arange(matrix.top // 4 - history, (matrix.top + matrix.rows) // 4, device=matrix.words.device)
    fields = read_bits_before(matrix, GROUP_BITS * (groups[:, None] + 1), GROUP_BITS)
    registers = (fields >> 14).unfold(0, CONSTRAINT_LENGTH, 1)
    fields = fields[history:]
    low_bit, high_bit = (
        registers[..., [bit for bit in range(CONSTRAINT_LENGTH) if taps >> bit & 1]].sum(-1) & 1 for taps in TAPS
    )
    # The first pair is entry a of subset (code output - k) mod 4. The second is entry b of subset k: the low 8 bits.
    first_indices = (((low_bit + 2 * high_bit - (fields >> 6)) & 3) << 6) | ((fields >> 8) & 63)
    pairs = matrix.table[torch.stack([first_indices, fields & 255], 1)]
    return torch.stack([pairs >> 4, pairs & 15], 2).flatten(0, 2)


def decode_codes(matrix: ColumnMatrix) -> Tensor:
    """Decode `matrix` to unscaled [rows, columns] codes: E2M1 nibbles, E4M3 bytes or bfloat16 values."""
    if matrix.grid == "e2m1":
        return _decode_e2m1_nibbles(matrix)
    rows = torch.arange(matrix.top, matrix.top + matrix.rows, device=matrix.words.device)
    return matrix.table[read_bits_before(matrix, (rows[:, None] + 1) * (matrix.rates // 4), matrix.window_bits)]


def convert_codes_to_float(codes: Tensor, grid: Grid) -> Tensor:
    """Return the float32 values of `codes`, which are in the format of `grid` as `decode_codes` returns it."""
    if grid == "e2m1":
        return torch.tensor(E2M1_VALUES, dtype=torch.float32, device=codes.device)[codes.long()]
    return (codes.view(torch.float8_e4m3fn) if grid == "e4m3" else codes).float()


def dequantize_columns(matrix: ColumnMatrix, row_scales: Tensor) -> Tensor:
    """Dequantize `matrix` to float32 [rows, columns], with float32 `row_scales` [rows] instead of its own.

    The block and row scales are multiplied together first. That order determines the last bit of the result.
    """
    scales = row_scales[:, None]
    if matrix.grid == "e2m1":
        scales = (matrix.block_scales[matrix.scale_indices.long()] * scales).repeat_interleave(SCALE_BLOCK_SIZE, 1)
    return convert_codes_to_float(decode_codes(matrix), matrix.grid) * scales
