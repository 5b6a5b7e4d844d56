"""The lookup tables of the pruned Viterbi search, in one layout for the CPU and the GPU.

From its top, a window is the b oldest bits and then the S bits of the next state. The edges into one state differ only
in the oldest bits, and since the multiplier M is odd they reach every row of one subset of the table exactly once. So
the search tries only the few rows of that subset that are nearest to the target, and recovers each row's window by
multiplying with the inverse of M. That window is the sum of a term for the row and a term for the state.
Windows are held in the top bits of a 32-bit word.
"""

import math
from dataclasses import dataclass
from functools import cache

import numba
import numpy as np
from numpy.typing import NDArray

from tessera.kernels.code import RING_WEIGHTS, Code, Codebook
from tessera.kernels.cpu.threads import set_numba_thread_count

CANDIDATE_COUNT = 3  # the edges that are tried for each state; the CPU's forward pass is unrolled for 3
WRAP_BITS = 128  # the pass that selects the tail-biting state covers this many bits on each side of the wraparound
MAX_RATE = 32
MESH_MARGIN = 1.1  # the mesh's radius, relative to the largest magnitude in the tables

# The column indices of `SearchTables.parameters`.
STEP_BITS = 0
STEP_COUNT = 1  # in a ring
WRAP_STEP_COUNT = 2  # on each side of the wraparound
MULTIPLIER = 3
INVERSE_MULTIPLIER = 4  # modulo 2^32
INDEX_BITS = 5
SUBSET_BITS = 6
MESH_SIZE = 7  # bins along each axis
CANDIDATE_OFFSET = 8  # of the code's first entry in `candidates`
POINT_OFFSET = 9  # of the code's first entry in `points`
PARAMETER_COUNT = 10


@dataclass(frozen=True, eq=False)
class SearchTables:
    """The tables for all codes of a codebook that have 2^state_bits states.

    Attributes:
        mesh_radius: Targets are clamped to [-mesh_radius, mesh_radius], and binned on a uniform mesh over that range.
        parameters: int32 [MAX_RATE + 1, PARAMETER_COUNT], by rate.
        candidates: uint32 [entry_count, 2]. For each code, [bin_count, subset_count, CANDIDATE_COUNT] pairs of a row's
            window term and its point, nearest to the bin's centre first.
        points: uint32, the rows of the codes' tables. A point is two bfloat16 values, with the first in the low half.
    """

    state_bits: int
    mesh_radius: float
    parameters: NDArray[np.int32]
    candidates: NDArray[np.uint32]
    points: NDArray[np.uint32]


@numba.njit(cache=True, parallel=True)
def _find_nearest_points(
    xs: NDArray[np.float32], ys: NDArray[np.float32], centres: NDArray[np.float32]
) -> NDArray[np.int32]:
    """Find the nearest points of each subset to each bin's centre.

    Args:
        xs: [subset_count, point_count], ascending within each subset.
        ys: [subset_count, point_count].
        centres: [bin_count, 2].

    Returns:
        [bin_count, subset_count, CANDIDATE_COUNT] indices within the subset, nearest first.
    """
    subset_count, point_count = xs.shape
    nearest = np.zeros((len(centres), subset_count, CANDIDATE_COUNT), np.int32)
    for subset in numba.prange(subset_count):
        distances = np.empty(CANDIDATE_COUNT, np.float32)  # squared, ascending
        for bin_index in range(len(centres)):
            x, y = centres[bin_index]
            distances[:] = np.inf
            middle = np.searchsorted(xs[subset], x)
            # Scan outward in both directions, until x alone is too distant.
            for start, stop, direction in ((middle, point_count, 1), (middle - 1, -1, -1)):
                for point in range(start, stop, direction):
                    x_distance = (xs[subset, point] - x) ** 2
                    if x_distance >= distances[-1]:
                        break
                    distance = x_distance + (ys[subset, point] - y) ** 2
                    rank = CANDIDATE_COUNT
                    while rank > 0 and distance < distances[rank - 1]:  # insertion sort
                        rank -= 1
                        if rank + 1 < CANDIDATE_COUNT:
                            distances[rank + 1] = distances[rank]
                            nearest[bin_index, subset, rank + 1] = nearest[bin_index, subset, rank]
                        distances[rank] = distance
                        nearest[bin_index, subset, rank] = point
    return nearest


