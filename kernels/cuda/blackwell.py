"""The `nvfp4` family on Blackwell's block-scaled tensor cores, through Triton's dot_scaled."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels.code import CELL_SIZE, SCALE_BLOCK_SIZE
from tessera.kernels.cuda.batch import Batch, load_tile_metadata
from tessera.kernels.cuda.device import DeviceProperties
from tessera.kernels.cuda.fused_ops import InputSource
from tessera.kernels.cuda.minifloats import pack_e2m1
from tessera.kernels.cuda.partial_sums import PartialSums, allocate_partial_sums
from tessera.kernels.cuda.portable import count_splits, decode_cell, get_weight_arguments, load_nibbles
from tessera.kernels.cuda.rotations import transform_input
from tessera.kernels.stack import Nvfp4Tile, PackedWeights

TILE_HEIGHT = tl.constexpr(128)  # the minimum on sm_100
E2M1 = tl.constexpr("e2m1")


@triton.jit
def decode_nvfp4_kernel(stream: tl.tuple, nibbles: tl.tensor, scales: tl.tensor, column_count: tl.tensor) -> None:
    """Decode one cell of `stream`, the result of get_weight_arguments, into `nibbles` and `scales`."""
    words, entries, table, codes, scale_indices, block_scales = stream
    cell = tl.program_id(0)
    cells_per_row = column_count // 64
    row = (cell // cells_per_row * 64 + tl.arange(0, 64)[:, None]).to(tl.int64)
    first_block = (row * cells_per_row + cell % cells_per_row) * 4
    values = decode_cell(words, tl.load(entries + cell), table, codes)
    tl.store(nibbles + 8 * first_block + tl.arange(0, 32)[None, :], pack_e2m1(values))
    block = first_block + tl.arange(0, 4)[None, :]
    tl.store(scales + block, tl.load(block_scales + load_nibbles(scale_indices, block)).to(tl.float8e4nv))


def decode_nvfp4(packed: PackedWeights) -> Nvfp4Tile:
    """Decode the E2M1 stream of `packed`, a dense module, into the standard NVFP4 layout."""
    row_count = packed.padded_rows
    column_count = packed.padded_columns
    nibbles = packed.row_scales.new_empty(row_count, column_count // 2, dtype=torch.uint8)
    scales = packed.row_scales.new_empty(row_count, column_count // SCALE_BLOCK_SIZE, dtype=torch.uint8)
    decode_nvfp4_kernel[row_count * column_count // CELL_SIZE**2,](
        get_weight_arguments(packed), nibbles, scales.view(torch.float8_e4m3fn), column_count
    )
    return Nvfp4Tile(nibbles, scales)


@triton.jit
def load_operand(
    operand: tl.tuple, rows: tl.tensor, step: tl.tensor, step_count: tl.tensor, TILE_DEPTH: tl.constexpr
) -> tl.tuple:
    """From `operand`, which is (nibbles, scales), load both for `rows` and the TILE_DEPTH columns of `step`."""
    first_block = (rows[:, None] * step_count + step) * (TILE_DEPTH // 16)
    nibbles = tl.load(operand[0] + 8 * first_block + tl.arange(0, TILE_DEPTH // 2)[None, :])
    return nibbles, tl.load(operand[1] + first_block + tl.arange(0, TILE_DEPTH // 16)[None, :])


@triton.jit(do_not_specialize=["item_count"])
def multiply_nvfp4_kernel(
    activations: tl.tuple,
    weights: tl.tuple,
    tile_metadata: tl.tensor,
    partial_sums: tl.tensor,
    item_count: tl.tensor,
    row_count: tl.tensor,
    step_count: tl.tensor,
    TILE_WIDTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Multiply as portable.multiply_split_k_kernel does, with each operand a tuple (nibbles, scales).

    Unused slots are loaded unmasked. They affect only their own sums, which are not stored.
    """
    tile_index = tl.program_id(0)
    split = tl.program_id(2)
    split_count = tl.num_programs(2)
    expert, token_count = load_tile_metadata(tile_metadata, tile_index, item_count, TILE_WIDTH)
    if token_count == 0:
        return
    token = tl.arange(0, TILE_WIDTH)
    row = tl.program_id(1) * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)
    slot = tile_index.to(tl.int64) * TILE_WIDTH + token
    accumulator = tl.zeros([TILE_HEIGHT, TILE_WIDTH], tl.float32)
    for step in range(split * step_count // split_count, (split + 1) * step_count // split_count):
        weight_row = (expert * row_count + row % row_count).to(tl.int64)
        weight_tile, weight_scales = load_operand(weights, weight_row, step, step_count, TILE_DEPTH)
        inputs, input_scales = load_operand(activations, slot, step, step_count, TILE_DEPTH)
        accumulator = tl.dot_scaled(weight_tile, weight_scales, E2M1, inputs.T, input_scales, E2M1, accumulator)
    mask = (token[None, :] < token_count) & (row[:, None] < row_count)
    tl.store(partial_sums + (slot[None, :] * split_count + split) * row_count + row[:, None], accumulator, mask)


def multiply(
    x: Tensor, packed: PackedWeights, batch: Batch, gpu: DeviceProperties, source: InputSource | None
) -> PartialSums:
    """Apply the linear operation, except for the output transform, with NVFP4 operands.

    Args:
        x: [tokens, columns], with contiguous rows.
        packed: An NVFP4 tile, or a dense module's E2M1 stream, which is decoded on each call.
        batch: The items of `x`.
        gpu: A device with `supports_nvfp4`.
        source: For transform_input.
    """
    tile = packed.weights if isinstance(packed.weights, Nvfp4Tile) else decode_nvfp4(packed)
    row_tile_count = triton.cdiv(packed.padded_rows, TILE_HEIGHT.value)
    tile_depth = 128 if packed.padded_columns % 128 == 0 else 64
    step_count = packed.padded_columns // tile_depth
    split_count = count_splits(2 * gpu.sm_count, row_tile_count * batch.active_tile_count, step_count)
    partial_sums = allocate_partial_sums(x.dtype, packed, batch, split_count)
    activations = transform_input(x, packed, batch, gpu, torch.uint8, source=source)
    multiply_nvfp4_kernel[batch.tile_count, row_tile_count, split_count](
        activations,
        (tile.nibbles, tile.scales.view(torch.float8_e4m3fn)),
        batch.tile_metadata,
        partial_sums,
        batch.item_count,
        packed.padded_rows,
        step_count,
        TILE_WIDTH=batch.tile_width,
        TILE_DEPTH=tile_depth,
    )
    return PartialSums(partial_sums, None, packed, batch, x.dtype)
