"""The device memory layout of a module of column matrices.

A slab is 16 columns of one rate, interleaved as [words per column, 16]. A column begins with the words that precede its
first row. Columns are sorted by rate to fill slabs. Each matrix has the same number of slabs, of which some are empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from tessera.kernels.code import CELL_SIZE, SCALE_BLOCK_SIZE, Codebook, count_cells
from tessera.kernels.columns import ColumnMatrix, convert_codes_to_float, read_bits_before
from tessera.kernels.footprint import SLAB_WIDTH, count_column_words, count_lead_words, count_slabs
from tessera.kernels.reference import pack_nibbles
from tessera.kernels.stack import Nvfp4Tile, PackedWeights
from tessera.kernels.weights import decode_native_layout

WORDS_PER_CHUNK = 2**22  # bounds the temporary memory of packing


@dataclass(frozen=True)
class ColumnSlabs:
    """The slabs of a module's matrices, which are ordered by expert and then by member.

    Attributes:
        words: int32, all slabs back to back.
        entries: int64 [matrices, slabs]: (first word / 16) << 8 | rate in bits per four rows, or 0 for an empty slab.
        column_order: int32 [matrices, slabs * 16]: the column at each position, or -1.
        scale_indices: On the E2M1 grid, as in a CodedMatrix.
        tables: bfloat16, shared between modules. A trellis table has 256 pairs, followed by its block scales.
        table_metadata: int32 [matrices, 2]: the start of each matrix's table in `tables`, and its window bits.
        row_blocks: int32 [row blocks per expert, 2]: each block's member, and its index in that member.
        rates: The distinct rates of the slabs, in ascending order.
        max_window_bits: The maximum over the matrices.
    """

    words: Tensor
    entries: Tensor
    column_order: Tensor
    scale_indices: Tensor | None
    tables: Tensor
    table_metadata: Tensor
    row_blocks: Tensor
    rates: tuple[int, ...]
    max_window_bits: int


@dataclass(frozen=True)
class PackedColumnWeights(PackedWeights):
    """Packed weights that are held in `slabs`. The scales are float32, and `weights` is an empty tensor."""

    slabs: ColumnSlabs

    @property
    def held_bytes(self) -> int:
        """The memory of the slabs and the scales. Shared tables are not counted."""
        tensors = self.slabs.words, self.slabs.entries, self.slabs.column_order, self.slabs.scale_indices
        return super().held_bytes + sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)

    def with_tile(self, tile: Tensor) -> PackedWeights:
        """Return resident weights with the same scales and bias, and the dequantized `tile` instead of the slabs."""
        return PackedWeights(
            self.codebook, self.member_rows, self.columns, tile, self.row_scales, self.column_scales, self.bias
        )


def _pad_to_multiples(tensor: Tensor, *multiples: int) -> Tensor:
    """Zero-pad the end of each axis of `tensor` to a multiple of that axis's entry in `multiples`."""
    padding = [-length % multiple for length, multiple in zip(tensor.shape, multiples, strict=True)]
    return pad(tensor, [side for count in reversed(padding) for side in (0, count)])


def _serialize_table(matrix: ColumnMatrix) -> bytes:
    codes = torch.stack([matrix.table >> 4, matrix.table & 15], 1).flatten() if matrix.grid == "e2m1" else matrix.table
    values = torch.cat([convert_codes_to_float(codes, matrix.grid), matrix.block_scales]).bfloat16()
    return _pad_to_multiples(values, 16).view(torch.uint8).cpu().numpy().tobytes()


@lru_cache(maxsize=256)
def _load_tables(tables: bytes, device: torch.device) -> Tensor:
    """Copy `tables` to `device`. Cached, because most units of a model have the same table."""
    return torch.frombuffer(bytearray(tables), dtype=torch.bfloat16).to(device)


def _pack_columns(matrix: ColumnMatrix, rate: int, columns: Tensor) -> Tensor:
    """Return the streams of `columns`, which all have `rate`, as int32 [slabs, words per column, 16]."""
    word_count = count_column_words(matrix.rows, rate, matrix.grid)
    word_indices = torch.arange(word_count, device=columns.device) - count_lead_words(matrix.grid)
    end_bits = matrix.top * rate // 4 + 32 * (word_indices + 1)
    slabs_per_chunk = WORDS_PER_CHUNK // (SLAB_WIDTH * word_count) + 1
    chunks = columns.split(SLAB_WIDTH * slabs_per_chunk)
    chunk_words = (read_bits_before(matrix, end_bits[:, None], 32, chunk).int() for chunk in chunks)
    return torch.cat([words.view(word_count, -1, SLAB_WIDTH).transpose(0, 1) for words in chunk_words])


