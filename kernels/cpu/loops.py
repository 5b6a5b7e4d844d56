"""The CPU backend's inner loops. Numba has no BF16 type, so BF16 arrays are passed as their uint16 bit patterns.

A row block is 64 rows of the tile, and C is its padded column count. Each loop writes into its last arguments.
"""

from typing import Any

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from tessera.kernels.code import CELL_RINGS, CELL_SIZE, CELL_WORDS, RING_SIZE, SCALE_BLOCK_SIZE
from tessera.kernels.reference import BLOCK_SCALE_FACTORS, E2M1_MAX, E4M3_MAX, INT8_MAX, MIN_TOKEN_SCALE
from tessera.kernels.stack import RATE_BITS, RATE_MASK

type Array = NDArray[Any]

u64 = np.uint64
u32 = np.uint32
f32 = np.float32

BF16_NAN = 0x7FC0
FLOAT32_EXPONENT_MASK = 0x7F800000
# A cell is decoded in SIMD lanes, in stored order. A lane is a quarter of a ring: 8 x 8 weights in whole words.
RING_LANES = 4
LANE_SIZE = RING_SIZE // 2
LANE_COUNT = CELL_RINGS * RING_LANES
ROW_LANES = CELL_SIZE // LANE_SIZE  # that one row of a cell crosses
# Numba unboxes a string argument slowly, so a grid is passed as an integer.
E2M1, E4M3, INT8, BF16 = range(4)
GRID_IDS = {"e2m1": E2M1, "e4m3": E4M3, "int8": INT8, "bf16": BF16}


@njit(inline="always")
def widen_bf16(bits: Any) -> Any:
    """Return the float32 value of the BF16 pattern `bits`."""
    return u32(u32(bits) << u32(16)).view(f32)


@njit(inline="always")
def round_to_bf16(value: Any) -> Any:
    """Return the uint16 pattern of the BF16 nearest to `value`, with ties to even."""
    bits = f32(value).view(u32)
    return np.uint16(BF16_NAN if value != value else (bits + u32(0x7FFF) + (bits >> u32(16) & u32(1))) >> u32(16))


@njit(inline="always")
def _round_to_minifloat(value: Any, mantissa_bits: int, min_exponent: int) -> Any:
    """Round float32 `value` to a narrow format. Adding 1.5 * 2^23 of its ULPs discards every bit below one ULP."""
    exponent = max(u32(f32(value).view(u32) & u32(FLOAT32_EXPONENT_MASK)), u32((127 + min_exponent) << 23))
    offset = u32(exponent + u32((23 - mantissa_bits) << 23 | 1 << 22)).view(f32)
    return (value + offset) - offset


@njit(inline="always")
def _round_to_e4m3(value: Any) -> Any:
    return _round_to_minifloat(value, 3, -6)


@njit(inline="always")
def _round_to_e2m1(value: Any) -> Any:
    return _round_to_minifloat(min(max(value, f32(-E2M1_MAX)), f32(E2M1_MAX)), 1, 0)


@njit(inline="always")
def _find_max_magnitude(row: Array) -> Any:
    """Compare bit patterns as integers, which have the same order as the magnitudes and which vectorize."""
    bits = row.view(np.int32)
    max_bits = np.int32(0)
    for i in range(len(row)):
        max_bits = max(max_bits, np.int32(bits[i] & 0x7FFFFFFF))
    return np.int32(max_bits).view(f32)


