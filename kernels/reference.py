"""Decoding, dequantization and matrix multiplication in plain torch: the reference for every kernel.

To decode is to turn bits into a tile of grid values. To dequantize is also to undo the rotations and apply the scales.
R and C are a matrix's row and column counts, padded to whole cells.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from tessera.kernels.code import (
    CELL_RINGS,
    CELL_SIZE,
    CELL_WORDS,
    E2M1_MAGNITUDES,
    RING_SIZE,
    RING_WEIGHTS,
    RING_WORDS,
    SCALE_BLOCK_SIZE,
    Code,
    Codebook,
    Grid,
    count_cells,
)
from tessera.kernels.footprint import Extent

# An E2M1 value times its E4M3 block scale is exact in bfloat16.
GRID_DTYPES: dict[Grid, torch.dtype] = {
    "e2m1": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "int8": torch.int8,
    "bf16": torch.bfloat16,
}
E2M1_MAX = E2M1_MAGNITUDES[-1]
E4M3_MAX = 448.0
INT8_MAX = 127.0
# The grids whose activations have a scale per token, and the value that a token's maximum magnitude is scaled to.
TOKEN_MAXIMA: dict[Grid, float] = {"e4m3": E4M3_MAX, "int8": INT8_MAX}
# The candidates for a rotated NVFP4 activation block's scale, besides the standard 1 / 6, relative to its maximum.
BLOCK_SCALE_FACTORS = (1 / 4, 1 / 4.4, 1 / 6.6)
MIN_TOKEN_SCALE = 2.0**-100  # prevents division by zero for an all-zero token

# `decode_grid_values`, or a faster function with bit-identical results.
type TrellisDecoder = Callable[[CodedMatrix], Tensor]


@dataclass(frozen=True)
class CodedMatrix:
    """A trellis-coded matrix: W = diag(row_scales) . Had . tile . Had . diag(column_scales), cropped to its shape.

    It implements `weights.QuantizedWeight`, which documents the methods.

    Attributes:
        rates: uint8 [R / 64, C / 64], half bits per weight.
        words: int32, the concatenated rings of all cells, with cells in row-major order. A word's top bit is first.
        row_scales: bfloat16 [R], zero in the padding.
        column_scales: bfloat16 [C], zero in the padding.
        scale_indices: On the E2M1 grid, uint8 [R, C / 32]: for each 16 weights of a row, a 4-bit index into the
            codebook's block scales. The earlier block is in the low nibble.
    """

    codebook: Codebook
    rows: int
    columns: int
    rates: Tensor
    words: Tensor
    row_scales: Tensor
    column_scales: Tensor
    scale_indices: Tensor | None = None

    @property
    def grid(self) -> Grid:
        return self.codebook.grid

    @property
    def extent(self) -> Extent:
        return Extent(self.rows, self.columns, (len(self.words) // CELL_WORDS,))

    @property
    def input_scale(self) -> float:
        return float(self.column_scales.abs().max()) or 1

    @property
    def stages(self) -> tuple[Self]:
        return (self,)

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            rates=self.rates.to(device),
            words=self.words.to(device),
            row_scales=self.row_scales.to(device),
            column_scales=self.column_scales.to(device),
            scale_indices=None if self.scale_indices is None else self.scale_indices.to(device),
        )

    def slice_rows(self, start: int, row_count: int) -> Self:
        row_count = min(row_count, self.rows - start)
        start_block = start // CELL_SIZE
        stop_block = count_cells(start + row_count)
        start_word = CELL_WORDS * int(self.rates[:start_block].sum())
        stop_word = CELL_WORDS * int(self.rates[:stop_block].sum())
        padded_rows = slice(start, stop_block * CELL_SIZE)
        return replace(
            self,
            rows=row_count,
            rates=self.rates[start_block:stop_block],
            words=self.words[start_word:stop_word],
            row_scales=self.row_scales[padded_rows],
            scale_indices=None if self.scale_indices is None else self.scale_indices[padded_rows],
        )

    def dequantize(self, decoder: TrellisDecoder | None = None) -> Tensor:
        return dequantize_weight(self, decoder or decode_grid_values)

    def decode_native_layout(self, decoder: TrellisDecoder | None = None) -> tuple[Tensor, ...]:
        assert not self.codebook.rotated, "a rotated matrix has no native layout"
        decoder = decoder or decode_grid_values
        row_scales = self.row_scales[: self.rows].float() * self.column_scales[0].float()
        if self.grid in TOKEN_MAXIMA:
            return row_scales, decode_tile(self, decoder).view(torch.uint8)[: self.rows, : self.columns]
        nibbles, block_scales = decode_nvfp4(self, decoder)
        return (
            row_scales,
            nibbles[: self.rows, : self.columns // 2],
            block_scales.view(torch.uint8)[: self.rows, : self.columns // SCALE_BLOCK_SIZE],
        )

    def apply_linear(self, x: Tensor) -> Tensor:
        return apply_linear(x, self)


@cache
def get_hadamard_matrix(device: torch.device) -> Tensor:
    """Return Sylvester's 64 x 64 Hadamard matrix divided by 8, on `device`. It is symmetric and its own inverse."""
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(CELL_SIZE)] for i in range(CELL_SIZE)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=torch.float32, device=device) / 8


