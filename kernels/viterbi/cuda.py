"""The pruned tail-biting Viterbi search on a GPU. See tables.py for its terms.

A Triton program searches one ring at a time, with one tensor element for each state. One launch covers all rates.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels.code import RING_WEIGHTS
from tessera.kernels.viterbi import tables as layout
from tessera.kernels.viterbi.tables import SearchTables

# A Triton kernel can read a global only if it is a constexpr.
WEIGHT_COUNT = tl.constexpr(RING_WEIGHTS)
CANDIDATE_COUNT = tl.constexpr(layout.CANDIDATE_COUNT)
PARAMETER_COUNT = tl.constexpr(layout.PARAMETER_COUNT)
STEP_BITS = tl.constexpr(layout.STEP_BITS)
STEP_COUNT = tl.constexpr(layout.STEP_COUNT)
WRAP_STEP_COUNT = tl.constexpr(layout.WRAP_STEP_COUNT)
MULTIPLIER = tl.constexpr(layout.MULTIPLIER)
INVERSE_MULTIPLIER = tl.constexpr(layout.INVERSE_MULTIPLIER)
INDEX_BITS = tl.constexpr(layout.INDEX_BITS)
SUBSET_BITS = tl.constexpr(layout.SUBSET_BITS)
MESH_SIZE = tl.constexpr(layout.MESH_SIZE)
CANDIDATE_OFFSET = tl.constexpr(layout.CANDIDATE_OFFSET)
POINT_OFFSET = tl.constexpr(layout.POINT_OFFSET)

MAX_CONCURRENT_STATES = 2**19  # over all programs; saturates an H100, and bounds the backpointers at 256 MiB


@triton.jit
def _unpack_point(point: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (point << 16).to(tl.float32, bitcast=True), (point >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _compute_squared_error(point: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    first, second = _unpack_point(point)
    return (first - x) * (first - x) + (second - y) * (second - y)


@triton.jit
def _look_up_point(window: tl.tensor, code: tl.tensor, points: tl.tensor) -> tl.tensor:
    hashed = window * tl.load(code + MULTIPLIER).to(tl.uint32)
    table_row = hashed >> (32 - tl.load(code + INDEX_BITS)).to(tl.uint32)
    return tl.load(points + tl.load(code + POINT_OFFSET) + table_row.to(tl.int32))


@triton.jit
def _find_bin(value: tl.tensor, mesh_size: tl.tensor, mesh_radius: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((value * (0.5 / mesh_radius) + 0.5) * mesh_size, 0.0), mesh_size - 1.0).to(tl.int32)


@triton.jit
def _run_viterbi(
    ring: tl.tensor,
    row_weights: tl.tensor,
    mesh_radius: tl.tensor,
    code: tl.tensor,
    candidates: tl.tensor,
    points: tl.tensor,
    backpointers: tl.tensor,
    windows: tl.tensor,
    IS_FULL_PASS: tl.constexpr,
    STATE_BITS: tl.constexpr,
) -> None:
    """Run one Viterbi pass, and write the best path into `windows`.

    Args:
        code: Points to the ring's row of `SearchTables.parameters`.
        backpointers: Scratch, int16 [256, state_count]: the oldest bits of the best edge into each state at each step.
        windows: int32 [256], by step.
        IS_FULL_PASS: If False, cover only the steps around the wraparound. If True, cover the whole ring, starting and
            ending in the tail-biting state that the short pass left in `windows`.
    """
    STATE_COUNT: tl.constexpr = 1 << STATE_BITS
    step_bits = tl.load(code + STEP_BITS)
    ring_step_count = tl.load(code + STEP_COUNT)
    mesh_size = tl.load(code + MESH_SIZE)
    subset_bits = tl.load(code + SUBSET_BITS)
    values_per_step = tl.cast(WEIGHT_COUNT, tl.int32) // ring_step_count
    oldest_shift = (32 - step_bits).to(tl.uint32)  # the position of the oldest bits in a window
    next_shift = (32 - STATE_BITS - step_bits).to(tl.uint32)  # and of the next state
    states = tl.arange(0, STATE_COUNT)
    state_hashes = (states * tl.load(code + MULTIPLIER)) & (STATE_COUNT - 1)
    state_terms = (state_hashes.to(tl.uint32) << next_shift) * tl.load(code + INVERSE_MULTIPLIER).to(tl.uint32)
    code_candidates = candidates + tl.load(code + CANDIDATE_OFFSET)
    subset_candidates = code_candidates + (state_hashes >> (STATE_BITS - subset_bits)) * CANDIDATE_COUNT

    costs = tl.zeros([STATE_COUNT], tl.float32)
    if IS_FULL_PASS:
        first_step = 0
        step_count = ring_step_count
        # In these first steps, the tail-biting state determines a window's oldest bits.
        constrained_step_count = tl.cdiv(STATE_BITS, step_bits)
        for t in range(constrained_step_count):
            x = tl.load(ring + t * values_per_step)
            y = tl.load(ring + t * values_per_step + 1, values_per_step == 2, 0.0)
            oldest_bits = tl.load(windows + t).to(tl.uint32) >> oldest_shift << oldest_shift
            window = oldest_bits | (states.to(tl.uint32) << next_shift)
            costs = tl.gather(costs, (window >> (32 - STATE_BITS)).to(tl.int32), 0)
            weight = tl.load(row_weights + (t * values_per_step >> 3 & 15))
            costs += weight * _compute_squared_error(_look_up_point(window, code, points), x, y)
            tl.store(backpointers + t * STATE_COUNT + states, (window >> oldest_shift).to(tl.int16))
    else:
        first_step = -tl.load(code + WRAP_STEP_COUNT)
        step_count = 2 * tl.load(code + WRAP_STEP_COUNT)
        constrained_step_count = 0

    for t in range(constrained_step_count, step_count):
        offset = ((first_step + t) & (ring_step_count - 1)) * values_per_step
        x = tl.load(ring + offset)
        y = tl.load(ring + offset + 1, values_per_step == 2, 0.0)
        weight = tl.load(row_weights + (offset >> 3 & 15))  # ring order has 8 weights of a row at a time
        bin_index = tl.where(
            values_per_step == 2,
            _find_bin(x, mesh_size, mesh_radius) * mesh_size + _find_bin(y, mesh_size, mesh_radius),
            _find_bin(x, mesh_size, mesh_radius),
        )
        best_costs = tl.full([STATE_COUNT], float("inf"), tl.float32)
        best_windows = state_terms
        for k in tl.static_range(CANDIDATE_COUNT):
            # An int64, with the row's window term in the low half and its point in the high half.
            candidate = tl.load(subset_candidates + (bin_index << subset_bits) * CANDIDATE_COUNT + k)
            candidate_windows = state_terms + candidate.to(tl.uint32)
            candidate_costs = tl.gather(costs, (candidate_windows >> (32 - STATE_BITS)).to(tl.int32), 0)
            candidate_costs += weight * _compute_squared_error((candidate >> 32).to(tl.int32), x, y)
            best_windows = tl.where(candidate_costs < best_costs, candidate_windows, best_windows)
            best_costs = tl.minimum(candidate_costs, best_costs)
        costs = best_costs
        tl.store(backpointers + t * STATE_COUNT + states, (best_windows >> oldest_shift).to(tl.int16))

    if IS_FULL_PASS:  # noqa: SIM108 (Triton compiles only the branch that a constant `if` takes)
        state = tl.load(windows).to(tl.uint32) >> (32 - STATE_BITS)
    else:
        state = tl.argmin(costs, 0).to(tl.uint32)
    tl.debug_barrier()
    for traceback_index in range(step_count):
        t = step_count - 1 - traceback_index
        backpointer = tl.load(backpointers + t * STATE_COUNT + state.to(tl.int32)).to(tl.uint32)
        path_window = (backpointer << oldest_shift) | (state << next_shift)
        tl.store(windows + ((first_step + t) & (ring_step_count - 1)), path_window.to(tl.int32))
        state = path_window >> (32 - STATE_BITS)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["ring_count"])
def search_kernel(
    rings: tl.tensor,
    row_weights: tl.tensor,
    rates: tl.tensor,
    parameters: tl.tensor,
    candidates: tl.tensor,
    points: tl.tensor,
    backpointers: tl.tensor,
    windows: tl.tensor,
    fields: tl.tensor,
    decoded: tl.tensor,
    ring_count: tl.tensor,
    radius: tl.tensor,
    STATE_BITS: tl.constexpr,
) -> None:
    """Search `rings` in a grid-stride loop, and write `fields` and `decoded`, as `search.search_trellis` defines them.

    `parameters`, `candidates`, `points` and the mesh's `radius` are from SearchTables. `backpointers` and `windows`
    are scratch, with one row for each program.
    """
    backpointers += tl.program_id(0) * (WEIGHT_COUNT << STATE_BITS)
    windows += tl.program_id(0) * WEIGHT_COUNT
    indices = tl.arange(0, WEIGHT_COUNT)
    for ring_index in range(tl.program_id(0), ring_count, tl.num_programs(0)):
        offset = tl.cast(ring_index, tl.int64) * WEIGHT_COUNT
        code = parameters + tl.load(rates + ring_index).to(tl.int32) * PARAMETER_COUNT
        ring = rings + offset
        weights = row_weights + ring_index * 16
        _run_viterbi(ring, weights, radius, code, candidates, points, backpointers, windows, False, STATE_BITS)
        _run_viterbi(ring, weights, radius, code, candidates, points, backpointers, windows, True, STATE_BITS)

        step_bits = tl.load(code + STEP_BITS)
        step_count = tl.load(code + STEP_COUNT)
        values_per_step = tl.cast(WEIGHT_COUNT, tl.int32) // step_count
        newest_bits = tl.load(windows + indices, indices < step_count, 0) >> (32 - STATE_BITS - step_bits)
        tl.store(fields + offset + indices, (newest_bits & ((1 << step_bits) - 1)).to(tl.int16))
        window = tl.load(windows + indices // values_per_step).to(tl.uint32)
        first, second = _unpack_point(_look_up_point(window, code, points))
        tl.store(decoded + offset + indices, tl.where(indices % values_per_step == 0, first, second))
        tl.debug_barrier()


@cache
def _copy_tables_to_device(tables: SearchTables, device: torch.device) -> tuple[Tensor, ...]:
    arrays = tables.parameters, tables.candidates.view("int64"), tables.points.view("int32")
    return tuple(torch.from_numpy(array).to(device) for array in arrays)


def search_rings(rings: Tensor, row_weights: Tensor, rates: Tensor, tables: SearchTables) -> tuple[Tensor, Tensor]:
    """Implement `search.search_trellis` for contiguous tensors on the current device, whose `rates` are in `tables`."""
    program_count = min(len(rings), MAX_CONCURRENT_STATES >> tables.state_bits)
    backpointers = rings.new_empty((program_count, RING_WEIGHTS << tables.state_bits), dtype=torch.int16)
    windows = rings.new_empty((program_count, RING_WEIGHTS), dtype=torch.int32)
    fields = torch.empty_like(rings, dtype=torch.int16)
    decoded = torch.empty_like(rings)
    search_kernel[(program_count,)](
        rings,
        row_weights,
        rates,
        *_copy_tables_to_device(tables, rings.device),
        backpointers,
        windows,
        fields,
        decoded,
        len(rings),
        tables.mesh_radius,
        tables.state_bits,
        num_warps=max(4, min(16, 2**tables.state_bits // 256)),
    )
    return fields, decoded
