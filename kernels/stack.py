"""A module's weights as its device holds them: members concatenated by rows, and experts one after another.

R and C are one expert's row and column counts, padded to whole cells. Each member's rows are padded separately.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tessera.kernels.code import CELL_SIZE, CELL_WORDS, Codebook, count_cells
from tessera.kernels.reference import GRID_DTYPES, CodedMatrix, decode_nvfp4

RATE_BITS = 6
RATE_MASK = 2**RATE_BITS - 1
SHARE_BITS = 24
MAX_RATE_SUM = 2 ** (31 - RATE_BITS) - 1  # the largest offset that an int32 entry holds
LOOKUP_COST = 18  # one table lookup per weight takes as long as loading this many half bits per weight


@dataclass(frozen=True)
class PackedStream:
    """The compressed bits of a module.

    Attributes:
        words: int32, the concatenated words of all cells.
        entries: int32 [row_block_count, column_block_count]: (first word / CELL_WORDS) << RATE_BITS | rate.
        work_shares: int32 [row_block_count]: the cumulative fraction of its expert's decoding cost at the end of each
            row block, in fixed point with SHARE_BITS fractional bits.
        scale_indices: On the E2M1 grid, uint8 [expert_count * R, C / 32], as in a CodedMatrix.
    """

    words: Tensor
    entries: Tensor
    work_shares: Tensor
    scale_indices: Tensor | None


@dataclass(frozen=True)
class Nvfp4Tile:
    """An E2M1 tile in the standard NVFP4 layout.

    Attributes:
        nibbles: uint8 [expert_count * R, C / 2].
        scales: uint8 [expert_count * R, C / 16], the bytes of E4M3 block scales.
    """

    nibbles: Tensor
    scales: Tensor


@dataclass(frozen=True)
class PackedWeights:
    """All tensors that a backend needs to multiply by one module.

    Attributes:
        member_rows: The unpadded row count of each member of an expert.
        columns: The unpadded column count.
        weights: A PackedStream if streamed. If resident, an Nvfp4Tile or [expert_count * R, C] in the grid's dtype.
        row_scales: bfloat16 [expert_count, R].
        column_scales: bfloat16 [expert_count, C].
        bias: float32 [R].
    """

    codebook: Codebook
    member_rows: tuple[int, ...]
    columns: int
    weights: PackedStream | Nvfp4Tile | Tensor
    row_scales: Tensor
    column_scales: Tensor
    bias: Tensor | None

    @property
    def expert_count(self) -> int:
        return self.row_scales.shape[0]

    @property
    def padded_rows(self) -> int:
        """R."""
        return self.row_scales.shape[1]

    @property
    def padded_columns(self) -> int:
        """C."""
        return self.column_scales.shape[1]

    @property
    def spanned_rows(self) -> int:
        """R without the last member's padding: the width of the output that kernels write."""
        return self.padded_rows - (-self.member_rows[-1] % CELL_SIZE)

    @property
    def held_bytes(self) -> int:
        """The measured storage of the weights and the scales."""
        weights = [self.weights] if isinstance(self.weights, Tensor) else vars(self.weights).values()
        tensors = *weights, self.row_scales, self.column_scales
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)

    def drop_padding(self, y: Tensor) -> Tensor:
        """Reduce the output `y` [token_count, spanned_rows or padded_rows] to [token_count, sum(member_rows)]."""
        if y.shape[1] == sum(self.member_rows):
            return y
        starts = accumulate((CELL_SIZE * count_cells(row_count) for row_count in self.member_rows), initial=0)
        spans = zip(starts, self.member_rows, strict=False)
        return torch.cat([y[:, start : start + row_count] for start, row_count in spans], 1)


@dataclass(frozen=True)
class FlatCodebook:
    """A codebook as tensors that a kernel can index.

    Attributes:
        values: bfloat16, the concatenated tables. Every E4M3 or INT8 value is also a BF16 value.
        grid_values: The same values in the grid's dtype.
        codes: int32 [2^RATE_BITS, 4]: for each rate, the aligned multiplier, Q, V and the table's offset in `values`.
        block_scales: float32 [16], on the E2M1 grid.
    """

    values: Tensor
    grid_values: Tensor
    codes: Tensor
    block_scales: Tensor | None


@lru_cache(maxsize=64)
def flatten_codebook(codebook: Codebook, device: torch.device) -> FlatCodebook:
    """Copy `codebook` to `device`, storing each shared table once. Modules share the cached result."""
    tables = {id(code.table): code.table.ravel() for code in codebook.codes.values()}
    offsets = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]), strict=False))
    codes = np.zeros((2**RATE_BITS, 4), np.uint32)
    for rate, code in codebook.codes.items():
        codes[rate] = code.aligned_multiplier, code.index_bits, code.values_per_step, offsets[id(code.table)]
    values = torch.from_numpy(np.concatenate(list(tables.values())))
    return FlatCodebook(
        values=values.to(device, torch.bfloat16),
        grid_values=values.to(GRID_DTYPES[codebook.grid]).to(device),
        codes=torch.from_numpy(codes.view(np.int32)).to(device),
        block_scales=None if codebook.block_scales is None else torch.tensor(codebook.block_scales, device=device),
    )


