"""The pruned tail-biting Viterbi search on the CPU, with rings divided among threads. See tables.py for its terms."""

from typing import Any

import numba
import numpy as np
from numpy import float32, uint32
from numpy.typing import NDArray

from tessera.kernels.code import RING_WEIGHTS
from tessera.kernels.viterbi.tables import (
    CANDIDATE_COUNT,
    CANDIDATE_OFFSET,
    INDEX_BITS,
    INVERSE_MULTIPLIER,
    MESH_SIZE,
    MULTIPLIER,
    POINT_OFFSET,
    STEP_BITS,
    STEP_COUNT,
    SUBSET_BITS,
    WRAP_STEP_COUNT,
)

type Floats = NDArray[np.float32]
type Ints = NDArray[np.int32]
type Words = NDArray[np.uint32]

FINITE_MATH = {"nnan", "ninf", "nsz"}  # compiles min() to one instruction, but does not reorder sums


@numba.njit(inline="always")
def _unpack_point(point: uint32) -> tuple[float32, float32]:
    return uint32(point << 16).view(float32), uint32(point & 0xFFFF0000).view(float32)


@numba.njit(inline="always")
def _compute_branch_metric(point: uint32, x: float32, y: float32, weight: float32) -> float32:
    """Return `weight` times the squared distance from `point` to the target (x, y)."""
    first, second = _unpack_point(point)
    return float32(weight * ((first - x) * (first - x) + (second - y) * (second - y)))


@numba.njit(inline="always")
def _look_up_point(window: uint32, code: Ints, points: Words) -> uint32:
    table_row = uint32(window * uint32(code[MULTIPLIER])) >> (32 - code[INDEX_BITS])
    return uint32(points[code[POINT_OFFSET] + table_row])


@numba.njit(inline="always")
def _find_bin(value: Any, mesh_radius: float, mesh_size: int) -> int:
    return int(min(max((value / mesh_radius + 1) * mesh_size / 2, 0), mesh_size - 1))


@numba.njit(inline="always")
def _load_target(
    ring: Floats, row_weights: Floats, mesh_radius: float, step: int, code: Ints
) -> tuple[float32, float32, float32, int]:
    """Return the target (x, y) of `step`, its error weight, and the offset of its bin in `candidates`."""
    mesh_size = code[MESH_SIZE]
    is_pair_code = code[STEP_COUNT] < RING_WEIGHTS
    x = ring[2 * step] if is_pair_code else ring[step]
    y = ring[2 * step + 1] if is_pair_code else float32(0)
    bin_index = _find_bin(x, mesh_radius, mesh_size)
    if is_pair_code:
        bin_index = bin_index * mesh_size + _find_bin(y, mesh_radius, mesh_size)
    row = (step >> (2 if is_pair_code else 3)) & 15  # ring order has 8 weights of a row at a time
    return x, y, row_weights[row], code[CANDIDATE_OFFSET] + (bin_index << code[SUBSET_BITS]) * CANDIDATE_COUNT