def _build_mesh(code: Code, radius: float) -> tuple[int, NDArray[np.float32]]:
    """Return the bins per axis and their centres [bin_count, 2], several times finer than one subset's points."""
    is_pair_code = code.values_per_step == 2
    size = math.ceil(2 ** (code.step_bits / 2 + 3.5)) if is_pair_code else 2 ** min(code.step_bits + 5, 15)
    axis = ((np.arange(size, dtype=np.float32) + 0.5) / size * 2 - 1) * radius
    x, y = np.meshgrid(axis, axis if is_pair_code else np.zeros(1, np.float32), indexing="ij")
    return size, np.stack([x.ravel(), y.ravel()], 1)


def _build_code_tables(
    code: Code, mesh_radius: float
) -> tuple[NDArray[np.uint32], NDArray[np.uint32], NDArray[np.uint32]]:
    """Return one code's `parameters` (without the offsets), `candidates` and `points`, as in SearchTables."""
    step_bits = code.step_bits
    step_count = RING_WEIGHTS // code.values_per_step
    inverse_multiplier = pow(code.multiplier, -1, 2**32)
    subset_bits = min(max(code.index_bits - step_bits, 0), code.state_bits)
    table = np.pad(code.table, ((0, 0), (0, 2 - code.values_per_step)))
    points = (table[:, 0].view(np.uint32) >> 16) | table[:, 1].view(np.uint32)

    # In a hashed window, the top b bits enumerate the edges into a state, and the bits below them select its subset.
    edge_fields = np.arange(2**step_bits, dtype=np.uint32) << (32 - step_bits)
    subset_fields = np.arange(2**subset_bits, dtype=np.uint32)[:, None] << (32 - step_bits - subset_bits)
    rows = (edge_fields | subset_fields) >> (32 - code.index_bits)
    order = table[rows, 0].argsort(1, kind="stable")
    rows = np.take_along_axis(rows, order, 1)
    entries = np.stack([edge_fields[order] * np.uint32(inverse_multiplier), points[rows]], -1)

    mesh_size, centres = _build_mesh(code, mesh_radius)
    set_numba_thread_count()
    nearest = _find_nearest_points(table[rows, 0], table[rows, 1], centres)
    candidates = entries[np.arange(len(rows))[:, None], nearest].reshape(-1, 2)

    parameters = np.zeros(PARAMETER_COUNT, np.uint32)
    parameters[STEP_BITS] = step_bits
    parameters[STEP_COUNT] = step_count
    parameters[WRAP_STEP_COUNT] = min(-(-WRAP_BITS // step_bits), step_count // 2)
    parameters[MULTIPLIER] = code.multiplier
    parameters[INVERSE_MULTIPLIER] = inverse_multiplier
    parameters[INDEX_BITS] = code.index_bits
    parameters[SUBSET_BITS] = subset_bits
    parameters[MESH_SIZE] = mesh_size
    return parameters, candidates, points


@cache
def build_search_tables(codebook: Codebook, state_bits: int) -> SearchTables:
    """Build and cache the tables for those codes of `codebook` that have 2^state_bits states."""
    mesh_radius = MESH_MARGIN * max(float(np.abs(code.table).max()) for code in codebook.codes.values())
    parameters = np.zeros((MAX_RATE + 1, PARAMETER_COUNT), np.uint32)
    candidates: list[NDArray[np.uint32]] = []
    points: list[NDArray[np.uint32]] = []
    for rate, code in codebook.codes.items():
        if code.state_bits != state_bits:
            continue
        parameters[rate], code_candidates, code_points = _build_code_tables(code, mesh_radius)
        parameters[rate, CANDIDATE_OFFSET] = sum(map(len, candidates))
        parameters[rate, POINT_OFFSET] = sum(map(len, points))
        candidates.append(code_candidates)
        points.append(code_points)
    return SearchTables(
        state_bits, mesh_radius, parameters.view(np.int32), np.concatenate(candidates), np.concatenate(points)
    )