def _compute_work_shares(rates: Tensor, expert_count: int, codebook: Codebook) -> Tensor:
    """Return `PackedStream.work_shares`. A cell costs its table lookups or its memory traffic, whichever is slower."""
    cost_by_rate = np.zeros(2**RATE_BITS, np.int64)
    for rate, code in codebook.codes.items():
        cost_by_rate[rate] = max(rate, LOOKUP_COST // code.values_per_step)
    cumulative_costs = torch.from_numpy(cost_by_rate[rates.numpy()]).sum(1).view(expert_count, -1).cumsum(1)
    return ((cumulative_costs << SHARE_BITS) // cumulative_costs[:, -1:]).int().flatten()


def build_cell_entries(rates: Tensor) -> Tensor:
    """Return `PackedStream.entries` for cells whose `rates` are [row_block_count, column_block_count]."""
    offsets = rates.flatten().cumsum(0).view_as(rates) - rates
    return (offsets << RATE_BITS | rates).int()


def _pack_stream(
    matrices: Sequence[CodedMatrix], expert_count: int, device: torch.device, is_temporary: bool
) -> PackedStream:
    """Concatenate `matrices` on `device`. If the stream `is_temporary`, it may share the words of a single matrix."""
    rates = torch.cat([matrix.rates for matrix in matrices]).long().cpu()
    codebook = matrices[0].codebook
    if unknown_rates := set(rates.unique().tolist()) - set(codebook.codes):
        raise ValueError(
            f"The codebook has no code for the rates {sorted(unknown_rates)}; it has {sorted(codebook.codes)}."
        )
    word_counts = [len(matrix.words) for matrix in matrices]
    for index, (matrix, word_count) in enumerate(zip(matrices, word_counts, strict=True)):
        if word_count != (expected_count := CELL_WORDS * int(matrix.rates.sum())):
            raise ValueError(f"Matrix {index} has {word_count} packed words; its rates require {expected_count}.")
    if int(rates.sum()) > MAX_RATE_SUM:
        raise ValueError(
            f"The module has {4 * sum(word_counts):,} bytes of packed words, but must have under 8 GiB. "
            "Split it across modules or ranks."
        )

    if is_temporary and len(matrices) == 1 and device.type == "cpu":
        words = matrices[0].words.cpu()
    elif device.type == "cpu":  # unlike torch, NumPy asks for huge pages, which avoids most page faults
        words = torch.from_numpy(np.concatenate([matrix.words.cpu().numpy() for matrix in matrices]))
    else:
        words = torch.empty(sum(word_counts), dtype=torch.int32, device=device)
        for destination, matrix in zip(words.split(word_counts), matrices, strict=True):
            destination.copy_(matrix.words)
    scale_indices = [matrix.scale_indices for matrix in matrices if matrix.scale_indices is not None]
    return PackedStream(
        words=words,
        entries=build_cell_entries(rates).to(device),
        work_shares=_compute_work_shares(rates, expert_count, codebook).to(device),
        scale_indices=torch.cat(scale_indices).to(device) if scale_indices else None,
    )


def _pack_nvfp4(matrices: Sequence[CodedMatrix], device: torch.device) -> Nvfp4Tile:
    nibbles, scales = zip(*(decode_nvfp4(matrix.to(device)) for matrix in matrices), strict=True)
    return Nvfp4Tile(torch.cat(nibbles), torch.cat([part.view(torch.uint8) for part in scales]))


def validate_member_shapes(shapes: Sequence[Sequence[tuple[int, int]]]) -> None:
    """Raise ValueError unless all experts have the same `shapes`, (rows, columns) by member, with one column count."""
    column_count = shapes[0][0][1]
    expected = [(row_count, column_count) for row_count, _ in shapes[0]]
    for expert_index, actual in enumerate(shapes):
        if list(actual) != expected:
            raise ValueError(
                "Members must have equal columns, and experts equal shapes: "
                f"expert {expert_index} has {list(actual)}, expected {expected}."
            )


def pad_bias(bias: Tensor | None, member_rows: Sequence[int], device: torch.device) -> Tensor | None:
    """Copy `bias` [sum(member_rows)] to float32 [R] on `device`, padding each member's part to whole cells."""
    if bias is None:
        return None
    parts = bias.detach().float().split(list(member_rows))
    return torch.cat([pad(part, (0, -len(part) % CELL_SIZE)) for part in parts]).to(device)


def pack_matrices(
    experts: Sequence[Sequence[CodedMatrix]], device: torch.device, bias: Tensor | None = None, resident: bool = False
) -> PackedWeights:
    """Copy a module's matrices to `device`, in stored order.

    Args:
        experts: The members of each expert. A dense module is one expert.
        bias: [sum of an expert's member rows].
        resident: Whether to decode E2M1 matrices to NVFP4. Other grids stay compressed here, and the backend decodes
            them with its own kernels.

    Raises:
        ValueError: The matrices differ in shape or column scales, or their words do not match their rates.
    """
    validate_member_shapes([[(member.rows, member.columns) for member in members] for members in experts])
    for expert_index, members in enumerate(experts):
        if not all(torch.equal(member.column_scales, members[0].column_scales) for member in members):
            raise ValueError(f"Members must share their column scales, but those of expert {expert_index} differ.")

    matrices = [member for members in experts for member in members]
    first = matrices[0]
    member_rows = tuple(member.rows for member in experts[0])
    column_scales = torch.stack([members[0].column_scales for members in experts]).to(device)
    bias = pad_bias(bias, member_rows, device)
    row_scales = torch.cat([matrix.row_scales for matrix in matrices]).view(len(experts), -1).to(device)
    is_nvfp4_tile = resident and first.grid == "e2m1"
    weights = _pack_nvfp4(matrices, device) if is_nvfp4_tile else _pack_stream(matrices, len(experts), device, resident)
    return PackedWeights(first.codebook, member_rows, first.columns, weights, row_scales, column_scales, bias)
