"""Device functions that the Gluon kernels share: PTX wrappers, table loading, and a warp's slab decoding pipeline.

These kernels are written per thread, as in CUDA C. Gluon keeps a scalar in a register of every thread, so a scalar
derived from %tid differs between threads, and loops and branches on it are per thread too.

Tuples stand in for structs:

- A slab range is (stream, first_cell, end_slab, stride, lane_id). With slabs numbered from `first_cell`, the warp
  decodes every `stride`-th slab below `end_slab`. `stream` comes from layout.get_stream_arguments.
- A decoder state is (the current slab's rate, its words, the locations of the next two slabs, a result of locate_slabs,
  and the lane that holds the location after those two).

A slab's location is its offset in 128-byte lines << RATE_BITS | its rate. CODES and REGIONS are the `codes` and
`regions` of layout.SharedTables.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tessera.kernels.cuda.portable import RATE_BITS, RATE_MASK
from tessera.kernels.cuda.slabs import ptx
from tessera.kernels.cuda.slabs.ptx import count_word_registers, emit_decode, emit_fetch, format_constraints

SHARED_BASE = gl.constexpr(ptx.SHARED_BASE)


@gluon.jit
def run_ptx(
    PTX: gl.constexpr, OUTPUT_COUNT: gl.constexpr, INPUT_CONSTRAINTS: gl.constexpr, inputs: gl.tuple
) -> gl.tuple:
    """Run inline PTX on `inputs`, with OUTPUT_COUNT int32 outputs. PTX without an output still has an unused $0."""
    return gl.inline_asm_elementwise(
        PTX, format_constraints(OUTPUT_COUNT, INPUT_CONSTRAINTS), inputs, (gl.int32,) * OUTPUT_COUNT, False, 1
    )


@gluon.jit
def sync_threads() -> None:
    """Wait at a barrier for all threads of the program."""
    run_ptx("bar.sync 0;", 1, "", ())


@gluon.jit
def get_thread_ids() -> gl.tuple:
    """Return the warp's index in the program, and the thread's lane index in the warp."""
    thread_id = run_ptx("mov.u32 $0, %tid.x;", 1, "", ())[0]
    return thread_id >> 5, thread_id & 31


@gluon.jit
def reserve_shared(BYTE_COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate BYTE_COUNT bytes of shared memory. As the kernel's only one, it starts at 0 or SHARED_BASE."""
    return gl.allocate_shared_memory(
        gl.int8, [(BYTE_COUNT + 1023) // 1024, 1024], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )


@gluon.jit
def store_shared(offset: gl.tensor, words: gl.tuple) -> None:
    """Store four 32-bit `words` in shared memory, at byte `offset` from SHARED_BASE."""
    run_ptx("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", 1, "rrrrr", (SHARED_BASE + offset,) + words)


@gluon.jit
def store_global(address: gl.tensor, words: gl.tuple) -> None:
    """Store four 32-bit `words` at the global `address`."""
    run_ptx("st.global.v4.b32 [$1], {$2, $3, $4, $5};", 1, "lrrrr", (address.to(gl.int64),) + words)


@gluon.jit
def prefetch_l2(address: gl.tensor, index: gl.tensor, limit: gl.tensor) -> None:
    """Prefetch `address` from DRAM into L2, if index < limit."""
    run_ptx("{ .reg .pred p; setp.lt.s32 p, $2, $3; @p prefetch.global.L2 [$1]; }", 1, "lrr", (address, index, limit))


@gluon.jit
def shuffle_from(value: gl.tensor, lane_id: gl.tensor) -> gl.tensor:
    """Return the `value` that lane `lane_id` holds."""
    return run_ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", 1, "rr", (value, lane_id))[0]


@gluon.jit
def make_warp_uniform(value: gl.tensor) -> gl.tensor:
    """Broadcast `value` from lane 0, so that ptxas keeps values derived from it in uniform registers."""
    return shuffle_from(value, gl.to_tensor(0))


@gluon.jit
def zero_sums(COUNT: gl.constexpr, MMA_TYPE: gl.constexpr) -> gl.tuple:
    """Return COUNT zeros, in the type that accumulates products of MMA_TYPE."""
    return (gl.to_tensor(0 if MMA_TYPE == "s8" else 0.0),) * COUNT


@gluon.jit
def update_sums(PTX: gl.constexpr, INPUT_CONSTRAINTS: gl.constexpr, inputs: gl.tuple, sums: gl.tuple) -> gl.tuple:
    """Run inline PTX on `inputs` that modifies `sums`, its first operands, and return those."""
    KIND: gl.constexpr = "f" if sums[0].dtype == gl.float32 else "r"
    CONSTRAINTS: gl.constexpr = format_constraints(len(sums), INPUT_CONSTRAINTS, len(sums), KIND)
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, inputs + sums, (sums[0].dtype,) * len(sums), False, 1)


@gluon.jit
def convert_to_float32(values: gl.tuple) -> gl.tuple:
    """Return each of `values` as float32."""
    converted = ()
    for i in gl.static_range(len(values)):
        converted += (values[i].to(gl.float32),)
    return converted


@gluon.jit
def load_table_words(table_words: gl.tensor, thread_id: gl.tensor, REGIONS: gl.constexpr) -> gl.tuple:
    """Return this thread's words of each table, for fill_tables.

    A table with a single copy is instead copied asynchronously to shared memory, and its tuple is empty.
    """
    THREAD_COUNT: gl.constexpr = 32 * gl.num_warps()
    loaded_words = ()
    for table in gl.static_range(len(REGIONS)):
        offset, byte_count, _, first_word = REGIONS[table]
        words = ()
        # Unpacking yields tensors, so conditions and bounds that must be constexpr index REGIONS directly.
        if REGIONS[table][2] == 0:
            for chunk in range(thread_id, byte_count // 16, THREAD_COUNT):
                addresses = SHARED_BASE + offset + 16 * chunk, table_words + first_word + 4 * chunk
                run_ptx("cp.async.cg.shared.global [$1], [$2], 16;", 1, "rl", addresses)
        else:
            for i in gl.static_range(0, REGIONS[table][1] >> 2 + REGIONS[table][2], THREAD_COUNT):
                words += run_ptx("ld.global.nc.b32 $0, [$1];", 1, "l", (table_words + thread_id + (first_word + i),))
        loaded_words += (words,)
    return loaded_words


@gluon.jit
def fill_tables(loaded_words: gl.tuple, thread_id: gl.tensor, REGIONS: gl.constexpr) -> None:
    """Store all copies of `loaded_words`, four at a time. Lanes start at different copies, to avoid bank conflicts.

    Call start_decoding first: filling takes about as long as the first slabs' DRAM latency, and hides it.
    """
    for _once in range(gl.num_programs(2)):  # one iteration; stops ptxas from moving these stores before those loads
        for table in gl.static_range(len(REGIONS)):
            region_offset, _, log_copies, _ = REGIONS[table]
            start = (thread_id << 2 + log_copies) + (16 * (thread_id >> 5 - log_copies) & (4 << log_copies) - 1)
            for i in gl.static_range(len(loaded_words[table])):
                for chunk in gl.static_range(0, 4 << REGIONS[table][2], 16):
                    offset = region_offset + (i * 128 * gl.num_warps() << log_copies) + (start ^ chunk)
                    store_shared(offset, (loaded_words[table][i],) * 4)
    wait_for_tables()


@gluon.jit
def wait_for_tables() -> None:
    """Wait until all threads' stores and asynchronous copies to shared memory have completed."""
    run_ptx("cp.async.wait_all;", 1, "", ())
    sync_threads()


@gluon.constexpr_function
def count_shared_bytes(regions: tuple[tuple[int, ...], ...]) -> int:
    """Return the shared memory that the tables in `regions` occupy."""
    return regions[-1][0] + regions[-1][1]


@gluon.jit
def locate_slabs(slab_range: gl.tuple, slab: gl.tensor) -> gl.tensor:
    """Return in lane i the location of the i-th slab of `slab_range` from `slab` on.

    Past the end of the range the rate is 0, for which nothing is loaded.
    """
    stream, first_cell, end_slab, stride, lane_id = slab_range
    slab += lane_id * stride
    entry = gl.load(stream[1] + (first_cell + (slab >> 1)), slab < end_slab, other=0)
    return entry + (entry & ~RATE_MASK) + ((slab & 1) * (entry & RATE_MASK) << RATE_BITS)


@gluon.jit
def compute_word_address(slab_range: gl.tuple, line: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    """Return the address of byte 128 * line + STRIDE * lane_id of the stream's words.

    This is inline PTX so that the compiler does not keep a pointer in registers for each STRIDE.
    """
    stream, _, _, _, lane_id = slab_range
    inputs = line * (128 // STRIDE) + lane_id, gl.to_tensor(STRIDE), stream[0]
    return gl.inline_asm_elementwise("mad.wide.u32 $0, $1, $2, $3;", "=l,r,r,l", inputs, gl.int64, True, 1)


@gluon.jit
def compute_fetch_operands(slab_range: gl.tuple, location: gl.tensor) -> gl.tuple:
    """Return the three inputs of ptx.emit_fetch for the slab at `location`."""
    rate = location & RATE_MASK
    line = location.to(gl.uint32) >> RATE_BITS
    return rate, compute_word_address(slab_range, line, 16), compute_word_address(slab_range, line + rate, 4)


@gluon.jit
def start_decoding(slab_range: gl.tuple, slab: gl.tensor, CODES: gl.constexpr) -> gl.tuple:
    """Issue the loads for `slab`, the first of `slab_range`, and return the initial decoder state.

    Call prefetch_second_slab some time later. Here it would delay the first slab by up to a microsecond.
    """
    WORD_COUNT: gl.constexpr = count_word_registers(CODES)
    locations = locate_slabs(slab_range, slab)
    operands = compute_fetch_operands(slab_range, shuffle_from(locations, 0))
    words = run_ptx(emit_fetch(WORD_COUNT, WORD_COUNT), WORD_COUNT, "rll", operands)
    return operands[0], words, shuffle_from(locations, 1), shuffle_from(locations, 2), locations, gl.to_tensor(3)


@gluon.jit
def prefetch_slab(slab_range: gl.tuple, location: gl.tensor) -> None:
    """Prefetch the slab at `location` into L2."""
    address = compute_word_address(slab_range, location.to(gl.uint32) >> RATE_BITS, 128)
    prefetch_l2(address, slab_range[4], location & RATE_MASK)


@gluon.jit
def prefetch_second_slab(slab_range: gl.tuple, state: gl.tuple) -> None:
    """Prefetch the next slab of the initial decoder `state`. Prefetching further slabs as well is slower."""
    prefetch_slab(slab_range, state[2])


@gluon.jit
def apply_block_scales(pairs: gl.tuple, scale_indices: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """Multiply the lane's 8 rows of E2M1 values, held as BF16 `pairs`, by their block scales.

    The low nibble of each byte of `scale_indices` is the lane whose `scale` applies to that row.
    """
    scale_pair = (scale.to(gl.uint32, bitcast=True) >> 16) * 0x10001
    # Adds -0, since mul.bf16x2 needs sm_90.
    MULTIPLY: gl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
    scaled = ()
    for row in gl.static_range(8):
        factor = shuffle_from(scale_pair, (scale_indices >> 8 * row).to(gl.int32) & 15)
        for i in gl.static_range(4):
            scaled += run_ptx(MULTIPLY, 1, "rr", (pairs[4 * row + i], factor))
    return scaled


@gluon.jit
def decode_slab(
    slab_range: gl.tuple, slab: gl.tensor, state: gl.tuple, CODES: gl.constexpr, VALUE_BITS: gl.constexpr
) -> gl.tuple:
    """Decode `slab`, load the next slab into registers, and prefetch the one after that into L2.

    Returns:
        The lane's 8 x 8 values of VALUE_BITS each, row-major in 32-bit words, and the next decoder state.
    """
    WORD_COUNT: gl.constexpr = count_word_registers(CODES)
    stream, first_cell, end_slab, stride, lane_id = slab_range
    rate, words, next_location, prefetch_location, locations, source_lane = state
    if source_lane == 32:  # the lanes' locations are used up
        source_lane = gl.to_tensor(0)
        locations = locate_slabs(slab_range, slab + 3 * stride)
    prefetch_slab(slab_range, prefetch_location)
    if len(stream) > 2:
        index_pointer = stream[2].to(gl.pointer_type(gl.int64)) + (8 * (2 * first_cell + slab) + (lane_id >> 2))
        prefetch_l2(index_pointer + 16 * stride, slab + 2 * stride, end_slab)
        scale_indices = gl.load(index_pointer, slab < end_slab, other=0)
        scale = gl.load(stream[3] + (lane_id & 15))
    fetch_operands = compute_fetch_operands(slab_range, next_location)
    inputs = (rate, 4 * lane_id, lane_id ^ 4 ^ (~lane_id >> 2 & 1)) + fetch_operands + words
    results = gl.inline_asm_elementwise(
        emit_decode(CODES, VALUE_BITS),
        format_constraints(WORD_COUNT + 2 * VALUE_BITS, "rrrrll", WORD_COUNT),
        inputs,
        (gl.int32,) * (WORD_COUNT + 2 * VALUE_BITS),
        False,
        1,
    )
    values = results[WORD_COUNT:]
    if len(stream) > 2:
        values = apply_block_scales(values, scale_indices >> 2 * (lane_id & 2), scale)
    next_locations = prefetch_location, shuffle_from(locations, source_lane)  # early, to hide the shuffle's latency
    return values, (fetch_operands[0], results[:WORD_COUNT]) + next_locations + (locations, source_lane + 1)
