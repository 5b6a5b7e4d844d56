"""Fused dequantization and GEMM for tiles of 64 to 256 tokens, with Hopper's wgmma.

A program processes a band: one row block for each of its warpgroups. In a step, each warp decodes one of four adjacent
slabs. The warps of a warpgroup then exchange fragments through shared memory, so that each holds 16 rows of all four
slabs. That keeps a warp's accumulators few, and leaves registers for the warps that hide the decoding latency. The
steps of all bands, in order, are divided equally among the programs (stream-K).

An iteration is one exchange and its wgmma instructions. It covers 8 bytes of each row of a lane, so a step has one
iteration with 8-bit values and two in BF16. As in layout.py, a lane's index is 4 g + t.

Shared memory holds, in order: the tables, the exchange buffers, the pipeline stages of activations, and for each stage
an mbarrier and a count of its readers.
"""

# Gluon builds tuples by concatenation, and allows no annotation on them.
# mypy: disable-error-code="assignment"

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tessera.kernels.code import CELL_SIZE
from tessera.kernels.cuda.batch import Batch, load_tile_metadata
from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, wait_for_prior_grid
from tessera.kernels.cuda.partial_sums import allocate_partial_sums
from tessera.kernels.cuda.slabs import primitives
from tessera.kernels.cuda.slabs.layout import MMA_TYPES, SLAB_COLUMNS, SharedTables, get_stream_arguments
from tessera.kernels.stack import PackedWeights

EXCHANGE_BYTES_PER_WARP = gl.constexpr(2048)
STAGE_BYTES_PER_TOKEN = gl.constexpr(128)


class TileConfig(NamedTuple):
    """The settings of wgmma_kernel for one tile width.

    Attributes:
        max_registers: Per thread.
        is_async: Whether a warp decodes its next slab while wgmma runs, which takes 16 more registers.
    """

    warp_count: int
    max_registers: int
    stage_count: int
    is_async: bool


TILE_CONFIGS = {
    64: TileConfig(16, 128, 4, True),
    128: TileConfig(16, 128, 3, False),
    256: TileConfig(8, 255, 2, True),
}


def count_free_bytes(tile_width: int, gpu: DeviceProperties) -> int:
    """Return the shared memory that the kernel for `tile_width` leaves for the tables."""
    config = TILE_CONFIGS[tile_width]
    stage_bytes = STAGE_BYTES_PER_TOKEN.value * tile_width + 16
    return int(gpu.shared_bytes - config.warp_count * EXCHANGE_BYTES_PER_WARP.value - config.stage_count * stage_bytes)


@gluon.jit
def send_fragments(values: gl.tuple, offset: gl.tensor, stride: gl.tensor, HALF: gl.constexpr) -> None:
    """Store 8 bytes, selected by HALF, of each of the lane's 8 rows of `values`, as wgmma fragments.

    Rows 16 m to 16 m + 15 go to the buffer for warp m, at `offset` + m `stride`. That warp's lanes with g = 2 j + i
    receive rows 8 i + 2 j and 8 i + 2 j + 1 of those, an order that avoids bank conflicts.
    """
    ROW_WORDS: gl.constexpr = len(values) // 8
    _, lane_id = primitives.get_thread_ids()
    offset += stride * (lane_id >> 3) + 16 * (lane_id & 7)
    for j in gl.static_range(4):
        upper = values[2 * j * ROW_WORDS + 2 * HALF :]
        lower = values[(2 * j + 1) * ROW_WORDS + 2 * HALF :]
        primitives.store_shared(offset + 128 * j, (upper[0], lower[0], upper[1], lower[1]))


@gluon.jit
def receive_fragments(offset: gl.tensor, stride: gl.tensor, lane_id: gl.tensor) -> gl.tuple:
    """Load the lane's fragments of four slabs, from buffers at `offset` that are `stride` bytes apart."""
    fragments = ()
    for slab in gl.static_range(4):
        address = primitives.SHARED_BASE + offset + stride * slab + 16 * lane_id
        fragments += primitives.run_ptx("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", 4, "r", (address,))
    return fragments


@gluon.jit
def locate_stage(stage: gl.tensor, PIPELINE: gl.constexpr) -> gl.tuple:
    """Return the addresses of `stage` and of its mbarrier. PIPELINE is (offset, bytes per stage, stage count)."""
    START: gl.constexpr = primitives.SHARED_BASE + PIPELINE[0]
    return START + PIPELINE[1] * stage, START + PIPELINE[1] * PIPELINE[2] + 16 * stage


