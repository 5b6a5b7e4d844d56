"""A persistent GEMM for large batches on Hopper, with the output transform in its epilogue.

It is written in Gluon because Triton waits for each INT8 wgmma before it issues the next, and drains its pipeline after
each output tile.
"""

import math

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, wait_for_prior_grid
from tessera.kernels.stack import PackedWeights

TILE_WIDTH = 128  # tokens
GROUP_SIZE = gl.constexpr(16)  # concurrent output tiles span this many token tiles, so both operands are reused in L2
# Triton 3.6 has only the second names, and 3.9 only the first.
load_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store_async = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.constexpr_function
def build_sum_layout(row_count: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    """Return the layout of wgmma's sums [TILE_WIDTH, row_count], for operands of `dtype`."""
    instruction_rows = min(row_count, 128) if dtype == gl.int8 else row_count  # Triton rejects 256 in INT8
    return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, instruction_rows, 256 // dtype.primitive_bitwidth])


@gluon.jit
def store_hadamard_matrix() -> gl.shared_memory_descriptor:
    """Return the orthonormal Hadamard matrix in shared memory, as BF16 [64, 64]."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    row = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    common_bits = row & gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    parity = 0x6996 >> ((common_bits ^ (common_bits >> 4)) & 15) & 1  # 0x6996 lists the parities of 0 to 15
    values = (0x3E00 | parity << 15).to(gl.uint16).to(gl.bfloat16, bitcast=True)  # plus or minus 1/8
    hadamard = gl.allocate_shared_memory(gl.bfloat16, [64, 64], gl.NVMMASharedLayout(128, 16), values)
    hopper.fence_async_shared()
    return hadamard


@gluon.jit
def rotate_on_tensor_cores(
    block: gl.tensor, hadamard: gl.shared_memory_descriptor, HIGH_PRECISION: gl.constexpr
) -> gl.tensor:
    """Multiply `block`, float32 [n, 64], by `hadamard`.

    One BF16 term suffices for a BF16 result. HIGH_PRECISION adds a second, for 16 significant bits.
    """
    OPERAND_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, block.type.layout, 2)
    high = block.to(gl.bfloat16)
    rotated = hopper.warpgroup_mma(gl.convert_layout(high, OPERAND_LAYOUT), hadamard, block, use_acc=False)
    if HIGH_PRECISION:
        low = (block - high.to(gl.float32)).to(gl.bfloat16)
        rotated = hopper.warpgroup_mma(gl.convert_layout(low, OPERAND_LAYOUT), hadamard, rotated)
    return rotated


@gluon.jit
def split_row_blocks(sums: gl.tensor) -> gl.tuple:
    """Split `sums` [tokens, 64 n] into n tensors [tokens, 64], in registers."""
    if sums.shape[1] == 64:
        return (gl.convert_layout(sums, build_sum_layout(64, gl.bfloat16), assert_trivial=True),)
    else:  # noqa: RET505 (Triton compiles whatever follows a return)
        left, right = sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()
        return split_row_blocks(left) + split_row_blocks(right)


@gluon.jit
def locate_output_tile(tile_index: gl.tensor, token_tile_count: gl.tensor, row_tile_count: gl.tensor) -> gl.tuple:
    """Return the token tile and the row tile of output tile `tile_index`."""
    group_start = tile_index // (GROUP_SIZE * row_tile_count) * GROUP_SIZE
    index_in_group = tile_index % (GROUP_SIZE * row_tile_count)
    group_size = gl.minimum(token_tile_count - group_start, GROUP_SIZE)
    return group_start + index_in_group % group_size, index_in_group // group_size


@gluon.jit
def fill_stage(
    operands: gl.tuple,
    mbarriers: gl.shared_memory_descriptor,
    tiles: gl.tuple,
    step: gl.tensor,
    stage: gl.tensor,
    mask: gl.tensor,
) -> None:
    """If `mask`, start loading the blocks of `step` into `stage`, for the output tile at `tiles`.

    `operands` has the descriptor and the stages of the activations, and then those of the weights.
    """
    barrier = mbarriers.index(stage)
    mbarrier.expect(barrier, operands[0][0].block_type.nbytes + operands[1][0].block_type.nbytes, mask)
    for i in gl.static_range(2):
        start = [tiles[i] * operands[i][0].block_shape[0], step * operands[i][0].block_shape[1]]
        load_async(operands[i][0], start, barrier, operands[i][1].index(stage), mask)


@gluon.jit
def allocate_stages(descriptor: tl.tensor_descriptor, STAGE_COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Return shared memory for STAGE_COUNT blocks of `descriptor`."""
    shape: gl.constexpr = [STAGE_COUNT, descriptor.block_shape[0], descriptor.block_shape[1]]
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit(do_not_specialize=["token_count"])
def gemm_kernel(
    activations: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    y: tl.tensor_descriptor,
    token_scales: gl.tensor,
    row_scales: gl.tensor,
    bias: gl.tensor,
    token_count: gl.tensor,
    row_count: gl.tensor,
    column_count: gl.tensor,
    STAGE_COUNT: gl.constexpr,
    ROTATED: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    """Compute `y` in output tiles of WIDTH tokens by HEIGHT rows, in a grid-stride loop."""
    WIDTH: gl.constexpr = activations.block_shape[0]
    HEIGHT: gl.constexpr = weights.block_shape[0]
    SUM_DTYPE: gl.constexpr = gl.int32 if weights.dtype == gl.int8 else gl.float32
    BLOCK_LAYOUT: gl.constexpr = build_sum_layout(64, gl.bfloat16)
    launch_dependents(USE_PDL)
    input_stages = allocate_stages(activations, STAGE_COUNT)
    weight_stages = allocate_stages(weights, STAGE_COUNT)
    operands = (activations, input_stages), (weights, weight_stages)
    output_block = gl.allocate_shared_memory(y.dtype, y.block_shape, y.layout)
    mbarriers = gl.allocate_shared_memory(gl.int64, [STAGE_COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGE_COUNT):
        mbarrier.init(mbarriers.index(i), count=1)
    hadamard = store_hadamard_matrix()
    tile_counts = gl.cdiv(token_count, WIDTH), gl.cdiv(row_count, HEIGHT)
    tile_count = tile_counts[0] * tile_counts[1]
    step_count = gl.cdiv(column_count, weights.block_shape[1])
    tiles = locate_output_tile(gl.program_id(0), *tile_counts)
    wait_for_prior_grid(USE_PDL)
    for i in gl.static_range(STAGE_COUNT - 1):
        fill_stage(operands, mbarriers, tiles, i, i, i < step_count)
    stage = 0
    phase = 0
    for tile_index in range(gl.program_id(0), tile_count, gl.num_programs(0)):
        first_token = tiles[0] * WIDTH
        first_row = tiles[1] * HEIGHT
        prefetch_row = first_row + gl.arange(0, HEIGHT, gl.BlockedLayout([1], [32], [8], [0]))
        prefetch_address = row_scales + gl.minimum(prefetch_row, row_count - 1)
        gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [prefetch_address], gl.int32, False, 1)
        if token_scales is not None:
            token = first_token + gl.arange(0, WIDTH, gl.SliceLayout(1, BLOCK_LAYOUT))[:, None]
            input_scales = gl.load(token_scales + token, token < token_count)
        sums = gl.zeros([WIDTH, HEIGHT], SUM_DTYPE, build_sum_layout(HEIGHT, weights.dtype))
        for step in range(step_count):
            mbarrier.wait(mbarriers.index(stage), phase)
            weight_block = weight_stages.index(stage).permute((1, 0))
            pending_sums = hopper.warpgroup_mma(input_stages.index(stage), weight_block, sums, is_async=True)
            sums = hopper.warpgroup_mma_wait(1, (pending_sums,))
            previous_stage = gl.where(stage == 0, STAGE_COUNT, stage) - 1
            next_step = step + (STAGE_COUNT - 1)
            fill_stage(operands, mbarriers, tiles, next_step, previous_stage, next_step < step_count)
            stage = gl.where(stage == STAGE_COUNT - 1, 0, stage + 1)
            phase ^= (stage == 0).to(gl.int32)

        # The next tile's first loads overlap with the epilogue.
        next_index = tile_index + gl.num_programs(0)
        tiles = locate_output_tile(gl.minimum(next_index, tile_count - 1), *tile_counts)
        for i in gl.static_range(STAGE_COUNT - 1):
            mask = (next_index < tile_count) & (i < step_count)
            fill_stage(operands, mbarriers, tiles, i, (stage + i) % STAGE_COUNT, mask)
        blocks = split_row_blocks(hopper.warpgroup_mma_wait(0, (sums,)))
        for i in gl.static_range(HEIGHT // 64):
            row = first_row + 64 * i + gl.arange(0, 64, gl.SliceLayout(0, BLOCK_LAYOUT))[None, :]
            scales = gl.load(row_scales + row, row < row_count)
            result = blocks[i].to(gl.float32)
            if token_scales is not None:
                result *= input_scales
            if ROTATED:
                result = rotate_on_tensor_cores(result, hadamard, y.dtype != gl.bfloat16)
            result *= scales
            if bias is not None:
                result += gl.load(bias + row, row < row_count)
            tma.store_wait(0)
            output_block.store(result.to(y.dtype))
            hopper.fence_async_shared()
            store_async(y, [first_token, first_row + 64 * i], output_block)
    tma.store_wait(0)


def _build_descriptor(tensor: Tensor, block_shape: list[int]) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, block_shape, gl.NVMMASharedLayout(128, 8 * tensor.itemsize))


def _count_output_tiles(token_count: int, row_count: int, tile_height: int) -> int:
    return math.ceil(token_count / TILE_WIDTH) * math.ceil(row_count / tile_height)


def select_tile_height(token_count: int, row_count: int, gpu: DeviceProperties) -> int:
    """Return the rows per output tile that minimize the estimated latency of a [token_count, row_count] result."""

    def estimate_latency(tile_height: int) -> int:
        wave_count = math.ceil(_count_output_tiles(token_count, row_count, tile_height) / gpu.sm_count)
        return wave_count * (tile_height + 64)

    return min((256, 128, 64), key=estimate_latency)


def list_probe_token_counts(min_token_count: int, row_count: int, gpu: DeviceProperties) -> list[int]:
    """Return the smallest batch, of `min_token_count` or more, for each tile height that `row_count` rows may take."""
    candidates = reversed(range(min_token_count, 1024, 64))
    return list({select_tile_height(count, row_count, gpu): count for count in candidates}.values())


def multiply(
    activations: Tensor,
    token_scales: Tensor | None,
    tile: Tensor,
    first_row: int,
    packed: PackedWeights,
    gpu: DeviceProperties,
    y: Tensor,
) -> None:
    """Multiply by a range of dequantized rows and apply the output transform.

    Args:
        activations: [slots, padded columns] from transform_input, with slots a multiple of TILE_WIDTH. When TMA did
            that padding, 192 tokens took longer than 256.
        token_scales: float32 [tokens] from transform_input, or None.
        tile: Dequantized weights [row count, padded columns], in the dtype of `activations`.
        first_row: The row of `packed` at which `tile` starts.
        packed: A dense module's weights, for the row scales and the bias.
        gpu: The current device.
        y: The output, [tokens, padded rows]. Only the part for the rows of `tile` is written.
    """
    row_count, column_count = tile.shape
    tile_depth = 128 // tile.itemsize
    tile_height = select_tile_height(len(y), row_count, gpu)
    gemm_kernel[min(_count_output_tiles(len(y), row_count, tile_height), gpu.sm_count),](
        _build_descriptor(activations, [TILE_WIDTH, tile_depth]),
        _build_descriptor(tile, [tile_height, tile_depth]),
        _build_descriptor(y[:, first_row : first_row + row_count], [TILE_WIDTH, 64]),
        token_scales,
        packed.row_scales[0, first_row:],
        None if packed.bias is None else packed.bias[first_row:],
        len(y),
        row_count,
        column_count,
        ROTATED=packed.codebook.rotated,
        num_warps=8,
        STAGE_COUNT=5 if tile_height < 256 else 4 if y.itemsize == 2 else 3,  # as many as fit in shared memory
        **gpu.pdl_options,
    )
