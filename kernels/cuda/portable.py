"""Dequantization and split-K GEMM in plain Triton, for any GPU and codebook. They read the stream in stored order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels import stack
from tessera.kernels.code import CELL_SIZE
from tessera.kernels.cuda.batch import Batch, load_tile_metadata
from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, wait_for_prior_grid
from tessera.kernels.cuda.minifloats import widen_minifloat
from tessera.kernels.stack import Nvfp4Tile, PackedStream, PackedWeights, flatten_codebook

RATE_BITS = tl.constexpr(stack.RATE_BITS)
RATE_MASK = tl.constexpr(stack.RATE_MASK)
MAX_SPLIT_COUNT = 8
MIN_STEPS_PER_SPLIT = 4
MAX_INT32_COLUMNS = 2**17  # this many INT8 products, of at most 128 * 127 each, cannot overflow an int32 sum
HOPPER_PIPELINE_BYTES = 200 * 1024  # the shared memory for pipeline stages


@triton.jit
def decode_cell(words: tl.tensor, entry: tl.tensor, table: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Return the [64, 64] `table` values of the cell that `entry` locates in `words`.

    Each weight extracts its own window, so the rate and its parameters in `codes` are run-time values.
    """
    rate = entry & RATE_MASK
    code = codes + 4 * rate
    multiplier = tl.load(code)
    index_bits = tl.load(code + 1)
    values_per_step = tl.load(code + 2)
    table_start = tl.load(code + 3)
    row = tl.arange(0, 64)[:, None]
    column = tl.arange(0, 64)[None, :]
    ring_position = (column & 8) * 16 + (row & 15) * 8 + (column & 7)
    last_bit = ((ring_position | (values_per_step - 1)) + 1) * rate // 2 - 1
    ring_start = (row // 16 * 4 + column // 16) * 4 * rate
    word_index = last_bit >> 5
    words += (entry >> RATE_BITS).to(tl.int64) * 64
    word = tl.load(words + (ring_start + word_index)).to(tl.uint32)
    # The code is tail-biting: the word before a ring's first is its last.
    previous_word = tl.load(words + (ring_start + tl.where(word_index == 0, 4 * rate, word_index) - 1)).to(tl.uint32)
    window = word >> (~last_bit & 31).to(tl.uint32) | previous_word << 1 << (last_bit & 31).to(tl.uint32)
    table_row = (window * multiplier.to(tl.uint32) >> (32 - index_bits).to(tl.uint32)).to(tl.int32)
    return tl.load(table + (table_start + table_row * values_per_step + (ring_position & (values_per_step - 1))))


@triton.jit
def load_nibbles(nibbles: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Load the 4-bit elements at `index` from the bytes `nibbles`, which hold the low nibble first."""
    return tl.load(nibbles + (index >> 1)) >> (4 * (index & 1)).to(tl.uint8) & 15


@triton.jit
def dequantize_cell(
    weights: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,
    scale_codes: tl.tensor,
    block_scales: tl.tensor,
    cell: tl.tensor,
    column_count: tl.tensor,
) -> tl.tensor:
    """Return the [64, 64] values of `cell`, times any block scales. See get_weight_arguments for the parameters."""
    row = (cell // (column_count // 64)).to(tl.int64) * 64 + tl.arange(0, 64)[:, None]
    first_block = (row * (column_count // 64) + cell % (column_count // 64)) * 4
    if entries is None:
        nibbles = tl.load(weights + first_block * 8 + tl.arange(0, 32)[None, :])
        values = tl.join(widen_minifloat(nibbles & 15, 4, 1), widen_minifloat(nibbles >> 4, 4, 1))
        scales = widen_minifloat(tl.load(scale_codes + first_block + tl.arange(0, 4)[None, :]), 8, 3)
    else:
        values = decode_cell(weights, tl.load(entries + cell), table, codes)
        if scale_codes is not None:
            scales = tl.load(block_scales + load_nibbles(scale_codes, first_block + tl.arange(0, 4)[None, :]))
    if scale_codes is not None:
        values = (values.reshape(64, 4, 16) * scales[:, :, None]).reshape(64, 64).to(tl.bfloat16)
    return values


def _view_e4m3_as_bytes(tensor: Tensor) -> Tensor:
    """View an E4M3 `tensor` as uint8, since Triton has no E4M3 type before sm_89. Other dtypes are unchanged."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def get_weight_arguments(packed: PackedWeights, as_bytes: bool = False) -> tuple[Tensor | None, ...]:
    """Return the kernel arguments (weights, entries, table, codes, scale_codes, block_scales).

    Args:
        packed: A stream, whose `scale_codes` are indices into `block_scales`, or None except on the E2M1 grid.
            Or an NVFP4 tile, which has only `weights` (nibbles) and `scale_codes` (E4M3 bytes).
        as_bytes: Whether `table` holds INT8 values or E4M3 bytes instead of BF16.
    """
    weights = packed.weights
    if isinstance(weights, Nvfp4Tile):
        return weights.nibbles, None, None, None, weights.scales, None
    assert isinstance(weights, PackedStream)
    codebook = flatten_codebook(packed.codebook, packed.row_scales.device)
    table = _view_e4m3_as_bytes(codebook.grid_values) if as_bytes else codebook.values
    return weights.words, weights.entries, table, codebook.codes, weights.scale_indices, codebook.block_scales


@triton.jit(do_not_specialize=["first_cell"])
def dequantize_kernel(
    weights: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,
    scale_codes: tl.tensor,
    block_scales: tl.tensor,
    tile: tl.tensor,
    first_cell: tl.tensor,
    column_count: tl.tensor,
) -> None:
    """Write one cell of `tile`, which starts at `first_cell` of the weights."""
    cell = tl.program_id(0)
    cells_per_row = column_count // 64
    values = dequantize_cell(weights, entries, table, codes, scale_codes, block_scales, first_cell + cell, column_count)
    tile += (cell // cells_per_row).to(tl.int64) * 64 * column_count + cell % cells_per_row * 64
    tl.store(tile + tl.arange(0, 64)[:, None] * column_count + tl.arange(0, 64)[None, :], values)


def dequantize(packed: PackedWeights, first_row: int, tile: Tensor) -> None:
    """Dequantize a range of rows, without the row and column scales.

    Args:
        packed: A stream in stored order, or an NVFP4 tile.
        first_row: A multiple of CELL_SIZE.
        tile: The output, contiguous BF16, E4M3 or INT8 [a multiple of CELL_SIZE, padded columns].
    """
    dequantize_kernel[tile.numel() // CELL_SIZE**2,](
        *get_weight_arguments(packed, tile.itemsize == 1),
        _view_e4m3_as_bytes(tile),
        first_row * packed.padded_columns // CELL_SIZE**2,
        packed.padded_columns,
    )


@triton.jit(do_not_specialize=["item_count"])
def multiply_split_k_kernel(
    activations: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,
    scale_codes: tl.tensor,
    block_scales: tl.tensor,
    tile_metadata: tl.tensor,
    partial_sums: tl.tensor,
    item_count: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    TILE_WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Multiply TILE_HEIGHT rows by TILE_WIDTH tokens over one split of the columns, TILE_DEPTH columns per step.

    If `entries` and `scale_codes` are None, `weights` is a dequantized tile. Otherwise see get_weight_arguments.
    """
    launch_dependents(USE_PDL)
    wait_for_prior_grid(USE_PDL)
    tile_index = tl.program_id(0)
    row_tile = tl.program_id(1)
    split = tl.program_id(2)
    split_count = tl.num_programs(2)
    expert, token_count = load_tile_metadata(tile_metadata, tile_index, item_count, TILE_WIDTH)
    if token_count == 0:
        return
    token = tl.arange(0, TILE_WIDTH)[None, :]
    row = row_tile * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)[:, None]
    column = tl.arange(0, TILE_DEPTH)
    slot = tile_index.to(tl.int64) * TILE_WIDTH + token
    step_count = column_count // TILE_DEPTH
    activations += slot * column_count + column[:, None]
    if entries is None and scale_codes is None:
        weights += (expert * row_count + row % row_count).to(tl.int64) * column_count + column[None, :]
    SUM_DTYPE: tl.constexpr = tl.int32 if activations.dtype.element_ty == tl.int8 else tl.float32
    accumulator = tl.zeros([TILE_HEIGHT, TILE_WIDTH], SUM_DTYPE)
    for step in range(split * step_count // split_count, (split + 1) * step_count // split_count):
        if entries is None and scale_codes is None:
            weight_tile = tl.load(weights + step * TILE_DEPTH)
        else:
            cell = (expert * (row_count // 64) + row_tile) * step_count + step
            weight_tile = dequantize_cell(weights, entries, table, codes, scale_codes, block_scales, cell, column_count)
        if weight_tile.dtype == tl.uint8:
            weight_tile = widen_minifloat(weight_tile, 8, 3).to(tl.bfloat16)
        inputs = tl.load(activations + step * TILE_DEPTH, token < token_count, other=0.0)
        accumulator = tl.dot(weight_tile, inputs, accumulator, max_num_imprecise_acc=TILE_DEPTH, out_dtype=SUM_DTYPE)
    output = partial_sums + (slot * split_count + split) * row_count + row
    tl.store(output, accumulator.to(tl.float32), (token < token_count) & (row < row_count))


def count_splits(target_program_count: int, programs_per_split: int, step_count: int) -> int:
    """Return the split-K factor that raises a small batch's grid toward `target_program_count`.

    Args:
        target_program_count: The programs that saturate the GPU.
        programs_per_split: The programs without split-K.
        step_count: The steps along the columns, which the splits divide.
    """
    return max(1, min(target_program_count // programs_per_split, step_count // MIN_STEPS_PER_SPLIT, MAX_SPLIT_COUNT))


def multiply_split_k(
    activations: Tensor, tile: Tensor | None, packed: PackedWeights, batch: Batch, gpu: DeviceProperties
) -> Tensor:
    """Compute the partial sums for transform_output.

    Args:
        activations: [slots, padded columns] from transform_input. On the INT8 grid, in the dtype of any `tile`.
        tile: Dequantized weights [experts * padded rows, padded columns], or None to dequantize in the kernel.
        packed: The module's weights.
        batch: The items of `activations`.
        gpu: The current device.

    Returns:
        float32 [slots, splits, padded rows].
    """
    row_count = packed.padded_rows
    column_count = packed.padded_columns
    if tile is None:
        weight_arguments = get_weight_arguments(packed, activations.dtype == torch.int8)
        tile_height = CELL_SIZE
        tile_depth = CELL_SIZE
        stage_count = 1
    else:
        weights = tile if tile.dtype == activations.dtype else _view_e4m3_as_bytes(tile)  # the kernel widens bytes
        weight_arguments = weights, None, None, None, None, None
        tile_height = 128 if batch.tile_width >= 64 else 64
        tile_depth = 128 if column_count % 128 == 0 and (gpu.use_hopper_kernels or activations.itemsize == 1) else 64
        stage_bytes = (tile_height + batch.tile_width) * tile_depth * activations.itemsize
        stage_count = min(5, HOPPER_PIPELINE_BYTES // stage_bytes) if gpu.use_hopper_kernels else 3
    row_tile_count = triton.cdiv(row_count, tile_height)
    programs_per_sm = 1 if tile_height == 128 else 4
    split_count = count_splits(
        gpu.sm_count * programs_per_sm, row_tile_count * batch.active_tile_count, column_count // tile_depth
    )
    split_count = max(split_count, triton.cdiv(column_count, MAX_INT32_COLUMNS))
    partial_sums = activations.new_empty(batch.slot_count, split_count, row_count, dtype=torch.float32)
    multiply_split_k_kernel[batch.tile_count, row_tile_count, split_count](
        activations,
        *weight_arguments,
        batch.tile_metadata,
        partial_sums,
        batch.item_count,
        row_count,
        column_count,
        TILE_WIDTH=batch.tile_width,
        TILE_HEIGHT=tile_height,
        TILE_DEPTH=tile_depth,
        num_warps=8 if batch.tile_width > 64 else 4,
        num_stages=stage_count,
        **gpu.pdl_options,
    )
    return partial_sums
