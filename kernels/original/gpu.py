"""The CUDA backend for column matrices: a GEMV on the slabs for small batches, and a dequantized tile for the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels import columns
from tessera.kernels.code import CELL_SIZE
from tessera.kernels.cuda.backend import CudaBackend
from tessera.kernels.cuda.batch import build_dense_batch, build_routed_batch
from tessera.kernels.cuda.device import DeviceProperties
from tessera.kernels.cuda.partial_sums import PartialSums, transform_output
from tessera.kernels.cuda.portable import load_nibbles
from tessera.kernels.cuda.rotations import transform_input
from tessera.kernels.original import gemv
from tessera.kernels.original.layout import PackedColumnWeights
from tessera.kernels.reference import GRID_DTYPES

MAX_DIRECT_TOKENS_PER_EXPERT = 32  # the measured crossover
GROUP_BITS = tl.constexpr(columns.GROUP_BITS)
LOW_TAPS = tl.constexpr(columns.TAPS[0])
HIGH_TAPS = tl.constexpr(columns.TAPS[1])


@triton.jit
def read_bits(column_words: tl.tensor, last_bit: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the 32 bits of a column that end at `last_bit`, which must be past the first of `column_words`."""
    word = tl.load(column_words + 16 * (last_bit >> 5), mask, other=0).to(tl.uint32)
    previous_word = tl.load(column_words + 16 * (last_bit >> 5) - 16, mask, other=0).to(tl.uint32)
    return (word >> (~last_bit & 31).to(tl.uint32) | previous_word << 1 << (last_bit & 31).to(tl.uint32)).to(tl.int32)


