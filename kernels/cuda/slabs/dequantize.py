"""Dequantizes a repacked stream into a tile."""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tessera.kernels.code import CELL_SIZE
from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, wait_for_prior_grid
from tessera.kernels.cuda.slabs import primitives
from tessera.kernels.cuda.slabs.layout import SLAB_COLUMNS, SharedTables, get_stream_arguments
from tessera.kernels.stack import PackedWeights

WARP_COUNT = 16


@gluon.jit(do_not_specialize=["first_cell", "slab_count", "slabs_per_row"])
def dequantize_slabs_kernel(
    stream: gl.tuple,
    table_words: gl.tensor,
    tile: gl.tensor,
    first_cell: gl.tensor,
    slab_count: gl.tensor,
    slabs_per_row: gl.tensor,
    CODES: gl.constexpr,
    REGIONS: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Write the `slab_count` slabs from `first_cell` on into `tile`, in a grid-stride loop over warps."""
    launch_dependents(USE_PDL)
    allocation = primitives.reserve_shared(primitives.SHARED_BASE + primitives.count_shared_bytes(REGIONS))
    warp_id, lane_id = primitives.get_thread_ids()
    slab = gl.program_id(0) * gl.num_warps() + warp_id
    stride = gl.num_programs(0) * gl.num_warps()
    slab_range = stream, first_cell, slab_count, stride, lane_id
    loaded_words = primitives.load_table_words(table_words, 32 * warp_id + lane_id, REGIONS)
    state = primitives.start_decoding(slab_range, slab, CODES)
    primitives.fill_tables(loaded_words, 32 * warp_id + lane_id, REGIONS)
    wait_for_prior_grid(USE_PDL)
    while slab < slab_count:
        values, state = primitives.decode_slab(slab_range, slab, state, CODES, tile.dtype.element_ty.primitive_bitwidth)
        first_row = slab // slabs_per_row * 64 + (lane_id >> 2) * 8
        first_column = slab % slabs_per_row * 32 + (lane_id & 3) * 8
        output = tile + first_row.to(gl.int64) * (32 * slabs_per_row) + first_column
        for row in gl.static_range(8):
            if tile.dtype.element_ty == gl.bfloat16:
                primitives.store_global(output, values[4 * row : 4 * row + 4])
            else:
                operands = (output,) + values[2 * row : 2 * row + 2]
                primitives.run_ptx("st.global.v2.b32 [$1], {$2, $3};", 1, "lrr", operands)
            output += 32 * slabs_per_row
        slab += stride
    allocation._keep_alive()


def dequantize_slabs(
    packed: PackedWeights, tables: SharedTables, gpu: DeviceProperties, first_row: int, tile: Tensor
) -> None:
    """Dequantize a range of rows, without the row and column scales.

    Args:
        packed: Weights with a repacked stream.
        tables: The lookup tables, in the dtype of `tile`.
        gpu: The current device.
        first_row: A multiple of CELL_SIZE.
        tile: The output, contiguous [a multiple of CELL_SIZE, padded columns].
    """
    slab_count = tile.numel() // (CELL_SIZE * SLAB_COLUMNS)
    dequantize_slabs_kernel[min(gpu.sm_count, triton.cdiv(slab_count, WARP_COUNT)),](
        get_stream_arguments(packed),
        tables.words,
        tile.view(torch.uint8) if tile.itemsize == 1 else tile,  # Triton has no E4M3 type before sm_89
        first_row * packed.padded_columns // CELL_SIZE**2,
        slab_count,
        tile.shape[1] // SLAB_COLUMNS,
        CODES=tables.codes,
        REGIONS=tables.regions,
        num_warps=WARP_COUNT,
        **gpu.pdl_options,
    )