@njit(inline="always")
def _apply_butterflies(source: Array, destination: Array) -> None:
    for i in range(CELL_SIZE // 2):
        destination[i] = source[2 * i] + source[2 * i + 1]
        destination[i + CELL_SIZE // 2] = source[2 * i] - source[2 * i + 1]


@njit(inline="always")
def _rotate_row(row: Array) -> None:
    """Apply the fast Hadamard transform to each block in place. Its six stages have one geometry, which vectorizes."""
    scratch = np.empty(CELL_SIZE, f32)
    for start in range(0, len(row), CELL_SIZE):
        block = row[start : start + CELL_SIZE]
        for _ in range(3):
            _apply_butterflies(block, scratch)
            _apply_butterflies(scratch, block)
    for i in range(len(row)):
        row[i] *= f32(0.125)


@njit(inline="always")
def _round_to_scaled_e2m1(value: Any, scale: Any) -> Any:
    """Round `scale` to E4M3, and `value` to an E2M1 value times that."""
    scale = _round_to_e4m3(min(scale, f32(E4M3_MAX)))
    return _round_to_e2m1(value / scale) * scale if scale != 0 else f32(0)


@njit(cache=True, error_model="numpy")
def _compute_block_errors(transposed: Array, scales: Array) -> Array:
    """Return the squared rounding error of each column of `transposed` [16, block_count], with one of `scales`."""
    errors = np.zeros(len(scales), f32)
    for i in range(SCALE_BLOCK_SIZE):
        values = transposed[i]
        for block in range(len(scales)):
            error = _round_to_scaled_e2m1(values[block], scales[block]) - values[block]
            errors[block] += error * error
    return errors


@njit(cache=True, error_model="numpy")
def _round_row_to_nvfp4(row: Array, search_scales: bool) -> None:
    """Apply `reference.round_to_nvfp4` in place."""
    blocks = row.reshape(-1, SCALE_BLOCK_SIZE)
    block_count = len(blocks)
    absmax = np.empty(block_count, f32)
    for block in range(block_count):
        absmax[block] = _find_max_magnitude(blocks[block])
    scales = absmax / f32(E2M1_MAX)
    if search_scales:
        transposed = blocks.T.copy()  # so that the loop over blocks vectorizes
        min_errors = _compute_block_errors(transposed, scales)
        for factor in BLOCK_SCALE_FACTORS:
            candidates = absmax * f32(factor)
            errors = _compute_block_errors(transposed, candidates)
            for block in range(block_count):
                if errors[block] < min_errors[block]:
                    min_errors[block] = errors[block]
                    scales[block] = candidates[block]
    for block in range(block_count):
        for i in range(SCALE_BLOCK_SIZE):
            blocks[block, i] = _round_to_scaled_e2m1(blocks[block, i], scales[block])


@njit(parallel=True, cache=True, error_model="numpy")
def transform_input(
    x: Array, column_scales: Array, rotated: bool, grid_id: int, activations: Array, token_scales: Array
) -> None:
    """Scale, rotate and quantize each token.

    Args:
        x: float32 [token_count, columns].
        column_scales: float32 [C].
        rotated: Whether to apply the Hadamard transform.
        grid_id: A value of GRID_IDS.
        activations: Output, BF16 [token_count, C].
        token_scales: Output, float32 [token_count].
    """
    for token in prange(len(x)):
        row = np.zeros(len(column_scales), f32)
        source = x[token]
        destination = activations[token]
        for i in range(len(source)):
            row[i] = source[i] * column_scales[i]
        if rotated:
            _rotate_row(row)
        scale = f32(1)
        if grid_id == E2M1:
            _round_row_to_nvfp4(row, rotated)
        elif grid_id != BF16:
            is_int8 = grid_id == INT8
            scale = max(_find_max_magnitude(row) / f32(INT8_MAX if is_int8 else E4M3_MAX), f32(MIN_TOKEN_SCALE))
            for i in range(len(row)):
                row[i] = np.rint(row[i] / scale) if is_int8 else _round_to_e4m3(row[i] / scale)
        token_scales[token] = scale
        for i in range(len(row)):
            destination[i] = round_to_bf16(row[i])


@njit(inline="always")
def _transform_output_row(
    row: Array, token_scale: Any, row_scales: Array, bias: Array, rotated: bool, y: Array
) -> None:
    if rotated:
        _rotate_row(row)
    for i in range(len(y)):
        y[i] = row[i] * token_scale * row_scales[i] + bias[i]


@njit(parallel=True, cache=True)
def transform_output(sums: Array, token_scales: Array, row_scales: Array, bias: Array, rotated: bool, y: Array) -> None:
    """Rotate and scale each token's sums, and add the bias. All arrays are float32.

    Args:
        sums: [token_count, row_count], for whole row blocks. Overwritten.
        token_scales: [token_count].
        row_scales: [row_count].
        bias: At least [row_count].
        rotated: Whether to apply the Hadamard transform.
        y: Output, [token_count, at most row_count].
    """
    for token in prange(len(y)):
        _transform_output_row(sums[token], token_scales[token], row_scales, bias, rotated, y[token])


@njit(parallel=True, cache=True)
def transform_split_output(
    high: Array, low: Array, token_scales: Array, row_scales: Array, bias: Array, rotated: bool, y: Array
) -> None:
    """Apply `transform_output` to sums that are given as two BF16 terms, `high` and `low`."""
    for token in prange(len(y)):
        row = np.empty(high.shape[1], f32)
        high_row = high[token]
        low_row = low[token]
        for i in range(len(row)):
            row[i] = widen_bf16(high_row[i]) + widen_bf16(low_row[i])
        _transform_output_row(row, token_scales[token], row_scales, bias, rotated, y[token])


@njit(inline="always")
def _transpose_cell(words: Array, first_word: Any, rate: Any, lane_words: Array) -> None:
    """Fill `lane_words`, flat [1 + rate, LANE_COUNT]: each lane's `rate` words, after the previous word of its ring."""
    for i in range(rate):
        for lane in range(LANE_COUNT):
            lane_words[u64(i + 1) * u64(LANE_COUNT) + u64(lane)] = words[first_word + u64(lane) * rate + u64(i)]
    for first_lane in range(0, LANE_COUNT, RING_LANES):
        for i in range(RING_LANES):
            previous_lane = u64(first_lane + (i - 1) % RING_LANES)
            lane_words[u64(first_lane + i)] = lane_words[rate * u64(LANE_COUNT) + previous_lane]


@njit(inline="always")
def _compute_table_rows(lane_words: Array, rate: Any, code: Array, table_rows: Array) -> None:
    """Hash each window to `table_rows`, flat [step_count, LANE_COUNT]. Lanes share their shifts, so this vectorizes."""
    multiplier, index_bits, values_per_step, _ = code
    step_bits = rate * u64(values_per_step) // u64(2)
    index_shift = u32(32 - index_bits) & u32(31)  # masks show the compiler that shifts fit 32 bits
    multiplier = multiplier if index_bits else u32(0)  # a table of one row would need a shift of 32
    for step in range(LANE_SIZE**2 // values_per_step):
        last_bit = u64(step + 1) * step_bits - u64(1)
        start = (last_bit >> u64(5)) * u64(LANE_COUNT)
        shift = u32(last_bit) & u32(31)
        for lane in range(LANE_COUNT):
            previous_word = u32(lane_words[start + u64(lane)] << u32(1))
            word = lane_words[start + u64(LANE_COUNT + lane)]
            window = u32(previous_word << shift) | u32(word >> (shift ^ u32(31)))
            table_rows[u64(step * LANE_COUNT + lane)] = u32(window * multiplier) >> index_shift


@njit(inline="always")
def _look_up_cell(table_rows: Array, table: Array, output: Array, cell: int, lane_width: int, table_width: int) -> None:
    """Copy the `table_rows` of the flat `table` to a `cell` of `output`, a flat row block.

    A lane is `lane_width` elements wide, and a table row `table_width`. The cell is written row by row, because rows
    that are a multiple of 4 KiB apart compete for one set of the L1 cache.
    """
    for row in range(CELL_SIZE):
        start = u64(row * (len(output) // CELL_SIZE) + cell * ROW_LANES * lane_width)
        first_lane = row // RING_SIZE * 2 * ROW_LANES + row // LANE_SIZE % 2  # the row's lanes are 2 apart
        for i in range(ROW_LANES):
            for column in range(lane_width):
                step, table_column = divmod(u64(row % LANE_SIZE * lane_width + column), u64(table_width))
                table_row = u64(table_rows[step * u64(LANE_COUNT) + u64(first_lane + 2 * i)])
                output[start + u64(i * lane_width + column)] = table[table_row * u64(table_width) + table_column]


@njit(cache=True)
def _decode_row_block(words: Array, entries: Array, table: Array, codes: Array, row_block: Array) -> None:
    """Decode one row of `entries` into uint16 `row_block` [64, C]. Unsigned indices skip Numba's wraparound checks."""
    lane_words = np.empty((1 + RATE_MASK) * LANE_COUNT, u32)
    table_rows = np.empty(CELL_SIZE**2, u32)
    output = row_block.reshape(-1)
    output_pairs = output.view(u32)
    pair_table = table[: len(table) // 2 * 2].view(u32)
    for cell in range(len(entries)):
        rate = u64(entries[cell] & RATE_MASK)
        _transpose_cell(words, u64((entries[cell] >> RATE_BITS) * CELL_WORDS), rate, lane_words)
        _compute_table_rows(lane_words, rate, codes[rate], table_rows)
        _, _, values_per_step, table_offset = codes[rate]
        if values_per_step == 2 and table_offset % 2 == 0:  # a pair of values is one element
            _look_up_cell(table_rows, pair_table[table_offset // 2 :], output_pairs, cell, LANE_SIZE // 2, 1)
        elif values_per_step == 1:  # the constant removes a division
            _look_up_cell(table_rows, table[table_offset:], output, cell, LANE_SIZE, 1)
        else:
            _look_up_cell(table_rows, table[table_offset:], output, cell, LANE_SIZE, values_per_step)


@njit(parallel=True, cache=True)
def decode_tile(words: Array, entries: Array, table: Array, codes: Array, tile: Array) -> None:
    """Decode a stream, with row blocks in parallel.

    Args:
        words: uint32, `PackedStream.words`.
        entries: int32 [row_block_count, C / 64], rows of `PackedStream.entries`.
        table: BF16, `FlatCodebook.values`.
        codes: uint32, `FlatCodebook.codes`.
        tile: Output, BF16 [64 * row_block_count, C].
    """
    for block in prange(len(entries)):
        row_block = tile[block * CELL_SIZE : (block + 1) * CELL_SIZE]
        _decode_row_block(words, entries[block], table, codes, row_block)


@njit(parallel=True, cache=True)
def decode_byte_tile(words: Array, entries: Array, table: Array, codes: Array, tile: Array) -> None:
    """Apply `decode_tile` with a uint16 `table` of the grid's bytes, to a uint8 `tile`."""
    for block in prange(len(entries)):
        row_block = np.empty((CELL_SIZE, tile.shape[1]), np.uint16)
        _decode_row_block(words, entries[block], table, codes, row_block)
        source = row_block.reshape(-1)
        destination = tile[block * CELL_SIZE : (block + 1) * CELL_SIZE].reshape(-1)
        for i in range(len(source)):
            destination[i] = source[i]


@njit(inline="always")
def _widen_e4m3(byte: Any) -> Any:
    """Return the BF16 pattern of a finite E4M3 `byte`. Unlike a table lookup, this vectorizes, in 16-bit lanes.

    The pattern is piecewise linear in a nonzero magnitude: its slope halves at the subnormals 2 and 4, and at 8.
    """
    magnitude = np.int16(byte & 0x7F)
    pattern = np.int16((magnitude << 4) + ((127 - 7) << 7))
    for i in range(1, 4):
        pattern = min(pattern, np.int16((magnitude << 4 + i) + ((127 - 7 - i) << 7)))
    return np.uint16((byte & 0x80) << 8) | np.uint16(pattern if magnitude else np.int16(0))


@njit(cache=True)
def _widen_row_block(tile: Array, grid_id: int, row_block: Array) -> None:
    source = tile.reshape(-1)
    destination = row_block.reshape(-1)
    if grid_id == INT8:
        for i in range(len(source)):
            destination[i] = f32(np.int8(source[i])).view(u32) >> u32(16)
    else:
        for i in range(len(source)):
            destination[i] = _widen_e4m3(source[i])


@njit(parallel=True, cache=True)
def widen_tile(tile: Array, grid_id: int, values: Array) -> None:
    """Convert the uint8 `tile` [row_count, C], whose `grid_id` is E4M3 or INT8, to the BF16 `values`."""
    for block in prange(len(tile) // CELL_SIZE):
        rows = slice(block * CELL_SIZE, (block + 1) * CELL_SIZE)
        _widen_row_block(tile[rows], grid_id, values[rows])


@njit(cache=True, fastmath={"reassoc", "contract"})
def _multiply_row_block(activations: Array, row_block: Array, sums: Array, first_row: int) -> None:
    for row in range(CELL_SIZE):
        for token in range(len(activations)):
            total = f32(0)
            for i in range(row_block.shape[1]):
                total += widen_bf16(row_block[row, i]) * activations[token, i]
            sums[token, first_row + row] = total


@njit(parallel=True, cache=True)
def multiply_stream(activations: Array, words: Array, entries: Array, table: Array, codes: Array, sums: Array) -> None:
    """Fuse `decode_tile` and `multiply_tile`, so that each row block is multiplied while it is in the core's cache."""
    for block in prange(len(entries)):
        row_block = np.empty((CELL_SIZE, activations.shape[1]), np.uint16)
        _decode_row_block(words, entries[block], table, codes, row_block)
        _multiply_row_block(activations, row_block, sums, block * CELL_SIZE)


@njit(parallel=True, cache=True)
def multiply_tile(activations: Array, tile: Array, sums: Array) -> None:
    """Set float32 `sums` to activations . tile^T, for float32 `activations` [token_count, C] and a BF16 `tile`."""
    for block in prange(len(tile) // CELL_SIZE):
        _multiply_row_block(activations, tile[block * CELL_SIZE : (block + 1) * CELL_SIZE], sums, block * CELL_SIZE)


@njit(parallel=True, cache=True)
def multiply_byte_tile(activations: Array, tile: Array, grid_id: int, sums: Array) -> None:
    """Fuse `widen_tile` and `multiply_tile`."""
    for block in prange(len(tile) // CELL_SIZE):
        row_block = np.empty((CELL_SIZE, tile.shape[1]), np.uint16)
        _widen_row_block(tile[block * CELL_SIZE : (block + 1) * CELL_SIZE], grid_id, row_block)
        _multiply_row_block(activations, row_block, sums, block * CELL_SIZE)


@njit(parallel=True, cache=True)
def look_up_bytes(indices: Array, table: Array, values: Array) -> None:
    """Set `values` to table[indices] for two-dimensional uint8 `indices`, many times as fast as torch's FP8 cast."""
    for row in prange(len(indices)):
        source = indices[row]
        destination = values[row]
        for i in range(len(source)):
            destination[i] = table[source[i]]