@triton.jit
def decode_pair_indices(column_words: tl.tensor, group: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the table indices of the two E2M1 pairs in each `group` of four rows of a trellis-coded column."""
    first_bit = 96 + GROUP_BITS * group
    field = read_bits(column_words, first_bit + GROUP_BITS - 1, mask)
    subset = 0
    for tap in tl.static_range(7):
        bit_index = first_bit - GROUP_BITS * (6 - tap)
        u = tl.load(column_words + 16 * (bit_index >> 5), mask, other=0) >> (~bit_index & 31) & 1
        subset ^= u * ((LOW_TAPS >> tap & 1) + 2 * (HIGH_TAPS >> tap & 1))
    return (subset - (field >> 6) & 3) << 6 | field >> 8 & 63, field & 255


@triton.jit(do_not_specialize=["member_count", "block_count", "slab_count"])
def dequantize_columns_kernel(
    words: tl.tensor,
    entries: tl.tensor,
    column_order: tl.tensor,
    tables: tl.tensor,
    table_metadata: tl.tensor,
    row_blocks: tl.tensor,
    scale_indices: tl.tensor,
    tile: tl.tensor,
    member_count: tl.tensor,
    block_count: tl.tensor,
    slab_count: tl.tensor,
    column_count: tl.tensor,
    POSITION_COUNT: tl.constexpr,
    SHARED_TABLE_SIZE: tl.constexpr,
) -> None:
    """Dequantize one of an expert's `block_count` row blocks, at POSITION_COUNT positions of `column_order`.

    Positions are the first axis, along which Triton lays out a warp by default. If SHARED_TABLE_SIZE is not 0, lookups
    use a table of that many values in shared memory.
    """
    row_block = row_blocks + 2 * (tl.program_id(0) % block_count)
    position = tl.max_contiguous(tl.program_id(1) * POSITION_COUNT + tl.arange(0, POSITION_COUNT), 1)[:, None]
    matrix = tl.program_id(0) // block_count * member_count + tl.load(row_block)
    first_row = 64 * tl.load(row_block + 1)
    column = tl.load(column_order + matrix * slab_count * 16 + position, position < slab_count * 16, other=-1)
    entry = tl.load(entries + matrix * slab_count + position // 16, column >= 0, other=0)
    mask = column >= 0
    column_words = words + (entry >> 8) * 16 + position % 16
    table = tables + tl.load(table_metadata + 2 * matrix)
    block_offset = tl.program_id(0).to(tl.int64) * 64 * column_count
    if scale_indices is None:
        row = tl.arange(0, 64)[None, :]
        window_mask = (1 << tl.load(table_metadata + 2 * matrix + 1)) - 1
        last_bit = 31 + (first_row + row + 1) * (entry.to(tl.int32) >> 2 & 63)
        window = read_bits(column_words, last_bit, mask) & window_mask
        if SHARED_TABLE_SIZE:
            table = tl.load(table + tl.arange(0, SHARED_TABLE_SIZE), tl.arange(0, SHARED_TABLE_SIZE) < window_mask + 1)
            values = tl.gather(table, window.reshape(64 * POSITION_COUNT), 0).reshape(POSITION_COUNT, 64)
        else:
            values = tl.load(table + window)
        tl.store(tile + block_offset + (row * column_count + column), values.to(tile.dtype.element_ty), mask)
    else:
        group = tl.arange(0, 16)[None, :]
        pair_indices = decode_pair_indices(column_words, first_row // 4 + group, mask)
        for i in tl.static_range(4):
            offset = (4 * group + i) * column_count + tl.maximum(column, 0)
            scales = tl.load(table + 512 + load_nibbles(scale_indices + block_offset // 32, offset // 16))
            values = tl.load(table + 2 * pair_indices[i // 2] + i % 2).to(tl.float32) * scales
            tl.store(tile + block_offset + offset, values.to(tile.dtype.element_ty), mask)


class ColumnCudaBackend:
    """Multiplies by one module's column matrices on a CUDA device.

    Args:
        packed: The weights.
        gpu: The device that holds `packed`.
        use_gluon: Whether to allow the GEMV, which is written in Gluon.
    """

    def __init__(self, packed: PackedColumnWeights, gpu: DeviceProperties, use_gluon: bool) -> None:
        self.packed = packed
        self.gpu = gpu
        use_gemv = use_gluon and packed.codebook.grid != "e2m1" and gemv.can_fit_tables(packed.slabs, gpu)
        self.max_direct_items = MAX_DIRECT_TOKENS_PER_EXPERT * packed.expert_count if use_gemv else 0
        if packed.row_scales.is_cuda:  # the GEMV reads the weights before its wait_for_prior_grid
            torch.cuda.current_stream(packed.row_scales.device).synchronize()

    @property
    def probe_token_counts(self) -> tuple[int, ...]:
        """Batch sizes for both tile widths of the GEMV, and for the dequantized tile."""
        return 1, self.packed.expert_count + 1, self.max_direct_items + 1

    def dequantize_tile(self, dtype: torch.dtype) -> Tensor:
        """Return all weights as `dtype` [experts * padded rows, padded columns], without row scales."""
        packed = self.packed
        slabs = packed.slabs
        kernel_dtype = dtype if self.gpu.supports_fp8 else torch.bfloat16  # older GPUs cannot convert to E4M3 in Triton
        tile = slabs.tables.new_empty(packed.row_scales.numel(), packed.padded_columns, dtype=kernel_dtype)
        if packed.columns % CELL_SIZE:
            tile.view(torch.uint8)[:, packed.columns * kernel_dtype.itemsize :] = 0
        is_window_coded = slabs.scale_indices is None
        position_count = 256 if is_window_coded else 64
        grid = len(tile) // CELL_SIZE, triton.cdiv(slabs.column_order.shape[1], position_count)
        with torch.cuda.device_of(tile):
            dequantize_columns_kernel[grid](
                slabs.words,
                slabs.entries,
                slabs.column_order,
                slabs.tables,
                slabs.table_metadata,
                slabs.row_blocks,
                slabs.scale_indices,
                tile,
                len(packed.member_rows),
                len(slabs.row_blocks),
                slabs.entries.shape[1],
                packed.padded_columns,
                POSITION_COUNT=position_count,
                SHARED_TABLE_SIZE=2**slabs.max_window_bits if slabs.max_window_bits <= 15 else 0,
                num_warps=16 if is_window_coded else 4,
            )
        return tile.to(dtype)

    def multiply(self, x: Tensor, choices: Tensor | None) -> tuple[str, Tensor]:
        """Apply the linear operation. The parameters and the result are those of CudaBackend.multiply."""
        packed = self.packed
        gpu = self.gpu
        item_count = len(x if choices is None else choices)
        if item_count > self.max_direct_items:
            tile = self.dequantize_tile(GRID_DTYPES[packed.codebook.grid] if gpu.supports_fp8 else torch.bfloat16)
            _, y = CudaBackend(packed.with_tile(tile), resident=True, gpu=gpu).multiply(x, choices)
            return "column-decode" if choices is None else "column-grouped-decode", y
        with torch.cuda.device_of(x):
            tile_width = 1 if item_count <= packed.expert_count else 8
            if choices is None:
                batch = build_dense_batch(item_count, tile_width)
            else:
                batch = build_routed_batch(choices, packed.expert_count, tile_width, gpu)
            if x.stride(1) != 1:
                x = x.contiguous()
            activations, token_scales = transform_input(x, packed, batch, gpu, torch.bfloat16)
            partial_sums = gemv.multiply_split_k(activations, packed, batch, gpu)
            y = transform_output(PartialSums(partial_sums, token_scales, packed, batch, x.dtype), gpu)
        return "column-direct" if choices is None else "column-grouped", y
