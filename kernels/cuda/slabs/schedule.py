"""Assigns the GEMV's warps to row blocks, in proportion to each block's decoding cost."""

from dataclasses import dataclass

import numpy as np
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tessera.kernels import stack
from tessera.kernels.cuda.slabs import primitives

SHARE_BITS = gl.constexpr(stack.SHARE_BITS)


@dataclass(frozen=True)
class LaunchConfig:
    """A launch configuration of gemv_kernel. An SM has the registers for only one of its programs.

    Attributes:
        program_count: The programs for each token tile.
        split_count: The split-K factor: the maximum number of programs that one row block spans.
    """

    program_count: int
    split_count: int


@gluon.jit
def find_row_block(
    work_shares: gl.tensor, warp_index: gl.tensor, warp_count: gl.tensor, block_count: gl.tensor, lane_id: gl.tensor
) -> gl.tuple:
    """Return the row block of `warp_index`, the first warp of that block, and the first warp of the next.

    Each block gets one of the `warp_count` warps, and the rest are divided by `work_shares`. The lanes test 32 blocks
    at a time, starting around the result for equal shares.
    """
    block = (warp_index * gl.fdiv(block_count.to(gl.float32), warp_count.to(gl.float32))).to(gl.int32) + 16
    match_count = 0
    first_warp = 0
    while match_count & 31 == 0:  # 0 or 32 matches: the result is outside the tested range
        block += gl.where(match_count == 0, -31, 31)
        share_pointer = work_shares + gl.minimum(block + lane_id, block_count) - 1
        share = gl.load(share_pointer, block + lane_id > 0, other=0).to(gl.int64)
        first_warp = (
            block + lane_id + ((share * (warp_count - block_count) + (1 << SHARE_BITS - 1)) >> SHARE_BITS).to(gl.int32)
        )
        is_match = (first_warp <= warp_index).to(gl.int32)
        match_count = primitives.run_ptx("redux.sync.add.s32 $0, $1, -1;", 1, "r", (is_match,))[0]
    return (
        block + match_count - 1,
        primitives.shuffle_from(first_warp, match_count - 1),
        primitives.shuffle_from(first_warp, match_count),
    )


def plan_launch(
    work_shares: np.ndarray, slabs_per_row: int, active_tile_count: int, warp_count: int, sm_count: int
) -> LaunchConfig:
    """Choose the program count that minimizes the estimated latency.

    Args:
        work_shares: The stream's, as [experts, row blocks].
        slabs_per_row: The slabs in a row block.
        active_tile_count: The expected number of token tiles that are not empty.
        warp_count: The warps of a program.
        sm_count: The GPU's streaming multiprocessors.
    """
    block_count = work_shares.shape[1]
    min_program_count = triton.cdiv(block_count, warp_count)
    candidates = np.arange(min_program_count, max(sm_count, 2 * min_program_count) + 1)
    wave_counts = -(-candidates * active_tile_count // sm_count)
    slabs_per_warp = np.maximum(slabs_per_row * block_count / (candidates * warp_count), 1)
    latencies = wave_counts * (3 + slabs_per_warp)  # starting a program takes as long as three slabs
    program_count = int(candidates[latencies.argmin()])

    # Repeat the assignment of warps to row blocks that find_row_block computes.
    spare_warp_count = program_count * warp_count - block_count
    extra_warps = (work_shares.astype(np.int64) * spare_warp_count + 2 ** (stack.SHARE_BITS - 1)) >> stack.SHARE_BITS
    end_warps = np.arange(1, block_count + 1) + extra_warps
    first_warps = np.pad(end_warps[:, :-1], ((0, 0), (1, 0)))
    split_counts = (end_warps - 1) // warp_count - first_warps // warp_count + 1
    return LaunchConfig(program_count, int(split_counts.max()))