@gluon.jit
def init_stage(stage: gl.tensor, PIPELINE: gl.constexpr) -> None:
    """Initialize the mbarrier and the reader count of `stage`."""
    PTX: gl.constexpr = "mbarrier.init.shared.b64 [$1], 1; st.shared.b32 [$1 + 8], 0; fence.proxy.async.shared::cta;"
    primitives.run_ptx(PTX, 1, "r", (locate_stage(stage, PIPELINE)[1],))


@gluon.jit
def fill_stage(activations: gl.tensor, stage: gl.tensor, source_index: gl.tensor, PIPELINE: gl.constexpr) -> None:
    """From one warp, start a TMA copy of block `source_index` of `activations` into `stage`."""
    PTX: gl.constexpr = """{ .reg .pred p; elect.sync _|p, -1;
        @p mbarrier.arrive.expect_tx.shared.b64 _, [$2], $4;
        @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$3], $4, [$2]; }"""
    source = activations.to(gl.pointer_type(gl.int8)) + source_index * PIPELINE[1]
    primitives.run_ptx(PTX, 1, "rrlr", locate_stage(stage, PIPELINE) + (source, gl.to_tensor(PIPELINE[1])))


@gluon.jit
def release_stage(
    activations: gl.tensor,
    stage: gl.tensor,
    source_index: gl.tensor,
    READER_COUNT: gl.constexpr,
    PIPELINE: gl.constexpr,
) -> None:
    """Count this warp as a reader of `stage`. The last of READER_COUNT refills it, as fill_stage does."""
    PTX: gl.constexpr = """{ .reg .pred p; elect.sync _|p, -1; mov.b32 $0, 0; @p atom.shared.inc.u32 $0, [$1 + 8], $2;
        setp.eq.u32 p, $0, $2; vote.sync.ballot.b32 $0, p, -1; }"""
    if primitives.run_ptx(PTX, 1, "rr", (locate_stage(stage, PIPELINE)[1], gl.to_tensor(READER_COUNT - 1)))[0] != 0:
        fill_stage(activations, stage, source_index, PIPELINE)


@gluon.jit
def increment_modulo(index: gl.tensor, modulus: gl.tensor) -> gl.tensor:
    """Return (index + 1) % modulus, for `index` below `modulus`, without a division."""
    return gl.where(index + 1 == modulus, 0, index + 1)


@gluon.constexpr_function
def emit_wgmma(tile_width: int, mma_type: str) -> str:
    """Return PTX for one iteration's wgmma instructions. Inputs: 16 fragments, the activations' descriptor, sums."""
    first_input = tile_width // 2
    sums = ", ".join(f"${i}" for i in range(first_input))
    variants = {"e4m3": ("k32.f32", "1, 1, 1"), "s8": ("k32.s32", "1"), "bf16": ("k16.f32", "1, 1, 1, 0")}
    variant, flags = variants[mma_type]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{tile_width}{variant}.{mma_type}.{mma_type}"
    lines = ["{ .reg .b64 inputs; wgmma.fence.sync.aligned;"]
    for slab in range(4):
        weights = ", ".join(f"${first_input + 4 * slab + i}" for i in range(4))
        lines.append(f"add.u64 inputs, ${first_input + 16}, {2 * slab};")
        lines.append(f"{instruction} {{{sums}}}, {{{weights}}}, inputs, {flags};")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.jit
def multiply_stage(
    sums: gl.tuple, fragments: gl.tuple, addresses: gl.tuple, phase: gl.tensor, MMA_TYPE: gl.constexpr
) -> gl.tuple:
    """Wait for `phase` of the stage at `addresses`, and start adding its product with `fragments` to `sums`.

    sums[4 n + 2 h + e] belongs to the lane's row h and token 8 n + 2 t + e.
    """
    WAIT: gl.constexpr = "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni WAIT; }"
    primitives.run_ptx(WAIT, 1, "rr", (addresses[1], phase))
    # The start address and the stride to the next 8 tokens, in units of 16 bytes, and the 128-byte swizzle mode.
    descriptor = (addresses[0].to(gl.uint32) >> 4).to(gl.int64) | (1 << 16 | 64 << 32 | 1 << 62)
    return primitives.update_sums(emit_wgmma(2 * len(sums), MMA_TYPE), "r" * 16 + "l", fragments + (descriptor,), sums)


