"""The GEMV for routed batches with few tokens per expert, divided among warps on the device (stream-K).

The host does not know how many experts a batch selects, so gemv.py's whole programs for each tile would leave SMs idle
or need another wave. Here the slabs of all active tiles, by tile, row block and column, are divided into equal ranges,
one for each warp. A warp's segment is the part of its range in one row block, and gives one partial sum.
"""

import math

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tessera.kernels.code import CELL_SIZE
from tessera.kernels.cuda.batch import Batch, load_active_tile_count, load_tile_metadata
from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, wait_for_prior_grid
from tessera.kernels.cuda.partial_sums import allocate_partial_sums
from tessera.kernels.cuda.slabs import gemv, primitives, reduction
from tessera.kernels.cuda.slabs.layout import MMA_TYPES, SLAB_COLUMNS, SharedTables, get_stream_arguments
from tessera.kernels.stack import PackedWeights

WARP_COUNT = 16
# By tile width. All tiles are in progress at once, so the activations of wider ones would not stay in L2.
MAX_REGISTERS = {8: 104, 16: 128}
MIN_RANGE_LENGTH = 20  # in slabs. Shorter ranges give so many partial sums that gemv.py is faster


@gluon.jit
def start_segment(matrices: gl.tuple, position: gl.tensor, end_position: gl.tensor, CODES: gl.constexpr) -> gl.tuple:
    """Start decoding at slab `position`, up to the end of its row block or to `end_position`.

    Returns:
        The slab range, its first slab and the decoder state.
    """
    stream, tile_metadata, block_count, slabs_per_row = matrices
    block_index = position // slabs_per_row
    tile_index = block_index // block_count
    expert, _ = load_tile_metadata(tile_metadata, tile_index, 0, 0)
    first_cell = (block_index + (expert - tile_index) * block_count) * (slabs_per_row >> 1)
    slab = position - block_index * slabs_per_row
    end_slab = gl.minimum(slabs_per_row, slab + end_position - position)
    slab_range = stream, first_cell, end_slab, gl.to_tensor(1), primitives.get_thread_ids()[1]
    return slab_range, slab, primitives.start_decoding(slab_range, slab, CODES)


