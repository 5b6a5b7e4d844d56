"""Fused dequantization and GEMV for window-coded columns. Written per thread, as cuda/slabs/primitives.py explains.

A warp processes a band, 256 rows, of one slab. Lane 4 g + t decodes the 32 rows from 32 g on, which fill whole words,
of the four columns from 4 t on. Each mma takes two of a lane's rows. The bottleneck is the bank conflicts of one lookup
per weight in a 32 KiB table, so everything else is kept simple.

A thread's `slab_source` is (words, entries, column_order, slab_count, row_group, t). The pointers are advanced to its
matrix, and `row_group` is the index of its 32 rows in that matrix.
"""

from functools import cache

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import constexpr_function
from triton.experimental.gluon import language as gl

from tessera.kernels.code import count_cells
from tessera.kernels.cuda.batch import Batch, load_tile_metadata
from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, wait_for_prior_grid
from tessera.kernels.cuda.slabs import primitives
from tessera.kernels.cuda.slabs.ptx import format_constraints
from tessera.kernels.original.layout import ColumnSlabs, PackedColumnWeights

MAX_REGISTERS_BY_TILE_WIDTH = {1: 80, 8: 128}  # per thread
# The candidates for (programs per SM, warps per program). A grid must fill every SM to that occupancy, or programs that
# start early concentrate on the first idle SMs.
OCCUPANCIES_BY_TILE_WIDTH = {1: ((1, 16), (3, 8)), 8: ((2, 8),)}
BYTES_PER_TOKEN = gl.constexpr(4 * 8 * 33)  # a warp's 256 float32 sums, padded to avoid bank conflicts


@constexpr_function
def emit_rate_branch(rate: int, tile_width: int) -> str:
    """Return the branch of emit_slab_multiply for `rate`.

    A tile of fewer than 8 tokens is replicated. Each mma uses one copy, so that several share their accumulators.
    """
    bits_per_row = rate // 4
    copy_count = 8 // tile_width
    address, mask, low, high, copy = (f"${8 * tile_width + i}" for i in range(1, 6))
    lines = [f"RATE{rate}:"]
    for word in range(bits_per_row + 1):
        registers = ", ".join(f"w{4 * word + column}" for column in range(4))
        lines.append(f"ld.global.nc.v4.b32 {{{registers}}}, [{address} + {64 * word}];")
    for row in range(32):
        word, last_bit = divmod((row + 1) * bits_per_row - 1, 32)
        for column in range(4):
            previous = f"w{4 * word + column}"
            current = f"w{4 * word + 4 + column}"
            if last_bit < 31:
                lines.append(f"shf.r.wrap.b32 at, {current}, {previous}, {30 - last_bit};")
            else:
                lines.append(f"shl.b32 at, {current}, 1;")
            lines.append(f"and.b32 at, at, {mask}; add.u32 at, at, table; ld.shared.u16 v{column}, [at];")
        lines.append(f"mad.lo.u32 a{row % 2}, v1, 65536, v0; mad.lo.u32 a{row % 2 + 2}, v3, 65536, v2;")
        if row % 2:
            sums = "{" + ", ".join(f"${row // 2 // copy_count * 4 + i}" for i in range(4)) + "}"
            lines.append(f"setp.eq.u32 p, {copy}, {row // 2 % copy_count};")
            lines.append(f"selp.b32 b0, {low}, 0, p; selp.b32 b1, {high}, 0, p;")
            lines.append(
                f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sums}, {{a0, a1, a2, a3}}, {{b0, b1}}, {sums};"
            )
    return "\n".join([*lines, "bra.uni DONE;"])