def rotate_last_axis(x: Tensor) -> Tensor:
    """Multiply each block of 64 along the last axis of `x` by the Hadamard matrix."""
    return (x.reshape(-1, CELL_SIZE) @ get_hadamard_matrix(x.device).to(x.dtype)).view(x.shape)


def rotate_both_axes(matrix: Tensor) -> Tensor:
    """Return Had . matrix . Had over the last two axes, where Had is block-diagonal."""
    row_blocks = rotate_last_axis(matrix).view(-1, CELL_SIZE, matrix.shape[-1])
    return (get_hadamard_matrix(matrix.device).to(matrix.dtype) @ row_blocks).view(matrix.shape)


def to_ring_order(blocks: Tensor) -> Tensor:
    """Flatten `blocks` [..., 16, 16] to [ring_count, 256]: each block's left half by rows, then its right half."""
    return blocks.reshape(-1, RING_SIZE, 2, RING_SIZE // 2).transpose(1, 2).reshape(-1, RING_WEIGHTS)


def from_ring_order(rings: Tensor) -> Tensor:
    """Invert `to_ring_order`: reshape `rings` [..., 256] to [ring_count, 16, 16]."""
    return rings.reshape(-1, 2, RING_SIZE, RING_SIZE // 2).transpose(1, 2).reshape(-1, RING_SIZE, RING_SIZE)


def arrange_tile(rings: Tensor, column_block_count: int) -> Tensor:
    """Arrange `rings` [cell_count, 16, 256], in stored order, as a tile that is `column_block_count` cells wide."""
    rings_per_side = CELL_SIZE // RING_SIZE
    shape = -1, column_block_count, rings_per_side, rings_per_side, 2, RING_SIZE, RING_SIZE // 2
    return rings.reshape(shape).permute(0, 2, 5, 1, 3, 4, 6).reshape(-1, column_block_count * CELL_SIZE)


def compute_word_indices(rates: Tensor, rate: int) -> Tensor:
    """Locate the cells that have `rate` in the words of a matrix whose cells have `rates`.

    Returns:
        int64 [matching_cell_count, rate * CELL_WORDS].
    """
    word_counts = rates.flatten().long() * CELL_WORDS
    starts = (word_counts.cumsum(0) - word_counts)[rates.flatten() == rate]
    return starts[:, None] + torch.arange(rate * CELL_WORDS, device=rates.device)


def decode_rings(words: Tensor, code: Code) -> Tensor:
    """Decode int32 `words` [ring_count, word_count] with `code`, to float32 [ring_count, 256] in ring order."""
    last_bits = torch.arange(code.step_bits - 1, 32 * words.shape[1], code.step_bits, device=words.device)
    unsigned = words.long() & 0xFFFFFFFF
    word_pairs = (unsigned.roll(1, dims=1) << 32) | unsigned  # each word below its circular predecessor
    # One buffer holds the windows, then their hashes, then the table rows. Older bits do not reach a hash's L bits.
    indices = word_pairs.gather(1, (last_bits >> 5).expand(len(words), -1))
    indices >>= ~last_bits & 31
    indices *= code.multiplier
    indices &= 2**code.window_bits - 1
    indices <<= code.index_bits
    indices >>= code.window_bits
    # Selecting from one dimension is four times as fast as from two, so a pair of values is read as one integer.
    table_dtype = torch.int64 if code.values_per_step == 2 else torch.float32
    table = torch.from_numpy(code.table).to(words.device).view(table_dtype).squeeze(1)
    return table.index_select(0, indices.flatten()).view(torch.float32).view(len(words), -1)


def decode_grid_values(matrix: CodedMatrix) -> Tensor:
    """Decode the words of `matrix` to float32 [R, C], before any scale or rotation."""
    rates = matrix.rates.flatten().long()
    word_groups = matrix.words.view(-1, CELL_WORDS)  # a cell has as many as its rate
    group_rates = rates.repeat_interleave(rates, output_size=len(word_groups))
    rings = torch.empty(len(rates), CELL_RINGS, RING_WEIGHTS, dtype=torch.float32, device=rates.device)
    for rate in rates.unique().tolist():
        words = word_groups[group_rates == rate].view(-1, rate * RING_WORDS)
        rings[rates == rate] = decode_rings(words, matrix.codebook.codes[rate]).view(-1, CELL_RINGS, RING_WEIGHTS)
    return arrange_tile(rings, matrix.rates.shape[1])


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Pack `nibbles` [..., n] into uint8 [..., n / 2], with the earlier of each pair in the low four bits."""
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).byte()


def _decode_block_scales(matrix: CodedMatrix) -> Tensor:
    """Return float32 [R, C / 16]."""
    packed = matrix.scale_indices
    table = matrix.codebook.block_scales
    assert packed is not None and table is not None, "only the E2M1 grid has block scales"
    return torch.from_numpy(table).to(packed.device)[torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()]


def _decode_float_tile(matrix: CodedMatrix, decoder: TrellisDecoder) -> Tensor:
    values = decoder(matrix)
    if matrix.grid == "e2m1":
        values.view(len(values), -1, SCALE_BLOCK_SIZE).mul_(_decode_block_scales(matrix)[..., None])
    return values


def decode_tile(matrix: CodedMatrix, decoder: TrellisDecoder = decode_grid_values) -> Tensor:
    """Decode `matrix` with `decoder` to [R, C] in the grid's dtype, with block scales applied."""
    return _decode_float_tile(matrix, decoder).to(GRID_DTYPES[matrix.grid])


def decode_nvfp4(matrix: CodedMatrix, decoder: TrellisDecoder = decode_grid_values) -> tuple[Tensor, Tensor]:
    """Decode an E2M1 `matrix` with `decoder` to the standard NVFP4 layout.

    Returns:
        uint8 [R, C / 2] nibbles, and E4M3 [R, C / 16] block scales.
    """
    values = decoder(matrix)
    magnitudes = values.abs()
    # The index in E2M1_MAGNITUDES is piecewise linear, because their spacing doubles at 2 and at 4.
    indices = (2 * magnitudes).minimum(magnitudes + 2).minimum(magnitudes / 2 + 4)
    nibbles = pack_nibbles(indices.byte() + 8 * values.signbit().byte())
    return nibbles, _decode_block_scales(matrix).to(torch.float8_e4m3fn)


def dequantize_weight(matrix: CodedMatrix, decoder: TrellisDecoder = decode_grid_values) -> Tensor:
    """Decode `matrix` with `decoder`, then rotate and scale it to float32 [rows, columns] on its own device."""
    tile = _decode_float_tile(matrix, decoder)
    weight = rotate_both_axes(tile) if matrix.codebook.rotated else tile
    weight.mul_(matrix.row_scales[:, None].float()).mul_(matrix.column_scales.float())
    return weight[: matrix.rows, : matrix.columns].contiguous()


def round_to_e2m1(x: Tensor) -> Tensor:
    """Round `x` to the nearest E2M1 value, with ties to even and saturation at 6."""
    x = x.clamp(-E2M1_MAX, E2M1_MAX)
    spacing = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / spacing).round() * spacing


def _round_blocks(blocks: Tensor, scales: Tensor) -> Tensor:
    """Round `scales` [..., 1] to E4M3, and `blocks` [..., 16] to E2M1 values times those."""
    scales = scales.clamp_max(E4M3_MAX).to(torch.float8_e4m3fn).float()
    return round_to_e2m1(torch.where(scales > 0, blocks / scales, 0)) * scales


def round_to_nvfp4(x: Tensor, search_scales: bool = False) -> Tensor:
    """Round float32 `x` [..., C] to NVFP4 with a global scale of 1.

    Each block of 16 values shares an E4M3 scale. The standard one is nearest to a sixth of its maximum magnitude.
    With `search_scales`, each of BLOCK_SCALE_FACTORS in turn replaces it if that reduces the block's squared error.
    """
    blocks = x.unflatten(-1, (-1, SCALE_BLOCK_SIZE))
    absmax = blocks.abs().amax(-1, keepdim=True)
    best = _round_blocks(blocks, absmax / E2M1_MAX)
    for factor in BLOCK_SCALE_FACTORS if search_scales else ():
        candidate = _round_blocks(blocks, absmax * factor)
        error, best_error = ((values - blocks).square().sum(-1, keepdim=True) for values in (candidate, best))
        best = torch.where(error < best_error, candidate, best)
    return best.flatten(-2)


def quantize_activations(x: Tensor, grid: Grid, rotated: bool = False) -> tuple[Tensor, Tensor]:
    """Quantize float32 `x` [token_count, C] to `grid`.

    For E2M1 the encoder has folded the calibrated global scale into the column scales. Only a `rotated` input has
    its block scales searched, since an unrotated matrix must give the results of a stock runtime.

    Returns:
        The values in the grid's dtype, and float32 [token_count, 1] scales, which are 1 except for E4M3 and INT8.
    """
    if grid not in TOKEN_MAXIMA:
        return (round_to_nvfp4(x, rotated) if grid == "e2m1" else x).bfloat16(), torch.ones_like(x[:, :1])
    scales = (x.abs().amax(1, keepdim=True) / TOKEN_MAXIMA[grid]).clamp_min(MIN_TOKEN_SCALE)
    values = x / scales
    return (values.round() if grid == "int8" else values).to(GRID_DTYPES[grid]), scales


def multiply_tile(
    x: Tensor, tile: Tensor, row_scales: Tensor, column_scales: Tensor, grid: Grid, rotated: bool = True
) -> Tensor:
    """Scale, rotate and quantize `x`, multiply it by `tile`, then rotate and scale the product.

    Args:
        x: [token_count, columns].
        tile: [R, C], decoded, with block scales applied.
        row_scales: [R].
        column_scales: [C].
        grid: The format that `x` is quantized to.
        rotated: Whether to apply the two Hadamard rotations.

    Returns:
        float32 [token_count, R].
    """
    scaled = pad(x.float(), (0, len(column_scales) - x.shape[1])) * column_scales
    values, token_scales = quantize_activations(rotate_last_axis(scaled) if rotated else scaled, grid, rotated)
    y = values.float() @ tile.float().T * token_scales
    return (rotate_last_axis(y) if rotated else y) * row_scales


def apply_linear(x: Tensor, matrix: CodedMatrix, bias: Tensor | None = None) -> Tensor:
    """Return x W^T + bias for the W of `matrix`, with `x` quantized as it is when served.

    Args:
        x: [token_count, columns].
        bias: [rows].

    Returns:
        [token_count, rows] in the dtype of `x`.
    """
    rotated = matrix.codebook.rotated
    tile = _decode_float_tile(matrix, decode_grid_values)
    y = multiply_tile(x, tile, matrix.row_scales, matrix.column_scales, matrix.grid, rotated)
    y = y[:, : matrix.rows]
    return (y if bias is None else y + bias).to(x.dtype)