@gluon.jit
def wait_for_sums(sums: gl.tuple) -> gl.tuple:
    """Return `sums` once the warp's wgmma instructions have completed."""
    return primitives.update_sums("wgmma.wait_group.sync.aligned 0;", "", (), sums)


@gluon.constexpr_function
def emit_store(tile_width: int, output_bits: int) -> str:
    """Return PTX that stores a lane's sums.

    Inputs: the address for the lane's first token, the token stride in bytes, the tokens from that one on, the sums.
    """
    lines = ["{ .reg .pred p; .reg .b64 at; mov.b64 at, $1;"]
    for n, e in product(range(tile_width // 8), range(2)):
        upper = f"${4 + 4 * n + e}"
        lower = f"${6 + 4 * n + e}"
        lines.append(f"setp.gt.s32 p, $3, {8 * n + e};")
        if output_bits == 32:
            lines.append(f"@p st.global.v2.f32 [at], {{{upper}, {lower}}};")
        else:
            lines.append(f"cvt.rn.bf16x2.f32 $0, {lower}, {upper}; @p st.global.b32 [at], $0;")
        lines.append(f"mad.wide.u32 at, $2, {7 if e else 1}, at;")
    return "\n".join([*lines, "}"])


@gluon.jit
def store_sums(output: gl.tensor, sums: gl.tuple, token_stride: gl.tensor, token_count: gl.tensor) -> None:
    """Store `sums` in `output` [token_count, token_stride], from the warp's first row on."""
    OUTPUT_BITS: gl.constexpr = output.dtype.element_ty.primitive_bitwidth
    _, lane_id = primitives.get_thread_ids()
    output += 2 * (lane_id & 3) * token_stride + (2 * (lane_id & 4) + 2 * (lane_id >> 3))
    inputs = output.to(gl.int64), token_stride * (OUTPUT_BITS // 8), token_count - 2 * (lane_id & 3)
    primitives.run_ptx(
        emit_store(2 * len(sums), OUTPUT_BITS), 1, "lrr" + "f" * len(sums), inputs + primitives.convert_to_float32(sums)
    )


@gluon.jit
def start_band(
    matrix: gl.tuple, warp_id: gl.tensor, lane_id: gl.tensor, step: gl.tensor, end_step: gl.tensor, CODES: gl.constexpr
) -> gl.tuple:
    """Start decoding from `step` to the end of its band or to `end_step`, whichever comes first.

    Returns:
        The warp's slab range, its first slab, and the decoder state.
    """
    stream, first_cell, block_count, slabs_per_row, steps_per_band = matrix
    band = step // steps_per_band
    block = gl.minimum(gl.num_warps() // 4 * band + (warp_id >> 2), block_count - 1)
    slab = 4 * (step - band * steps_per_band) + (warp_id & 3)
    block_cell = first_cell + block * (slabs_per_row >> 1)
    end_slab = gl.minimum(slabs_per_row, 4 * (end_step - band * steps_per_band))
    slab_range = stream, block_cell, end_slab, gl.to_tensor(4), lane_id
    return slab_range, slab, primitives.start_decoding(slab_range, slab, CODES)


@gluon.jit(do_not_specialize=["item_count", "block_count", "slabs_per_row", "split_count", "steps_per_program"])
def wgmma_kernel(
    activations: gl.tensor,
    stream: gl.tuple,
    table_words: gl.tensor,
    tile_metadata: gl.tensor,
    partial_sums: gl.tensor,
    item_count: gl.tensor,
    block_count: gl.tensor,
    slabs_per_row: gl.tensor,
    split_count: gl.tensor,
    steps_per_program: gl.tensor,
    CODES: gl.constexpr,
    REGIONS: gl.constexpr,
    TILE_WIDTH: gl.constexpr,
    MMA_TYPE: gl.constexpr,
    STAGE_COUNT: gl.constexpr,
    IS_ASYNC: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Write `partial_sums` [slots, split_count, 64 * block_count].

    A band's last program zeroes the splits that the band does not use. Past a row's last slab, the decoded values are
    arbitrary and the activations are zero.
    """
    OPERAND_BITS: gl.constexpr = activations.dtype.element_ty.primitive_bitwidth
    ITERATIONS_PER_STEP: gl.constexpr = OPERAND_BITS // 8
    BAND_HEIGHT: gl.constexpr = gl.num_warps() // 4
    EXCHANGE_OFFSET: gl.constexpr = primitives.count_shared_bytes(REGIONS)
    PIPELINE_OFFSET: gl.constexpr = EXCHANGE_OFFSET + EXCHANGE_BYTES_PER_WARP * gl.num_warps()
    PIPELINE: gl.constexpr = PIPELINE_OFFSET, STAGE_BYTES_PER_TOKEN * TILE_WIDTH, STAGE_COUNT
    program_id = gl.program_id(0)
    tile_index = gl.program_id(1)
    expert, token_count = load_tile_metadata(tile_metadata, tile_index, item_count, TILE_WIDTH)
    if token_count == 0:
        wait_for_prior_grid(USE_PDL)
        return
    allocation = primitives.reserve_shared(PIPELINE_OFFSET + (PIPELINE[1] + 16) * STAGE_COUNT)
    warp_id, lane_id = primitives.get_thread_ids()
    warp_id = primitives.make_warp_uniform(warp_id)
    if (warp_id < STAGE_COUNT) & (lane_id == 0):
        init_stage(warp_id, PIPELINE)
    loaded_words = primitives.load_table_words(table_words, 32 * warp_id + lane_id, REGIONS)
    steps_per_band = (slabs_per_row + 3) >> 2
    step = program_id * steps_per_program
    end_step = gl.minimum(step + steps_per_program, gl.cdiv(block_count, BAND_HEIGHT) * steps_per_band)
    matrix = stream, expert * block_count * (slabs_per_row >> 1), block_count, slabs_per_row, steps_per_band
    slab_range, slab, state = start_band(matrix, warp_id, lane_id, step, end_step, CODES)
    # The block of activations that the next released stage receives.
    source_index = ITERATIONS_PER_STEP * (slab >> 2)
    source_count = ITERATIONS_PER_STEP * steps_per_band
    primitives.fill_tables(loaded_words, 32 * warp_id + lane_id, REGIONS)
    activations += tile_index.to(gl.int64) * steps_per_band * (128 * TILE_WIDTH)
    partial_sums += tile_index.to(gl.int64) * (TILE_WIDTH * 64) * split_count * block_count
    primitives.prefetch_second_slab(slab_range, state)
    wait_for_prior_grid(USE_PDL)
    for initial_stage in gl.static_range(STAGE_COUNT):
        if (warp_id == initial_stage) & (initial_stage < ITERATIONS_PER_STEP * (end_step - step)):
            fill_stage(activations, warp_id, source_index, PIPELINE)
        source_index = increment_modulo(source_index, source_count)

    # A warpgroup has 4 x 4 exchange buffers, one for each sender and receiver. They are transposed every iteration, so
    # a warp writes only buffers that it has just read, and one barrier suffices.
    buffers = EXCHANGE_OFFSET + EXCHANGE_BYTES_PER_WARP * (warp_id & -4)
    rank = warp_id & 3
    sender_stride = 2048
    receiver_stride = 512
    previous_stage = -1
    phase = 0
    while step < end_step:
        band = step // steps_per_band
        sums = primitives.zero_sums(TILE_WIDTH // 2, MMA_TYPE)
        while step < gl.minimum(end_step, (band + 1) * steps_per_band):
            values, state = primitives.decode_slab(slab_range, slab, state, CODES, OPERAND_BITS)
            for half in gl.static_range(ITERATIONS_PER_STEP):
                send_fragments(values, buffers + sender_stride * rank, receiver_stride, half)
                if IS_ASYNC:
                    sums = wait_for_sums(sums)
                primitives.run_ptx("bar.sync $1, 128;", 1, "r", (1 + (warp_id >> 2),))
                fragments = receive_fragments(buffers + receiver_stride * rank, sender_stride, lane_id)
                sender_stride, receiver_stride = receiver_stride, sender_stride
                remaining_count = ITERATIONS_PER_STEP * (end_step - step) - half  # with this iteration
                if IS_ASYNC:  # noqa: SIM102 (a constexpr)
                    if previous_stage >= 0:
                        if (rank == 0) & (remaining_count >= STAGE_COUNT):  # the barrier covers the other three warps
                            release_stage(activations, previous_stage, source_index, BAND_HEIGHT, PIPELINE)
                        source_index = increment_modulo(source_index, source_count)
                phase ^= (previous_stage == STAGE_COUNT - 1).to(gl.int32)
                stage = increment_modulo(previous_stage, STAGE_COUNT)
                sums = multiply_stage(sums, fragments, locate_stage(stage, PIPELINE), phase, MMA_TYPE)
                if not IS_ASYNC:
                    sums = wait_for_sums(sums)
                    if remaining_count > STAGE_COUNT:
                        release_stage(activations, stage, source_index, gl.num_warps(), PIPELINE)
                    source_index = increment_modulo(source_index, source_count)
                previous_stage = stage
            step += 1
            slab += 4
        if IS_ASYNC:
            sums = wait_for_sums(sums)
        if step == end_step:
            # Launch the dependent kernel last, or its programs concentrate on the first idle SMs.
            launch_dependents(USE_PDL)
        slab_range, slab, state = start_band(matrix, warp_id, lane_id, step, end_step, CODES)
        own_split = program_id - band * steps_per_band // steps_per_program
        for split in range(own_split, gl.where(step == (band + 1) * steps_per_band, split_count, own_split + 1)):
            if BAND_HEIGHT * band + (warp_id >> 2) < block_count:
                output = partial_sums + ((split * block_count + BAND_HEIGHT * band) * 64 + 16 * warp_id)
                store_sums(output, sums, split_count * block_count * 64, token_count)
            sums = primitives.zero_sums(TILE_WIDTH // 2, MMA_TYPE)
        primitives.prefetch_second_slab(slab_range, state)
    allocation._keep_alive()


@lru_cache(maxsize=1024)
def plan_launch(band_count: int, steps_per_band: int, active_tile_count: int, gpu: DeviceProperties) -> tuple[int, int]:
    """Divide the steps of `band_count` bands among programs, to minimize the latency for `active_tile_count` tiles.

    Returns:
        The steps per program, and the split-K factor: the maximum number of programs that one band spans.
    """
    total_steps = band_count * steps_per_band

    def estimate_latency(step_count: int) -> int:
        """In steps. Starting a program takes as long as three, and each change of band as one."""
        wave_count = math.ceil(math.ceil(total_steps / step_count) * active_tile_count / gpu.sm_count)
        band_changes = step_count // steps_per_band + bool(steps_per_band % step_count)
        return wave_count * (3 + step_count + band_changes)

    candidates = {math.ceil(total_steps / program_count) for program_count in range(1, gpu.sm_count + 1)}
    candidates |= {math.ceil(steps_per_band / split_count) for split_count in range(1, 9)}
    steps_per_program = min(sorted(candidates, reverse=True), key=estimate_latency)
    split_count = max(
        (first_step + steps_per_band - 1) // steps_per_program - first_step // steps_per_program + 1
        for first_step in range(0, total_steps, steps_per_band)
    )
    return steps_per_program, split_count


def multiply(
    activations: Tensor,
    packed: PackedWeights,
    tables: SharedTables,
    batch: Batch,
    gpu: DeviceProperties,
    result_dtype: torch.dtype,
) -> Tensor:
    """Return the partial sums for transform_output.

    Args:
        activations: From transform_input, in the wgmma layout and the dtype of `tables`.
        packed: Weights with a repacked stream.
        tables: Lookup tables in the grid's dtype.
        batch: The items of `activations`, with a tile width in TILE_CONFIGS.
        gpu: The current device.
        result_dtype: The dtype that transform_output will write.
    """
    block_count = packed.padded_rows // CELL_SIZE
    slabs_per_row = packed.padded_columns // SLAB_COLUMNS
    config = TILE_CONFIGS[batch.tile_width]
    band_count = math.ceil(block_count / (config.warp_count // 4))
    steps_per_band = math.ceil(slabs_per_row / 4)
    steps_per_program, split_count = plan_launch(band_count, steps_per_band, batch.active_tile_count, gpu)
    partial_sums = allocate_partial_sums(result_dtype, packed, batch, split_count)
    wgmma_kernel[math.ceil(band_count * steps_per_band / steps_per_program), batch.tile_count](
        activations,
        get_stream_arguments(packed),
        tables.words,
        batch.tile_metadata,
        partial_sums,
        batch.item_count,
        block_count,
        slabs_per_row,
        split_count,
        steps_per_program,
        CODES=tables.codes,
        REGIONS=tables.regions,
        TILE_WIDTH=batch.tile_width,
        MMA_TYPE=MMA_TYPES[tables.dtype],
        STAGE_COUNT=config.stage_count,
        IS_ASYNC=config.is_async,
        num_warps=config.warp_count,
        maxnreg=config.max_registers,
        **gpu.pdl_options,
    )
    return partial_sums
