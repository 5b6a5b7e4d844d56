"""The memory layout of the slab kernels: the repacked stream, and the lookup tables in shared memory.

A warp decodes a slab, the left or right 64 x 32 half of a cell. Lane 4 g + t decodes the 8 x 8 weights at row 8 g and
column 8 t: a quarter of a ring, in exactly `rate` words. Within a slab, the lanes' words are interleaved in vectors of
four, and the last rate % 4 are interleaved singly from the slab's end backward, so each load of a warp is coalesced.
E2M1 scale indices are stored slab by slab, one byte per row.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import torch
import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels.code import CELL_SIZE, Code, Codebook
from tessera.kernels.cuda.portable import RATE_BITS, RATE_MASK
from tessera.kernels.cuda.slabs.ptx import CodeSpec
from tessera.kernels.stack import PackedStream, PackedWeights, flatten_codebook

SLAB_COLUMNS = CELL_SIZE // 2
MAX_TABLE_COUNT = 3
# By the dtype of a table, its type in PTX.
MMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3", torch.int8: "s8"}
# Kernels are compiled for all rates up to one of these limits, so that the units of a model share a few variants.
RATE_LIMITS = (11, 14, 19, 32)
# By log_copies, the shared memory cycles for a warp's random lookups in a table whose copies occupy disjoint banks.
LOOKUP_CYCLES = {0: 3.5, 2: 3.25, 3: 2.9, 4: 2.0, 5: 1.0}

# For each table, one of the codes that use it and the base-2 logarithm of its number of copies.
type Replication = tuple[tuple[Code, int], ...]


@triton.jit
def repack_kernel(source: tl.tensor, entries: tl.tensor, destination: tl.tensor, INVERSE: tl.constexpr) -> None:
    """Copy one cell's words from stored order to slab order, or back if INVERSE."""
    entry = tl.load(entries + tl.program_id(0))
    rate = entry & RATE_MASK
    cell_start = (entry >> RATE_BITS).to(tl.int64) * 64
    word = tl.arange(0, 32)[None, :]
    thread = tl.arange(0, 64)[:, None]
    slab = thread // 32
    lane_id = thread % 32
    g = lane_id // 4
    t = lane_id % 4
    quarter_ring = 4 * (g // 2 * 4 + slab * 2 + t // 2) + t % 2 * 2 + g % 2
    offset = tl.where(
        word < (rate & -4), (word & -4) * 32 + lane_id * 4 + word % 4, (rate - 1 - word % 4) * 32 + lane_id
    )
    stored_index = cell_start + quarter_ring * rate + word
    repacked_index = cell_start + slab * 32 * rate + offset
    words = tl.load(source + (repacked_index if INVERSE else stored_index), word < rate)
    tl.store(destination + (stored_index if INVERSE else repacked_index), words, word < rate)


def repack_stream(stream: PackedStream) -> PackedStream:
    """Return a copy of `stream` with its words and scale indices in slab order."""
    words = torch.empty_like(stream.words)
    repack_kernel[stream.entries.numel(),](stream.words, stream.entries, words, INVERSE=False)
    scale_indices = stream.scale_indices
    if scale_indices is not None:
        scale_indices = scale_indices.unflatten(0, (-1, CELL_SIZE)).mT.contiguous()
    if words.is_cuda:  # the slab kernels read the weights before their wait_for_prior_grid
        torch.cuda.current_stream().synchronize()
    return replace(stream, words=words, scale_indices=scale_indices)


def restore_stream(stream: PackedStream) -> PackedStream:
    """Return a copy of the repacked `stream` in stored order."""
    words = torch.empty_like(stream.words)
    repack_kernel[stream.entries.numel(),](stream.words, stream.entries, words, INVERSE=True)
    scale_indices = stream.scale_indices
    if scale_indices is not None:
        scale_indices = scale_indices.mT.contiguous().flatten(0, 1)
    return replace(stream, words=words, scale_indices=scale_indices)


def get_stream_arguments(packed: PackedWeights) -> tuple[Tensor, ...]:
    """Return a kernel's `stream` for `packed`: (words, entries), plus (scale indices, block scales) for E2M1."""
    stream = packed.weights
    assert isinstance(stream, PackedStream)
    block_scales = flatten_codebook(packed.codebook, packed.row_scales.device).block_scales
    tensors = stream.words, stream.entries, stream.scale_indices, block_scales
    return tuple(tensor for tensor in tensors if tensor is not None)


@dataclass(frozen=True)
class SharedTables:
    """The lookup tables, and their layout in shared memory. A kernel is compiled for `codes` and `regions`.

    A table has 2^log_copies adjacent copies of each word, and a lane selects its copy by its lane index.

    Attributes:
        codes: One for each supported rate, in ascending order.
        regions: For each table, (shared memory offset, bytes of all copies, log_copies, first index in `words`).
        words: int32, one copy of each table.
        dtype: The type of the tables' values.
    """

    codes: tuple[CodeSpec, ...]
    regions: tuple[tuple[int, ...], ...]
    words: Tensor
    dtype: torch.dtype


def _count_table_bytes(code: Code, log_copies: int, dtype: torch.dtype) -> int:
    return code.table.size * dtype.itemsize << log_copies


def _pack_table(code: Code, log_copies: int, dtype: torch.dtype) -> Tensor:
    """Return one copy of the table as int32, with its rows in the order that ptx.emit_lookup addresses them."""
    rows = torch.from_numpy(code.table).to(dtype).view(torch.uint8)
    row_bytes = rows.shape[1]
    if log_copies and row_bytes < 4:
        uses_dp2a = _count_table_bytes(code, log_copies, dtype) >= 2**16
        rows = rows.view(4 // row_bytes, 256, -1, row_bytes).permute((1, 2, 0, 3) if uses_dp2a else (2, 1, 0, 3))
    return rows.flatten().view(torch.int32)


@lru_cache(maxsize=256)
def _build_shared_tables(
    codebook: Codebook, replication: Replication, max_rate: int, dtype: torch.dtype, device: torch.device
) -> SharedTables:
    code_specs = []
    regions = []
    offset = 0
    first_word = 0
    for table_code, log_copies in replication:
        region_bytes = _count_table_bytes(table_code, log_copies, dtype)
        row_bytes = table_code.values_per_step * dtype.itemsize
        regions.append((offset, region_bytes, log_copies, first_word))
        for code in codebook.codes.values():
            if code.table is table_code.table and code.rate <= max_rate:
                parameters = code.rate, code.values_per_step, code.index_bits, code.aligned_multiplier
                code_specs.append((*parameters, row_bytes, log_copies, offset))
        offset += region_bytes
        first_word += _count_table_bytes(table_code, 0, dtype) // 4
    words = torch.cat([_pack_table(code, log_copies, dtype) for code, log_copies in replication]).to(device)
    return SharedTables(tuple(sorted(code_specs)), tuple(regions), words, dtype)


def count_cells_by_rate(stream: PackedStream) -> dict[int, int]:
    """Return the number of cells at each rate that `stream` has."""
    rates, cell_counts = (stream.entries & RATE_MASK.value).unique(return_counts=True)
    return dict(zip(rates.tolist(), cell_counts.tolist(), strict=True))


def plan_shared_tables(
    codebook: Codebook, cell_counts: dict[int, int], device: torch.device, dtype: torch.dtype, max_bytes: int
) -> SharedTables | None:
    """Choose each table's number of copies to minimize the cycles that decoding spends on lookups.

    Args:
        codebook: The codes and their tables.
        cell_counts: From count_cells_by_rate. They determine how often each table is read.
        device: The device that holds the stream.
        dtype: The type of the tables' values in shared memory.
        max_bytes: The shared memory for all copies of all tables.

    Returns:
        The tables, or None if they exceed `max_bytes` or the slab kernels do not support the stream's codes.
    """
    lookup_counts: Counter[Code] = Counter()  # keyed by the first code that uses each table
    for rate, cell_count in cell_counts.items():
        code = codebook.codes[rate]
        if code.values_per_step > 2 or not 11 <= code.index_bits <= 14 or rate > RATE_LIMITS[-1]:
            return None
        table_code = next(other for other in codebook.codes.values() if other.table is code.table)
        lookup_counts[table_code] += cell_count * 2 // code.values_per_step
    if len(lookup_counts) > MAX_TABLE_COUNT:
        return None

    def count_bytes(replication: Replication) -> int:
        return sum(_count_table_bytes(code, log_copies, dtype) for code, log_copies in replication)

    def count_cycles(replication: Replication) -> float:
        return sum(lookup_counts[code] * LOOKUP_CYCLES[log_copies] for code, log_copies in replication)

    combinations = product(LOOKUP_CYCLES, repeat=len(lookup_counts))
    candidates = [tuple(zip(lookup_counts, combination, strict=True)) for combination in combinations]
    feasible = [candidate for candidate in candidates if count_bytes(candidate) <= max_bytes]
    if not feasible:
        return None
    max_rate = next(limit for limit in RATE_LIMITS if limit >= max(cell_counts))
    return _build_shared_tables(codebook, min(feasible, key=count_cycles), max_rate, dtype, device)
