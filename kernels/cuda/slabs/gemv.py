"""Fused dequantization and GEMV for tiles of up to 64 tokens. Table lookups write directly into mma fragments.

schedule.py assigns warps to each row block, and they process its slabs round-robin. Warps do not synchronize until the
final reduction. As in layout.py, a lane's index is 4 g + t.
"""

# Gluon builds tuples by concatenation, and allows no annotation on them.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tessera.kernels.code import CELL_SIZE, Grid
from tessera.kernels.cuda.batch import Batch, load_tile_metadata
from tessera.kernels.cuda.device import (
    DeviceProperties,
    launch_dependents,
    set_shared_memory_carveout,
    wait_for_prior_grid,
)
from tessera.kernels.cuda.partial_sums import allocate_partial_sums
from tessera.kernels.cuda.slabs import primitives, reduction, schedule
from tessera.kernels.cuda.slabs.layout import MMA_TYPES, RATE_LIMITS, SLAB_COLUMNS, SharedTables, get_stream_arguments
from tessera.kernels.cuda.slabs.ptx import SHARED_BASE, count_word_registers
from tessera.kernels.reference import GRID_DTYPES
from tessera.kernels.stack import PackedStream, PackedWeights


class TileConfig(NamedTuple):
    """The settings of gemv_kernel for one tile width. `max_registers` is per thread."""

    warp_count: int
    max_registers: int


# Except at 32 tokens, the limits leave registers for the previous kernel to share the SM, which saves 2 microseconds.
TILE_CONFIGS = {
    8: TileConfig(16, 96),
    16: TileConfig(16, 104),
    24: TileConfig(16, 112),
    32: TileConfig(16, 128),
    64: TileConfig(8, 224),
}