@constexpr_function
def emit_slab_multiply(rates: "tuple[int, ...]", tile_width: int) -> str:
    """Return PTX that decodes a band of a slab at any of `rates`, and adds its product to the sums.

    Inputs: the rate, the address of the lane's words, 2 * the window mask, two pairs of activations, the lane's copy
    index, the sums.
    """
    header = f"{{ .reg .pred p; .reg .b32 table, at, v<4>, a<4>, b<2>, w<{max(rates) + 4}>; mov.u32 table, global_smem;"
    jumps = [f"setp.eq.u32 p, ${8 * tile_width}, {rate}; @p bra.uni RATE{rate};" for rate in rates]
    branches = [emit_rate_branch(rate, tile_width) for rate in rates]
    return "\n".join([header, *jumps, "bra.uni DONE;", *branches, "DONE: }"])


@gluon.jit
def locate_band(block_counts: gl.tuple, band: gl.tensor) -> gl.tuple:
    """Locate `band` among members that have `block_counts` row blocks.

    Returns:
        Its member, its first row block in the member and in the module, and the member's row blocks from there on.
    """
    location = band, band, band, band
    blocks_before = 0
    for member in gl.static_range(len(block_counts)):
        if band >= 0:
            location = gl.to_tensor(member), 4 * band, blocks_before + 4 * band, block_counts[member] - 4 * band
        band -= (block_counts[member] + 3) // 4
        blocks_before += block_counts[member]
    return location


@gluon.jit
def load_slab_header(slab_source: gl.tuple, slab: gl.tensor) -> gl.tuple:
    """Issue loads of the entry of `slab` and the lane's four column indices. Nothing stalls until they are used."""
    _, entries, column_order, slab_count, _, _ = slab_source
    columns = column_order + 16 * gl.minimum(slab, slab_count - 1)
    entry = gl.load(entries + slab, slab < slab_count, other=0)
    return entry, primitives.run_ptx("ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];", 4, "l", (columns,))


@gluon.jit
def prefetch_slab(slab_source: gl.tuple, header: gl.tuple) -> gl.tuple:
    """Prefetch the words of the slab with `header` into L2. Return its rate, and the lane's address and columns."""
    words, _, _, _, row_group, t = slab_source
    entry, columns = header
    rate = entry.to(gl.int32) & 255
    words += 16 * ((entry >> 8) + row_group * (rate >> 2))
    for offset in range(32 * t, 4 * rate + 16, 128):
        primitives.run_ptx("prefetch.global.L2 [$1];", 1, "l", (words + offset,))
    return rate, (words + 4 * t).to(gl.int64), columns


@gluon.jit
def load_pair(inputs: gl.tensor, low_column: gl.tensor, high_column: gl.tensor, mask: gl.tensor) -> gl.tensor:
    """Load two BF16 `inputs` into one word. A negative column or a false `mask` gives zero."""
    low = gl.load(inputs + low_column, mask & (low_column >= 0), other=0.0).to(gl.uint16, bitcast=True)
    high = gl.load(inputs + high_column, mask & (high_column >= 0), other=0.0).to(gl.uint16, bitcast=True)
    return low.to(gl.int32) | high.to(gl.int32) << 16