def _pack_streams(matrices: Sequence[ColumnMatrix], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `words` of ColumnSlabs on `device`, and its `entries` and `column_order` on the CPU."""
    slabs_per_matrix = count_slabs(matrices[0].columns)
    entries = torch.zeros(len(matrices), slabs_per_matrix, dtype=torch.int64, device="cpu")
    column_order = torch.full((len(matrices), slabs_per_matrix * SLAB_WIDTH), -1, dtype=torch.int32, device="cpu")
    word_parts = []
    offset = 0  # in units of SLAB_WIDTH words
    for index, matrix in enumerate(matrices):
        device_matrix = matrix.to(device)
        first_slab = 0
        for rate in matrix.rates.unique().tolist():
            columns = (matrix.rates == rate).nonzero()[:, 0]
            column_order[index, first_slab * SLAB_WIDTH :][: len(columns)] = columns
            words = _pack_columns(device_matrix, rate, _pad_to_multiples(columns, SLAB_WIDTH).to(device))
            word_parts.append(words)
            slab_count, words_per_column, _ = words.shape
            slab_offsets = offset + words_per_column * torch.arange(slab_count, device="cpu")
            entries[index, first_slab : first_slab + slab_count] = slab_offsets << 8 | rate
            first_slab += slab_count
            offset += slab_count * words_per_column
    return torch.cat([part.flatten() for part in word_parts]), entries, column_order


def _pack_slabs(matrices: Sequence[ColumnMatrix], member_count: int, device: torch.device) -> ColumnSlabs:
    words, entries, column_order = _pack_streams(matrices, device)
    tables = [_serialize_table(matrix) for matrix in matrices]
    distinct_tables = dict.fromkeys(tables)
    table_sizes = (len(table) // 2 for table in distinct_tables)
    table_starts = dict(zip(distinct_tables, accumulate(table_sizes, initial=0), strict=False))
    table_metadata = [(table_starts[table], matrix.window_bits) for table, matrix in zip(tables, matrices, strict=True)]
    row_blocks = [
        (member, block) for member in range(member_count) for block in range(count_cells(matrices[member].rows))
    ]
    scale_indices = [
        pack_nibbles(_pad_to_multiples(matrix.scale_indices, CELL_SIZE, CELL_SIZE // SCALE_BLOCK_SIZE))
        for matrix in matrices
        if matrix.grid == "e2m1"
    ]
    return ColumnSlabs(
        words=words,
        entries=entries.to(device),
        column_order=column_order.to(device),
        scale_indices=torch.cat(scale_indices).to(device) if scale_indices else None,
        tables=_load_tables(b"".join(distinct_tables), device),
        table_metadata=torch.tensor(table_metadata, dtype=torch.int32, device=device),
        row_blocks=torch.tensor(row_blocks, dtype=torch.int32, device=device),
        rates=tuple(rate for rate in (entries & 255).unique().tolist() if rate),
        max_window_bits=max(matrix.window_bits for matrix in matrices),
    )


def _pack_scales(experts: Sequence[Sequence[ColumnMatrix]], device: torch.device, bias: Tensor | None) -> PackedWeights:
    """Validate `experts`, and pack their scales and `bias` with an empty `weights` tensor."""
    first = experts[0][0]
    member_rows = tuple(matrix.rows for matrix in experts[0])
    for index, members in enumerate(experts):
        expected = [(rows, first.columns, first.grid, members[0].input_scale) for rows in member_rows]
        actual = [(matrix.rows, matrix.columns, matrix.grid, matrix.input_scale) for matrix in members]
        if actual != expected:
            raise ValueError(
                "Members must have equal columns, grids and input scales, and experts equal shapes. "
                f"The members of expert {index} have (rows, columns, grid, input_scale) {actual}; expected {expected}."
            )
    matrices = [matrix for members in experts for matrix in members]
    row_scales = torch.cat(
        [_pad_to_multiples(matrix.row_scales / matrix.input_scale, CELL_SIZE) for matrix in matrices]
    )
    input_scales = torch.tensor([[members[0].input_scale] for members in experts], dtype=torch.float32, device=device)
    if bias is not None:
        member_biases = bias.detach().float().split(list(member_rows))
        bias = torch.cat([_pad_to_multiples(member_bias, CELL_SIZE) for member_bias in member_biases]).to(device)
    return PackedWeights(
        codebook=Codebook(first.grid, {}, rotated=False),
        member_rows=member_rows,
        columns=first.columns,
        weights=input_scales.new_empty(0),
        row_scales=row_scales.view(len(experts), -1).to(device),
        column_scales=_pad_to_multiples(input_scales.repeat(1, first.columns), 1, CELL_SIZE),
        bias=bias,
    )


def pack_column_matrices(
    experts: Sequence[Sequence[ColumnMatrix]], device: torch.device, bias: Tensor | None
) -> PackedColumnWeights:
    """Pack a module's column matrices into slabs.

    Args:
        experts: Each expert's members. A dense module is one expert.
        device: The destination.
        bias: [rows of all members], or None.

    Raises:
        ValueError: Members differ in columns, grid or input scale, or experts differ in shape.
    """
    scales = _pack_scales(experts, device, bias)
    matrices = [matrix for members in experts for matrix in members]
    slabs = _pack_slabs(matrices, len(experts[0]), scales.row_scales.device)
    return PackedColumnWeights(**vars(scales), slabs=slabs)


def pack_resident_nvfp4(
    experts: Sequence[Sequence[ColumnMatrix]], device: torch.device, bias: Tensor | None
) -> PackedWeights:
    """Decode E2M1 column matrices into the standard NVFP4 layout. The parameters are those of pack_column_matrices."""
    decoded = [decode_native_layout(matrix.to(device)) for members in experts for matrix in members]
    _, nibbles, block_scales = zip(*decoded, strict=True)
    scales = _pack_scales(experts, device, bias)
    tile = Nvfp4Tile(
        torch.cat([_pad_to_multiples(part, CELL_SIZE, CELL_SIZE // 2) for part in nibbles]),
        torch.cat([_pad_to_multiples(part, CELL_SIZE, CELL_SIZE // SCALE_BLOCK_SIZE) for part in block_scales]),
    )
    return replace(scales, weights=tile)