@gluon.jit
def load_inputs(source: gl.tensor, token_count: gl.tensor, lane_id: gl.tensor, TILE_WIDTH: gl.constexpr) -> gl.tuple:
    """From a slab's [TILE_WIDTH, 32] activations, load columns 8 t to 8 t + 7 of tokens g, g + 8, and so on.

    `source` points to the lane's first value. Tokens from `token_count` on have undefined values, which affect only
    their own sums. Those are never read.
    """
    WORD_COUNT: gl.constexpr = source.dtype.element_ty.primitive_bitwidth // 4
    VECTOR: gl.constexpr = "v4.b32 {$0, $1, $2, $3}" if WORD_COUNT == 4 else "v2.b32 {$0, $1}"
    LOAD: gl.constexpr = "ld.global." + VECTOR + ", [$4];"
    PTX: gl.constexpr = "{ .reg .pred p; setp.lt.s32 p, $5, $6; @p " + LOAD + " }" if TILE_WIDTH <= 16 else LOAD
    inputs = ()
    for n in gl.static_range(TILE_WIDTH // 8):
        operands = source + 256 * n, 8 * n + (lane_id >> 2), token_count
        inputs += primitives.run_ptx(PTX, 4, "lrr", operands)[:WORD_COUNT]
    return inputs


@gluon.jit
def widen_e4m3_to_fp16(words: gl.tuple) -> gl.tuple:
    """Convert each of `words`, which holds four E4M3 values, into two words of two FP16 values."""
    PTX: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    pairs = ()
    for i in gl.static_range(len(words)):
        pairs += primitives.run_ptx(PTX, 2, "r", (words[i],))
    return pairs


@gluon.constexpr_function
def emit_mma(mma_type: str) -> str:
    """Return PTX for one mma with operands of `mma_type`. Inputs: four words of weights, two of activations, sums."""
    depth = 32 if mma_type in ("e4m3", "s8") else 16
    sum_type = "s32" if mma_type == "s8" else "f32"
    instruction = f"mma.sync.aligned.m16n8k{depth}.row.col.{sum_type}.{mma_type}.{mma_type}.{sum_type}"
    return instruction + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"


@gluon.jit
def multiply_slab(sums: gl.tuple, weights: gl.tuple, inputs: gl.tuple, MMA_TYPE: gl.constexpr) -> gl.tuple:
    """Return `sums` plus the product of a decoded slab and its `inputs`.

    A lane's 8 rows map to fragment rows g and g + 8 of four mma instructions, and its 8 columns to the fragment columns
    that the lane owns. sums[TILE_WIDTH / 2 * m + 4 n + 2 h + e] belongs to row 8 g + 2 m + h and token 8 n + 2 t + e.
    """
    ROW_WORDS: gl.constexpr = len(weights) // 8
    for k in gl.static_range(0, ROW_WORDS, 2):
        updated = ()
        for m in gl.static_range(k, 8 * ROW_WORDS, 2 * ROW_WORDS):
            fragment = weights[m], weights[m + ROW_WORDS], weights[m + 1], weights[m + ROW_WORDS + 1]
            for n in gl.static_range(k, len(inputs), ROW_WORDS):
                mma_sums = sums[len(updated) : len(updated) + 4]
                updated += primitives.update_sums(emit_mma(MMA_TYPE), "rrrrrr", fragment + inputs[n : n + 2], mma_sums)
        sums = updated
    return sums


@gluon.jit
def multiply_slab_range(
    activations: gl.tensor,
    slab_range: gl.tuple,
    slab: gl.tensor,
    state: gl.tuple,
    token_count: gl.tensor,
    CODES: gl.constexpr,
    TILE_WIDTH: gl.constexpr,
    MMA_TYPE: gl.constexpr,
) -> gl.tuple:
    """Decode and multiply the slabs of `slab_range` from `slab` on. Return float32 sums, as in multiply_slab."""
    VALUE_BITS: gl.constexpr = 8 if MMA_TYPE == "e4m3" or MMA_TYPE == "s8" else 16
    # Wide BF16 inputs may need the registers that hold the stream's words. They are then loaded after decoding.
    LOAD_LATE: gl.constexpr = MMA_TYPE == "bf16" and (
        count_word_registers(CODES) > 15 if TILE_WIDTH == 64 else TILE_WIDTH > 16
    )
    _, _, end_slab, stride, lane_id = slab_range
    sums = primitives.zero_sums(2 * TILE_WIDTH, MMA_TYPE)
    while slab < end_slab:
        source = activations + (8 * lane_id + slab * (32 * TILE_WIDTH))
        if LOAD_LATE:
            prefetch_address = activations + (TILE_WIDTH * lane_id + slab * (32 * TILE_WIDTH))
            primitives.run_ptx("prefetch.global.L1 [$1];", 1, "l", (prefetch_address,))
            weights, state = primitives.decode_slab(slab_range, slab, state, CODES, VALUE_BITS)
            inputs = load_inputs(source, token_count, lane_id, TILE_WIDTH)
        else:
            inputs = load_inputs(source, token_count, lane_id, TILE_WIDTH)
            weights, state = primitives.decode_slab(slab_range, slab, state, CODES, VALUE_BITS)
        sums = multiply_slab(sums, weights, widen_e4m3_to_fp16(inputs) if MMA_TYPE == "f16" else inputs, MMA_TYPE)
        slab += stride
    return primitives.convert_to_float32(sums)


@gluon.jit(do_not_specialize=["item_count", "block_count", "slabs_per_row", "split_count", "program_count"])
def gemv_kernel(
    activations: gl.tensor,
    stream: gl.tuple,
    work_shares: gl.tensor,
    table_words: gl.tensor,
    tile_metadata: gl.tensor,
    partial_sums: gl.tensor,
    item_count: gl.tensor,
    block_count: gl.tensor,
    slabs_per_row: gl.tensor,
    split_count: gl.tensor,
    program_count: gl.tensor,
    CODES: gl.constexpr,
    REGIONS: gl.constexpr,
    TILE_WIDTH: gl.constexpr,
    PASS_WIDTH: gl.constexpr,
    MMA_TYPE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Multiply each token tile, in `program_count` programs, by a matrix of `block_count` x `slabs_per_row` slabs."""
    WARP_COUNT: gl.constexpr = gl.num_warps()
    launch_dependents(USE_PDL)
    tile_index = gl.program_id(1)
    program_id = gl.program_id(0)
    expert, token_count = load_tile_metadata(tile_metadata, tile_index, item_count, TILE_WIDTH)
    if token_count == 0:
        wait_for_prior_grid(USE_PDL)
        return
    allocation = primitives.reserve_shared(
        primitives.SHARED_BASE
        + max(primitives.count_shared_bytes(REGIONS), WARP_COUNT * PASS_WIDTH * reduction.BYTES_PER_TOKEN)
    )
    warp_id, lane_id = primitives.get_thread_ids()
    thread_id = 32 * warp_id + lane_id
    cell_count = block_count * (slabs_per_row >> 1)
    warp_index = program_id * WARP_COUNT + warp_id
    # find_row_block stalls on DRAM. Meanwhile the programs cooperatively prefetch all entries into L2.
    entry_index = 16 * (thread_id * program_count + program_id)
    primitives.prefetch_l2(stream[1] + (expert * cell_count + entry_index), entry_index, cell_count)
    loaded_words = primitives.load_table_words(table_words, thread_id, REGIONS)
    block, first_warp, end_warp = schedule.find_row_block(
        work_shares + expert * block_count, warp_index, program_count * WARP_COUNT, block_count, lane_id
    )
    slab = warp_index - first_warp
    first_cell = expert * cell_count + block * (slabs_per_row >> 1)
    slab_range = stream, first_cell, slabs_per_row, end_warp - first_warp, lane_id
    state = primitives.start_decoding(slab_range, slab, CODES)
    primitives.fill_tables(loaded_words, thread_id, REGIONS)
    primitives.prefetch_second_slab(slab_range, state)
    if tile_metadata is not None or TILE_WIDTH == 64:  # a dense batch in narrower tiles has only one
        activations += tile_index.to(gl.int64) * slabs_per_row * (32 * TILE_WIDTH)
        partial_sums += tile_index.to(gl.int64) * (TILE_WIDTH * 64) * split_count * block_count
    wait_for_prior_grid(USE_PDL)

    sums = multiply_slab_range(activations, slab_range, slab, state, token_count, CODES, TILE_WIDTH, MMA_TYPE)
    assignment = program_id, warp_id, lane_id, block, first_warp, end_warp
    for FIRST_TOKEN in gl.static_range(0, TILE_WIDTH, PASS_WIDTH):
        pass_token_count = (
            token_count if PASS_WIDTH == TILE_WIDTH else gl.minimum(token_count - FIRST_TOKEN, PASS_WIDTH)
        )
        reduction.store_warp_sums(sums, warp_id, lane_id, pass_token_count, FIRST_TOKEN, PASS_WIDTH)
        output = partial_sums + FIRST_TOKEN * 64 * split_count * block_count
        reduction.write_partial_sums(output, assignment, pass_token_count, block_count, split_count, PASS_WIDTH)
    allocation._keep_alive()


def select_operand_dtype(grid: Grid, gpu: DeviceProperties) -> torch.dtype:
    """Return the type in which mma multiplies the values of `grid` on `gpu`. It represents them exactly."""
    if grid != "e4m3" or gpu.supports_fp8_mma:
        return GRID_DTYPES[grid]
    return torch.float16 if gpu.supports_fp8 else torch.bfloat16  # FP16 needs the instruction that widens activations


def select_table_dtype(grid: Grid, gpu: DeviceProperties, tile_width: int) -> torch.dtype:
    """Return the type of the lookup tables' values for `tile_width`.

    E4M3 tables have twice the copies of FP16 tables, so fewer bank conflicts, but a lookup takes two more instructions.
    That is faster only in the narrowest tile.
    """
    operand_dtype = select_operand_dtype(grid, gpu)
    return torch.float8_e4m3fn if operand_dtype == torch.float16 and tile_width == 8 else operand_dtype


def select_max_registers(grid: Grid, tables: SharedTables, tile_width: int, activation_bytes: int) -> int:
    """Return the register limit of TILE_CONFIGS[tile_width], except where another was measured to be faster."""
    if tile_width == 16 and activation_bytes == 1 and tables.codes[-1][0] <= RATE_LIMITS[0]:
        return 96
    if tile_width == 24 and grid == "e2m1":
        return 128  # with fewer, the block scales cause spills
    return TILE_CONFIGS[tile_width].max_registers


def multiply(
    activations: Tensor,
    packed: PackedWeights,
    tables: SharedTables,
    batch: Batch,
    config: schedule.LaunchConfig,
    gpu: DeviceProperties,
    result_dtype: torch.dtype,
) -> Tensor:
    """Return the partial sums for transform_output.

    Args:
        activations: From transform_input, in the mma layout and the operand dtype. For FP16 operands, E4M3.
        packed: Weights with a repacked stream.
        tables: Lookup tables in the type that select_table_dtype returns.
        batch: The items of `activations`, with a tile width in TILE_CONFIGS.
        config: The result of schedule.plan_launch.
        gpu: The current device.
        result_dtype: The dtype that transform_output will write.
    """
    assert isinstance(packed.weights, PackedStream)
    tile_config = TILE_CONFIGS[batch.tile_width]
    partial_sums = allocate_partial_sums(result_dtype, packed, batch, config.split_count)
    max_pass_width = (gpu.shared_bytes - SHARED_BASE) // (tile_config.warp_count * reduction.BYTES_PER_TOKEN.value)
    compiled = gemv_kernel[config.program_count, batch.tile_count](
        activations,
        get_stream_arguments(packed),
        packed.weights.work_shares,
        tables.words,
        batch.tile_metadata,
        partial_sums,
        batch.item_count,
        packed.padded_rows // CELL_SIZE,
        packed.padded_columns // SLAB_COLUMNS,
        config.split_count,
        config.program_count,
        CODES=tables.codes,
        REGIONS=tables.regions,
        TILE_WIDTH=batch.tile_width,
        PASS_WIDTH=min(batch.tile_width, max_pass_width // 8 * 8),
        MMA_TYPE=MMA_TYPES[select_operand_dtype(packed.codebook.grid, gpu)],
        num_warps=tile_config.warp_count,
        maxnreg=select_max_registers(packed.codebook.grid, tables, batch.tile_width, activations.itemsize),
        **gpu.pdl_options,
    )
    if gpu.shared_bytes < 227 * 1024:  # leaves 28 KiB of L1, as on that GPU, when Hopper runs its configuration
        set_shared_memory_carveout(compiled.function)
    return partial_sums