@gluon.jit(do_not_specialize=["item_count", "slab_count"])
def column_gemv_kernel(
    activations: gl.tensor,
    words: gl.tensor,
    entries: gl.tensor,
    column_order: gl.tensor,
    tables: gl.tensor,
    table_metadata: gl.tensor,
    block_counts: gl.tuple,
    tile_metadata: gl.tensor,
    partial_sums: gl.tensor,
    item_count: gl.tensor,
    slab_count: gl.tensor,
    row_count: gl.tensor,
    column_count: gl.tensor,
    RATES: gl.constexpr,
    SHARED_BYTES: gl.constexpr,
    TILE_WIDTH: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Multiply one band by one token tile, over one split of the slabs."""
    WARP_COUNT: gl.constexpr = gl.num_warps()
    launch_dependents(USE_PDL)
    split = gl.program_id(0)
    split_count = gl.num_programs(0)
    tile_index = gl.program_id(2)
    expert, token_count = load_tile_metadata(tile_metadata, tile_index, item_count, TILE_WIDTH)
    if token_count == 0:
        wait_for_prior_grid(USE_PDL)
        return
    allocation = primitives.reserve_shared(SHARED_BYTES)
    # Triton declares `global_smem` only in a kernel that reads its allocation. ptxas eliminates this read.
    dummy_read = allocation.index(0).load(gl.BlockedLayout([1], [32], [WARP_COUNT], [0]))
    primitives.run_ptx("", 1, "r", (dummy_read.to(gl.int32),))
    shared_base = primitives.run_ptx("mov.u32 $0, global_smem;", 1, "", ())[0]
    warp_id, lane_id = primitives.get_thread_ids()
    thread_id = 32 * warp_id + lane_id
    g = lane_id >> 2
    t = lane_id & 3
    # Each dependent load adds a DRAM round trip, so `block_counts` is passed by value.
    member, member_block, module_block, remaining_blocks = locate_band(block_counts, gl.program_id(1))
    matrix = expert * len(block_counts) + member
    row_group = 2 * member_block + gl.minimum(g, 2 * remaining_blocks - 1)
    matrix_entries = entries + matrix * slab_count
    slab_source = words, matrix_entries, column_order + 16 * matrix * slab_count + 4 * t, slab_count, row_group, t
    slab = split + split_count * warp_id
    stride = split_count * WARP_COUNT
    table_start = gl.load(table_metadata + 2 * matrix)
    table_bytes = 2 << gl.load(table_metadata + 2 * matrix + 1)
    first_header = load_slab_header(slab_source, slab)
    next_header = load_slab_header(slab_source, slab + stride)
    rate, address, columns = prefetch_slab(slab_source, first_header)
    for chunk in range(16 * thread_id, table_bytes, 512 * WARP_COUNT):
        addresses = shared_base + chunk, tables + table_start + chunk // 2
        primitives.run_ptx("cp.async.cg.shared.global [$1], [$2], 16;", 1, "rl", addresses)
    primitives.wait_for_tables()
    wait_for_prior_grid(USE_PDL)

    inputs = activations + (tile_index * TILE_WIDTH + g % TILE_WIDTH).to(gl.int64) * column_count
    token_mask = g % TILE_WIDTH < token_count
    sums = (gl.to_tensor(0.0),) * (8 * TILE_WIDTH)
    while rate != 0:  # the empty slabs come last
        low = load_pair(inputs, columns[0], columns[1], token_mask)
        high = load_pair(inputs, columns[2], columns[3], token_mask)
        # Gluon cannot unpack into a tuple.
        operands = (rate, address, table_bytes - 2, low, high, g // TILE_WIDTH) + sums  # noqa: RUF005
        rate, address, columns = prefetch_slab(slab_source, next_header)
        slab += stride
        next_header = load_slab_header(slab_source, slab + stride)
        sums = gl.inline_asm_elementwise(
            emit_slab_multiply(RATES, TILE_WIDTH),
            format_constraints(8 * TILE_WIDTH, "rlrrrr", 8 * TILE_WIDTH, "f"),
            operands,
            (gl.float32,) * (8 * TILE_WIDTH),
            False,
            1,
        )

    primitives.sync_threads()  # the sums overwrite the table
    for i in gl.static_range(8 * TILE_WIDTH):
        n = 2 * t + i % 2
        padded_row = 33 * g + 2 * (i // 4 * (8 // TILE_WIDTH) + n // TILE_WIDTH) + i // 2 % 2
        sum_address = shared_base + (warp_id * TILE_WIDTH + n % TILE_WIDTH) * BYTES_PER_TOKEN + 4 * padded_row
        primitives.run_ptx("st.shared.f32 [$1], $2;", 1, "rf", (sum_address, sums[i]))
    primitives.sync_threads()
    for index in range(thread_id, 256 * token_count, 32 * WARP_COUNT):
        token = index >> 8
        row = index & 255
        total = 0.0
        for source_warp in gl.static_range(WARP_COUNT):
            source = shared_base + (source_warp * TILE_WIDTH + token) * BYTES_PER_TOKEN + 4 * (row + (row >> 5))
            total += primitives.run_ptx("ld.shared.b32 $0, [$1];", 1, "r", (source,))[0].to(gl.float32, bitcast=True)
        if row < 64 * remaining_blocks:
            slot = (tile_index * TILE_WIDTH + token).to(gl.int64)
            output = partial_sums + (slot * split_count + split) * row_count + 64 * module_block + row
            primitives.run_ptx("st.global.f32 [$1], $2;", 1, "lf", (output.to(gl.int64), total))
    allocation._keep_alive()


def can_fit_tables(slabs: ColumnSlabs, gpu: DeviceProperties) -> bool:
    """Return whether each table of `slabs`, with 16-bit values, fits in the shared memory of `gpu`."""
    return 2 << slabs.max_window_bits <= gpu.shared_bytes


@cache
def plan_launch(programs_per_split: int, slab_count: int, tile_width: int, sm_count: int) -> tuple[int, int]:
    """Return the split-K factor and the warps per program that minimize the estimated latency of the busiest SM.

    Args:
        programs_per_split: The bands times the active token tiles.
        slab_count: The slabs of a matrix, which the splits divide.
        tile_width: 1 or 8.
        sm_count: The GPU's streaming multiprocessors.
    """

    def estimate_latency(candidate: tuple[int, int]) -> float:
        """In slabs. Starting a program takes as long as three, and reducing three splits as one."""
        split_count, _ = candidate
        programs_per_sm = triton.cdiv(programs_per_split * split_count, sm_count)
        return float(programs_per_sm * (slab_count / split_count + 3) + split_count / 3)

    candidates = [
        (max(1, min(programs_per_sm * sm_count // programs_per_split, slab_count // warp_count)), warp_count)
        for programs_per_sm, warp_count in OCCUPANCIES_BY_TILE_WIDTH[tile_width]
    ]
    return min(candidates, key=estimate_latency)


def multiply_split_k(activations: Tensor, packed: PackedColumnWeights, batch: Batch, gpu: DeviceProperties) -> Tensor:
    """Compute the partial sums for transform_output.

    Args:
        activations: BF16 [slots, padded columns] from transform_input.
        packed: Window-coded weights whose tables fit in shared memory.
        batch: The items of `activations`, with a tile width of 1 or 8.
        gpu: The current device.

    Returns:
        float32 [slots, splits, padded rows].
    """
    slabs = packed.slabs
    slab_count = slabs.entries.shape[1]
    block_counts = tuple(map(count_cells, packed.member_rows))
    band_count = sum(triton.cdiv(block_count, 4) for block_count in block_counts)
    programs_per_split = band_count * batch.active_tile_count
    split_count, warp_count = plan_launch(programs_per_split, slab_count, batch.tile_width, gpu.sm_count)
    partial_sums = activations.new_empty(batch.slot_count, split_count, packed.padded_rows, dtype=torch.float32)
    column_gemv_kernel[split_count, band_count, batch.tile_count](
        activations,
        slabs.words,
        slabs.entries,
        slabs.column_order,
        slabs.tables,
        slabs.table_metadata,
        block_counts,
        batch.tile_metadata,
        partial_sums,
        batch.item_count,
        slab_count,
        packed.padded_rows,
        packed.padded_columns,
        RATES=slabs.rates,
        SHARED_BYTES=max(2 << slabs.max_window_bits, warp_count * batch.tile_width * BYTES_PER_TOKEN.value),
        TILE_WIDTH=batch.tile_width,
        num_warps=warp_count,
        maxnreg=MAX_REGISTERS_BY_TILE_WIDTH[batch.tile_width],
        **gpu.pdl_options,
    )
    return partial_sums
