"""The input transform of every GPU multiply: scale, rotate and quantize the activations."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels import reference
from tessera.kernels.code import SCALE_BLOCK_SIZE
from tessera.kernels.cuda.batch import Batch
from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, launch_small_kernel, wait_for_prior_grid
from tessera.kernels.cuda.fused_ops import InputSource, compute_gated_inputs, compute_normalized_inputs
from tessera.kernels.cuda.hadamard import apply_hadamard
from tessera.kernels.cuda.minifloats import E4M3_MAX, pack_e2m1, quantize_nvfp4, round_to_e4m3
from tessera.kernels.stack import PackedWeights

MAX_SEGMENT_COUNT = tl.constexpr(32)
MIN_TOKEN_SCALE = tl.constexpr(reference.MIN_TOKEN_SCALE)
INT8_MAX = tl.constexpr(reference.INT8_MAX)
INTEGER_ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)  # a float32 sum with it has the rounded term in its low bits

type ActivationLayout = Literal["row_major", "mma", "wgmma"]


@triton.jit
def find_max_magnitude(values: tl.tensor) -> tl.tensor:
    """Return the maximum magnitude of the float32 `values`. Unlike tl.max of floats, it propagates NaN."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def quantize_token(
    row: tl.tensor, absmax: tl.tensor, DTYPE: tl.constexpr, GRID: tl.constexpr, ROTATED: tl.constexpr
) -> tl.tuple:
    """Quantize the float32 `row`, part of a token with maximum magnitude `absmax`, to GRID: "e4m3" or "int8".

    Return the values in DTYPE, which is the grid's or BF16, and the token's scale. INT8 has no NaN, so a NaN `absmax`
    gives a NaN scale.
    """
    MAX_VALUE: tl.constexpr = INT8_MAX if GRID == "int8" else E4M3_MAX
    if ROTATED:
        scale = tl.maximum(absmax * (1 / MAX_VALUE), MIN_TOKEN_SCALE, tl.PropagateNan.ALL)
        row *= 1 / scale
    else:  # 16-bit inputs often produce ties, which only an exact division rounds as the reference does
        scale = tl.maximum(tl.div_rn(absmax, MAX_VALUE), MIN_TOKEN_SCALE, tl.PropagateNan.ALL)
        row = tl.div_rn(row, scale)
    if DTYPE.is_int8():
        row = (row + INTEGER_ROUNDING_BIAS).to(tl.int32, bitcast=True)
    elif GRID == "int8":
        row = (row + INTEGER_ROUNDING_BIAS) - INTEGER_ROUNDING_BIAS
    elif DTYPE.is_bf16():
        row = round_to_e4m3(row)
    return row.to(DTYPE), scale