@numba.njit(cache=True, fastmath=FINITE_MATH)
def _run_viterbi(
    ring: Floats,
    row_weights: Floats,
    mesh_radius: float,
    is_full_pass: bool,
    code: Ints,
    candidates: Words,
    points: Words,
    costs: Floats,
    state_terms: Words,
    states: Words,
    windows: Words,
) -> None:
    """Run one Viterbi pass, and write the best path into `windows`.

    The forward pass stores only path costs. The traceback finds the best edge again, for one state in each step.

    Args:
        is_full_pass: If False, cover only the steps around the wraparound. If True, cover the whole ring, starting and
            ending in the tail-biting state that the short pass left in `windows`.
        code: The ring's row of `SearchTables.parameters`.
        costs: Scratch, [RING_WEIGHTS + 1, state_count].
        state_terms: [state_count], each state's window term, by the low bits of its hash.
        states: [state_count], the states in the same order.
        windows: [RING_WEIGHTS], by step.
    """
    state_count = len(states)
    state_bits = int(np.log2(state_count))
    step_bits = code[STEP_BITS]
    ring_step_count = code[STEP_COUNT]
    first_step = 0 if is_full_pass else -code[WRAP_STEP_COUNT]
    step_count = ring_step_count if is_full_pass else 2 * code[WRAP_STEP_COUNT]
    # In these first steps, the tail-biting state determines a window's oldest bits.
    constrained_step_count = -(-state_bits // step_bits) if is_full_pass else 0
    previous_shift = uint32(32 - state_bits)  # the position of the previous state in a window
    next_shift = 32 - state_bits - step_bits  # and of the next state
    oldest_mask = uint32(0xFFFFFFFF << (32 - step_bits))
    states_per_subset = state_count >> code[SUBSET_BITS]

    costs[0] = 0
    for t in range(step_count):
        step = (first_step + t) & (ring_step_count - 1)
        x, y, weight, bin_offset = _load_target(ring, row_weights, mesh_radius, step, code)
        previous_costs = costs[t]
        next_costs = costs[t + 1]
        if t < constrained_step_count:
            for state in range(state_count):
                window = uint32((windows[t] & oldest_mask) | (state << next_shift))
                metric = _compute_branch_metric(_look_up_point(window, code, points), x, y, weight)
                next_costs[state] = previous_costs[window >> previous_shift] + metric
            continue
        for subset in range(1 << code[SUBSET_BITS]):
            entry = bin_offset + subset * CANDIDATE_COUNT
            row_term0 = candidates[entry, 0]
            row_term1 = candidates[entry + 1, 0]
            row_term2 = candidates[entry + 2, 0]
            metric0 = _compute_branch_metric(candidates[entry, 1], x, y, weight)
            metric1 = _compute_branch_metric(candidates[entry + 1, 1], x, y, weight)
            metric2 = _compute_branch_metric(candidates[entry + 2, 1], x, y, weight)
            for state_hash in range(uint32(subset * states_per_subset), uint32((subset + 1) * states_per_subset)):
                state_term = state_terms[state_hash]
                next_costs[states[state_hash]] = min(
                    previous_costs[uint32(state_term + row_term0) >> previous_shift] + metric0,
                    previous_costs[uint32(state_term + row_term1) >> previous_shift] + metric1,
                    previous_costs[uint32(state_term + row_term2) >> previous_shift] + metric2,
                )

    next_state = np.int64(windows[0] >> previous_shift) if is_full_pass else np.int64(costs[step_count].argmin())
    for t in range(step_count - 1, -1, -1):
        step = (first_step + t) & (ring_step_count - 1)
        window = uint32((windows[step] & oldest_mask) | (next_state << next_shift))
        if t >= constrained_step_count:
            x, y, weight, bin_offset = _load_target(ring, row_weights, mesh_radius, step, code)
            state_hash = (next_state * code[MULTIPLIER]) & (state_count - 1)
            entry = bin_offset + state_hash // states_per_subset * CANDIDATE_COUNT
            best_cost = float32(3e38)
            for k in range(CANDIDATE_COUNT):
                candidate_window = uint32(state_terms[state_hash] + candidates[entry + k, 0])
                metric = _compute_branch_metric(candidates[entry + k, 1], x, y, weight)
                cost = costs[t, candidate_window >> previous_shift] + metric
                if k == 0 or cost < best_cost:
                    window = candidate_window
                    best_cost = cost
        windows[step] = window
        next_state = np.int64(window >> previous_shift)


@numba.njit(cache=True, parallel=True)
def search_rings(
    rings: Floats,
    row_weights: Floats,
    rates: NDArray[np.uint8],
    state_bits: int,
    mesh_radius: float,
    parameters: Ints,
    candidates: Words,
    points: Words,
    thread_count: int,
) -> tuple[NDArray[np.int16], Floats]:
    """Implement `search.search_trellis` on `thread_count` threads, given the fields of one SearchTables."""
    fields = np.zeros(rings.shape, np.int16)
    decoded = np.empty_like(rings)
    state_count = 1 << state_bits
    for thread in numba.prange(thread_count):
        costs = np.empty((RING_WEIGHTS + 1, state_count), float32)
        windows = np.zeros(RING_WEIGHTS, uint32)
        terms = np.empty(state_count, uint32)
        states = np.empty(state_count, uint32)
        for ring_index in range(thread, len(rings), thread_count):
            ring = rings[ring_index]
            weights = row_weights[ring_index]
            code = parameters[rates[ring_index]]
            next_shift = 32 - state_bits - code[STEP_BITS]
            # States are visited in the order of their hashes' low bits, so that each subset is contiguous.
            for state_hash in range(state_count):
                states[state_hash] = (state_hash * code[INVERSE_MULTIPLIER]) & (state_count - 1)
                terms[state_hash] = uint32((state_hash << next_shift) * code[INVERSE_MULTIPLIER])

            _run_viterbi(ring, weights, mesh_radius, False, code, candidates, points, costs, terms, states, windows)
            _run_viterbi(ring, weights, mesh_radius, True, code, candidates, points, costs, terms, states, windows)

            for step in range(code[STEP_COUNT]):
                fields[ring_index, step] = (windows[step] >> next_shift) & ((1 << code[STEP_BITS]) - 1)
                first, second = _unpack_point(_look_up_point(windows[step], code, points))
                if code[STEP_COUNT] < RING_WEIGHTS:
                    decoded[ring_index, 2 * step] = first
                    decoded[ring_index, 2 * step + 1] = second
                else:
                    decoded[ring_index, step] = first
    return fields, decoded
