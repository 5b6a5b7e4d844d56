"""The GEMV's epilogue: reduces the warps' sums in a deterministic order.

Warps store their sums in shared memory, overwriting the tables. Each half-warp then reduces one token of one row block,
four rows per lane. A row block may span several programs, so each writes a split-K partial sum for transform_output.
A tile takes several passes, of PASS_WIDTH tokens each, if shared memory does not hold all of its sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tessera.kernels.cuda.slabs import primitives
from tessera.kernels.cuda.slabs.ptx import format_constraints

BYTES_PER_TOKEN = gl.constexpr(4 * 64 + 16)  # 64 float32 sums, padded to avoid bank conflicts


@gluon.jit
def select_four_rows(sums: gl.tuple, N: gl.constexpr, E: gl.constexpr, H: gl.constexpr) -> gl.tuple:
    """From gemv.multiply_slab's `sums`, return the four rows from 8 g + 4 H on, for token 8 N + 2 t + E."""
    UPPER: gl.constexpr = len(sums) // 2 * H + 4 * N + E
    LOWER: gl.constexpr = UPPER + len(sums) // 4
    return sums[UPPER], sums[UPPER + 2], sums[LOWER], sums[LOWER + 2]


@gluon.jit
def store_warp_sums(
    sums: gl.tuple,
    warp_id: gl.tensor,
    lane_id: gl.tensor,
    token_count: gl.tensor,
    FIRST_TOKEN: gl.constexpr,
    PASS_WIDTH: gl.constexpr,
) -> None:
    """Store `sums`, from gemv.multiply_slab, in shared memory: `token_count` of PASS_WIDTH tokens from FIRST_TOKEN.

    A token's rows 8 g + 4 h to 8 g + 4 h + 3 become its 16-byte chunk 8 h + g.
    """
    TILE_WIDTH: gl.constexpr = len(sums) // 2
    primitives.sync_threads()
    for n in gl.static_range(min(PASS_WIDTH, TILE_WIDTH - FIRST_TOKEN) // 8):
        for e in gl.static_range(2):
            token = 8 * n + 2 * (lane_id & 3) + e
            if token < token_count:
                for h in gl.static_range(2):
                    offset = (warp_id * PASS_WIDTH + token) * BYTES_PER_TOKEN + 128 * h + 16 * (lane_id >> 2)
                    primitives.store_shared(offset, select_four_rows(sums, FIRST_TOKEN // 8 + n, e, h))
    primitives.sync_threads()


@gluon.jit
def reduce_warp_sums(
    first_warp: gl.tensor, warp_count: gl.tensor, token: gl.tensor, lane_id: gl.tensor, PASS_WIDTH: gl.constexpr
) -> gl.tuple:
    """Return the lane's four rows of `token`, summed over `warp_count` warps from `first_warp` on."""
    LOAD: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    start = primitives.SHARED_BASE + token * BYTES_PER_TOKEN + 16 * (lane_id & 15)
    total = (gl.to_tensor(0.0),) * 4
    for warp_id in range(first_warp, first_warp + warp_count):
        address = start + warp_id * (PASS_WIDTH * BYTES_PER_TOKEN)
        terms = gl.inline_asm_elementwise(LOAD, format_constraints(4, "r"), (address,), (gl.float32,) * 4, False, 1)
        total = total[0] + terms[0], total[1] + terms[1], total[2] + terms[2], total[3] + terms[3]
    return total


@gluon.jit
def store_vector(output: gl.tensor, values: gl.tuple) -> None:
    """Store four float32 `values` at `output`, which points to float32 or BF16."""
    STORE_BF16: gl.constexpr = """{ .reg .b32 low, high; cvt.rn.bf16x2.f32 low, $3, $2; cvt.rn.bf16x2.f32 high, $5, $4;
        st.global.v2.b32 [$1], {low, high}; }"""
    if output.dtype.element_ty == gl.float32:
        primitives.store_global(output, values)
    else:
        primitives.run_ptx(STORE_BF16, 1, "lffff", (output.to(gl.int64),) + values)


@gluon.jit
def write_partial_sums(
    partial_sums: gl.tensor,
    assignment: gl.tuple,
    token_count: gl.tensor,
    block_count: gl.tensor,
    split_count: gl.tensor,
    PASS_WIDTH: gl.constexpr,
) -> None:
    """Reduce this program's warps of a row block into `partial_sums` [tokens, split_count, 64 * block_count].

    `assignment` is the thread's three indices and the result of schedule.find_row_block. A row block's last program
    zeroes the splits that the block does not use.
    """
    WARP_COUNT: gl.constexpr = gl.num_warps()
    program_id, warp_id, lane_id, block, first_warp, end_warp = assignment
    local_start = gl.maximum(first_warp - program_id * WARP_COUNT, 0)
    local_end = gl.minimum(end_warp - program_id * WARP_COUNT, WARP_COUNT)
    split = program_id - first_warp // WARP_COUNT
    half_warp = 2 * (warp_id - local_start) + (lane_id >> 4)
    for token in range(half_warp, token_count, 2 * (local_end - local_start)):
        block_output = partial_sums + (token * split_count * block_count + block) * 64
        output = block_output + (lane_id & 7) * 8 + (lane_id >> 3 & 1) * 4
        store_vector(
            output + split * block_count * 64,
            reduce_warp_sums(local_start, local_end - local_start, token, lane_id, PASS_WIDTH),
        )
        for unused_split in range(split + 1, gl.where(end_warp <= (program_id + 1) * WARP_COUNT, split_count, 0)):
            store_vector(output + unused_split * block_count * 64, (gl.to_tensor(0.0),) * 4)