@triton.jit(do_not_specialize=["items_per_token"])
def transform_input_kernel(
    x: tl.tensor,
    source_arguments: tl.tuple,
    column_scales: tl.tensor,
    choices: tl.tensor,
    slots: tl.tensor,
    segment_absmax: tl.tensor,
    activations: tl.tensor,
    token_scales: tl.tensor,
    column_count: tl.tensor,
    token_stride: tl.tensor,
    items_per_token: tl.tensor,
    SOURCE: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    INTERLEAVED_TOKENS: tl.constexpr,
    WGMMA_LAYOUT: tl.constexpr,
    GRID: tl.constexpr,
    ROTATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Transform one segment, SEGMENT_SIZE columns, of one item. transform_input describes the output layouts.

    A token scale depends on the whole row. If a row has several segments, a first launch with `activations` None
    stores each segment's maximum magnitude in `segment_absmax`, and any results of SOURCE in `x`.
    """
    if slots is not None:
        wait_for_prior_grid(USE_PDL)  # batch.py explains the order
    launch_dependents(USE_PDL)
    item = tl.program_id(0).to(tl.int64)
    padded_columns = tl.cdiv(column_count, 64) * 64
    segment = tl.program_id(1)
    segment_count = tl.num_programs(1)
    column = segment * SEGMENT_SIZE + tl.arange(0, SEGMENT_SIZE)
    slot = item
    if slots is not None:
        column_scales += tl.load(choices + item).to(tl.int64) * padded_columns
        slot = tl.load(slots + item).to(tl.int64)
        if slot < 0:
            return
    # The scales come from DRAM, so issue their load while the previous kernel still runs.
    scales = tl.load(column_scales + column, column < column_count, other=0)
    x += (tl.program_id(0) // items_per_token).to(tl.int64) * token_stride
    if SOURCE is None:
        wait_for_prior_grid(USE_PDL)
        inputs = tl.load(x + column, column < column_count, other=0)
    else:
        if SOURCE == "norm":
            inputs = compute_normalized_inputs(
                *source_arguments, item, column, column_count, x.dtype.element_ty, USE_PDL
            )
        else:
            inputs = compute_gated_inputs(*source_arguments, item, column, column_count, x.dtype.element_ty, USE_PDL)
        if activations is None:
            tl.store(x + column, inputs, column < column_count)
    if segment_absmax is not None and activations is not None:
        maxima = tl.load(
            segment_absmax + item * segment_count + tl.arange(0, MAX_SEGMENT_COUNT),
            tl.arange(0, MAX_SEGMENT_COUNT) < segment_count,
            other=0,
        )
    row = inputs.to(tl.float32) * scales.to(tl.float32)
    if ROTATED:
        row = apply_hadamard(row) * 0.125

    if activations is None:
        tl.store(segment_absmax + item * segment_count + segment, find_max_magnitude(row))
    elif activations.dtype.element_ty == tl.uint8:
        e2m1_values, block_scales = quantize_nvfp4(row, ROTATED)
        block = segment * (SEGMENT_SIZE // 16) + tl.arange(0, SEGMENT_SIZE // 16)[:, None]
        block_offset = slot * (padded_columns // 16) + block
        mask = block < padded_columns // 16
        tl.store(activations + 8 * block_offset + tl.arange(0, 8)[None, :], pack_e2m1(e2m1_values), mask)
        block_scales += 0 * tl.sum(e2m1_values, 1, keep_dims=True)  # E2M1 has no NaN, so the scale propagates it
        tl.store(token_scales + block_offset, block_scales.to(tl.float8e4nv), mask)
    else:
        if GRID == "e2m1":
            e2m1_values, block_scales = quantize_nvfp4(row, ROTATED)
            row = (e2m1_values * block_scales).reshape(SEGMENT_SIZE)
        elif token_scales is not None:
            absmax = find_max_magnitude(row if segment_absmax is None else maxima)
            row, scale = quantize_token(row, absmax, activations.dtype.element_ty, GRID, ROTATED)
            tl.store(token_scales + item, scale, segment == 0)
        token = (slot.to(tl.uint32) % INTERLEAVED_TOKENS).to(tl.int32)
        offset = column // 32 * (32 * INTERLEAVED_TOKENS) + token * 32 + column % 32
        if WGMMA_LAYOUT:
            VALUES_PER_WORD: tl.constexpr = 32 // activations.dtype.element_ty.primitive_bitwidth
            word = column % 8 // VALUES_PER_WORD
            padded_columns = tl.cdiv(column_count, 128) * 128
            line = word // 2 * INTERLEAVED_TOKENS + token
            chunk = (column // 32 % 4 * 2 + word % 2) ^ token % 8
            offset = (
                column // 128 * (128 * INTERLEAVED_TOKENS)
                + (line * 32 + chunk * 4 + column % 32 // 8) * VALUES_PER_WORD
                + column % VALUES_PER_WORD
            )
            offset = tl.max_contiguous(tl.multiple_of(offset, VALUES_PER_WORD), VALUES_PER_WORD)
        output = activations + (slot - token) * padded_columns + offset
        tl.store(output, row.to(activations.dtype.element_ty), column < padded_columns)


def _select_segment_size(padded_columns: int, item_count: int, has_token_scales: bool, requires_whole_row: bool) -> int:
    """Return the columns per program of transform_input_kernel.

    A small program fits on an SM beside a Hopper multiply, which can then start while the program waits. Token scales
    favor a single segment, which saves a launch.
    """
    row_size = max(triton.next_power_of_2(padded_columns), 1024)
    is_small_batch = item_count <= 64
    if requires_whole_row or (has_token_scales and row_size <= (4096 if is_small_batch else 32768)):
        return int(row_size)
    return int(max(1024 if is_small_batch else min(row_size, 4096), row_size // MAX_SEGMENT_COUNT.value))


def transform_input(
    x: Tensor,
    packed: PackedWeights,
    batch: Batch,
    gpu: DeviceProperties,
    dtype: torch.dtype,
    layout: ActivationLayout = "row_major",
    source: InputSource | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Apply the column scales and the Hadamard rotation to `x`, and quantize it to the codebook's grid.

    Args:
        x: [tokens, columns], with contiguous rows.
        packed: The module's weights, which have C padded columns.
        batch: Assigns each item its slot and expert.
        gpu: The current device.
        dtype: The activations' storage type. uint8 selects the standard NVFP4 layout, nibbles [slots, C / 2].
        layout: The activations' order in memory.
            row_major: [slots, C].
            mma: [tiles, C / 32, tile width, 32].
            wgmma: [tiles, C / 128, bytes per value, tile width, 8 chunks, 4 lanes, 4 bytes], with C zero-padded.
            A chunk holds one word of each lane's 8 columns in a slab. Its index is XORed with the token's, to avoid
            bank conflicts.
        source: Computes the input of a dense module. `x` is then uninitialized, and may be overwritten.

    Returns:
        The activations and their scales: float32 [items] on an 8-bit grid, E4M3 [slots, C / 16] for uint8, else None.
    """
    has_token_scales = packed.codebook.grid in reference.TOKEN_MAXIMA
    padded_columns = packed.padded_columns
    slot_count = batch.tile_count * batch.tile_width
    token_scales: Tensor | None
    if dtype == torch.uint8:
        activations = x.new_empty(slot_count, padded_columns // 2, dtype=dtype)
        token_scales = x.new_empty(slot_count, padded_columns // SCALE_BLOCK_SIZE, dtype=torch.float8_e4m3fn)
    else:
        wgmma_padding = padded_columns % 128 if layout == "wgmma" else 0
        activations = x.new_empty(slot_count, padded_columns + wgmma_padding, dtype=dtype)
        token_scales = x.new_empty(batch.item_count, dtype=torch.float32) if has_token_scales else None
    requires_whole_row = source is not None and source.kind == "norm"
    segment_size = _select_segment_size(padded_columns, batch.item_count, has_token_scales, requires_whole_row)
    segment_count = triton.cdiv(padded_columns, segment_size)
    needs_absmax_pass = has_token_scales and segment_count > 1
    segment_absmax = x.new_empty(batch.item_count, segment_count, dtype=torch.float32) if needs_absmax_pass else None
    columns_per_warp = 512 if source or batch.item_count <= 16 else 1024

    def launch_pass(output: Tensor | None, output_scales: Tensor | None, output_layout: ActivationLayout) -> None:
        launch_small_kernel(
            transform_input_kernel,
            (batch.item_count, segment_count),
            gpu,
            x,
            source and source.arguments,
            packed.column_scales,
            batch.choices,
            batch.slots,
            segment_absmax,
            output,
            output_scales,
            packed.columns,
            x.stride(0),
            batch.item_count // len(x),
            SOURCE=source and source.kind,
            SEGMENT_SIZE=segment_size,
            INTERLEAVED_TOKENS=1 if output_layout == "row_major" else batch.tile_width,
            WGMMA_LAYOUT=output_layout == "wgmma",
            GRID=packed.codebook.grid,
            ROTATED=packed.codebook.rotated,
            num_warps=min(max(segment_size // columns_per_warp, 4), 32),
        )

    if needs_absmax_pass:
        launch_pass(None, None, "row_major")
        source = None
    launch_pass(activations, token_scales, layout)
    return activations, token_scales