@gluon.jit
def store_sums(output: gl.tensor, sums: gl.tuple, token_stride: gl.tensor, token_count: gl.tensor) -> None:
    """Store `sums`, from gemv.multiply_slab, in the first 64 columns of `output` [token_count, token_stride]."""
    _, lane_id = primitives.get_thread_ids()
    for n in gl.static_range(len(sums) // 16):
        for e in gl.static_range(2):
            token = 8 * n + 2 * (lane_id & 3) + e
            if token < token_count:
                for h in gl.static_range(2):
                    offset = token * token_stride + 8 * (lane_id >> 2) + 4 * h
                    reduction.store_vector(output + offset, reduction.select_four_rows(sums, n, e, h))


@gluon.jit(do_not_specialize=["tile_count", "block_count", "slabs_per_row", "split_count", "min_range_length"])
def grouped_gemv_kernel(
    activations: gl.tensor,
    stream: gl.tuple,
    table_words: gl.tensor,
    tile_metadata: gl.tensor,
    partial_sums: gl.tensor,
    tile_count: gl.tensor,
    block_count: gl.tensor,
    slabs_per_row: gl.tensor,
    split_count: gl.tensor,
    min_range_length: gl.tensor,
    CODES: gl.constexpr,
    REGIONS: gl.constexpr,
    TILE_WIDTH: gl.constexpr,
    MMA_TYPE: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Write `partial_sums` [slots, split_count, 64 * block_count]. A row block's last warp zeroes its unused splits."""
    launch_dependents(USE_PDL)
    allocation = primitives.reserve_shared(primitives.SHARED_BASE + primitives.count_shared_bytes(REGIONS))
    warp_id, lane_id = primitives.get_thread_ids()
    loaded_words = primitives.load_table_words(table_words, 32 * warp_id + lane_id, REGIONS)
    slab_count = load_active_tile_count(tile_metadata, tile_count) * block_count * slabs_per_row
    range_length = gl.maximum(gl.cdiv(slab_count, gl.num_programs(0) * gl.num_warps()), min_range_length)
    range_index = primitives.make_warp_uniform(warp_id) * gl.num_programs(0) + gl.program_id(0)
    position = gl.minimum(range_index * range_length, slab_count)
    end_position = gl.minimum(position + range_length, slab_count)
    matrices = stream, tile_metadata, block_count, slabs_per_row
    slab_range, slab, state = start_segment(matrices, position, end_position, CODES)
    primitives.fill_tables(loaded_words, 32 * warp_id + lane_id, REGIONS)
    while position < end_position:
        primitives.prefetch_second_slab(slab_range, state)
        block_index = position // slabs_per_row
        tile_index = block_index // block_count
        _, token_count = load_tile_metadata(tile_metadata, tile_index, 0, 0)
        first_slot = tile_index.to(gl.int64) * TILE_WIDTH
        wait_for_prior_grid(USE_PDL)
        inputs = activations + first_slot * (32 * slabs_per_row)
        sums = gemv.multiply_slab_range(inputs, slab_range, slab, state, token_count, CODES, TILE_WIDTH, MMA_TYPE)
        block_end = (block_index + 1) * slabs_per_row
        position = gl.minimum(block_end, end_position)
        slab_range, slab, state = start_segment(matrices, position, end_position, CODES)
        output = partial_sums + 64 * ((first_slot * split_count - tile_index) * block_count + block_index)
        own_split = range_index - (block_end - slabs_per_row) // range_length
        for split in range(own_split, gl.where(position == block_end, split_count, own_split + 1)):
            store_sums(output + 64 * split * block_count, sums, 64 * split_count * block_count, token_count)
            sums = (gl.to_tensor(0.0),) * (2 * TILE_WIDTH)
    wait_for_prior_grid(USE_PDL)  # in case no tile is active
    allocation._keep_alive()


def compute_min_range_length(packed: PackedWeights, batch: Batch, gpu: DeviceProperties) -> int:
    """Return the lower bound on a warp's slabs, which bounds the splits. It allows for fewer tiles than expected."""
    slabs_per_tile = packed.padded_rows * packed.padded_columns // (CELL_SIZE * SLAB_COLUMNS)
    return math.ceil(0.8 * batch.active_tile_count * slabs_per_tile / (WARP_COUNT * gpu.sm_count))


def accepts_batch(packed: PackedWeights, batch: Batch, gpu: DeviceProperties) -> bool:
    """Return whether `batch` should take this kernel instead of gemv.py's."""
    is_narrow_routed = batch.tile_metadata is not None and batch.tile_width in MAX_REGISTERS
    return is_narrow_routed and compute_min_range_length(packed, batch, gpu) >= MIN_RANGE_LENGTH


def multiply(
    activations: Tensor,
    packed: PackedWeights,
    tables: SharedTables,
    batch: Batch,
    gpu: DeviceProperties,
    result_dtype: torch.dtype,
) -> Tensor:
    """Return the partial sums for transform_output. The parameters are those of gemv.multiply."""
    slabs_per_row = packed.padded_columns // SLAB_COLUMNS
    min_range_length = compute_min_range_length(packed, batch, gpu)
    split_count = math.ceil((slabs_per_row - 1) / min_range_length) + 1
    partial_sums = allocate_partial_sums(result_dtype, packed, batch, split_count)
    grouped_gemv_kernel[gpu.sm_count,](
        activations,
        get_stream_arguments(packed),
        tables.words,
        batch.tile_metadata,
        partial_sums,
        batch.tile_count,
        packed.padded_rows // CELL_SIZE,
        slabs_per_row,
        split_count,
        min_range_length,
        CODES=tables.codes,
        REGIONS=tables.regions,
        TILE_WIDTH=batch.tile_width,
        MMA_TYPE=MMA_TYPES[gemv.select_operand_dtype(packed.codebook.grid, gpu)],
        num_warps=WARP_COUNT,
        maxnreg=MAX_REGISTERS[batch.tile_width],
        **gpu.pdl_options,
    )
    return partial_sums
