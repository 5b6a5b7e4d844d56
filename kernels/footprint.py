"""Compute a module's device memory from shapes alone, excluding shared tables and the bias. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from tessera.kernels.code import CELL_SIZE, CELL_WORDS, GRID_BYTES, SCALE_BLOCK_SIZE, Grid, count_cells

Mode = Literal["streamed", "resident"]  # not a `type` statement, so that pydantic and `get_args` see the values

CELL_WEIGHTS = CELL_SIZE * CELL_SIZE
CELL_SCALE_BLOCKS = CELL_WEIGHTS // SCALE_BLOCK_SIZE
SLAB_WIDTH = 16  # a slab interleaves this many columns of one rate; see original/layout.py
WORD_BYTES = 4


class Extent(NamedTuple):
    """The dimensions and rates that determine a matrix's size in bytes.

    Attributes:
        rate_sums: For each stage, the sum of its cell rates in half bits.
        column_rates: For a column matrix, the number of columns at each rate in bits per four rows. Otherwise None.
    """

    rows: int
    columns: int
    rate_sums: tuple[int, ...] = ()
    column_rates: Mapping[int, int] | None = None


def count_slabs(column_count: int) -> int:
    """Return the number of slabs that hold `column_count` columns, however they are divided between two rates."""
    return -(-column_count // SLAB_WIDTH) + 1


def count_lead_words(grid: Grid) -> int:
    """Return the number of words stored before a column's first row, which the decoder for `grid` may read."""
    return 3 if grid == "e2m1" else 1


def count_column_words(row_count: int, rate: int, grid: Grid) -> int:
    """Return the words in a column of `row_count` rows at `rate` bits per four rows, including its lead words."""
    bit_count = count_cells(row_count) * (CELL_SIZE // 4) * rate
    return count_lead_words(grid) + -(-bit_count // 32)


def _count_stream_words(extent: Extent, grid: Grid) -> int:
    """Return the words of compressed bits and of their index."""
    if extent.column_rates is None:
        # Each stage's index has an entry for each cell, and a work share for each row block.
        index_words = count_cells(extent.rows) * (count_cells(extent.columns) + 1)
        return sum(CELL_WORDS * rate_sum + index_words for rate_sum in extent.rate_sums)
    # Each slab's index has an entry of two words, and the order of its columns.
    word_count = (2 + SLAB_WIDTH) * count_slabs(extent.columns)
    for rate, column_count in extent.column_rates.items():
        padded_column_count = -(-column_count // SLAB_WIDTH) * SLAB_WIDTH
        word_count += padded_column_count * count_column_words(extent.rows, rate, grid)
    return word_count


def _compute_weight_bytes(extent: Extent, grid: Grid, mode: Mode) -> int:
    cell_count = count_cells(extent.rows) * count_cells(extent.columns)
    if mode == "resident":
        cell_bytes = CELL_WEIGHTS // 2 + CELL_SCALE_BLOCKS if grid == "e2m1" else CELL_WEIGHTS * GRID_BYTES[grid]
        return cell_count * cell_bytes
    scale_index_bytes = cell_count * CELL_SCALE_BLOCKS // 2 if grid == "e2m1" else 0
    return WORD_BYTES * _count_stream_words(extent, grid) + scale_index_bytes


def module_bytes(experts: Sequence[Sequence[Extent]], grid: Grid, mode: Mode) -> int:
    """Return the bytes that a module holds on its device, which equal `CodedModule.held_bytes`.

    Args:
        experts: The members of each expert, which share their column scales. A dense module is one expert.
        grid: The number format of the decoded values.
        mode: Whether the module holds compressed bits (streamed) or a decoded tile (resident).
    """
    first = experts[0][0]
    if first.column_rates is not None:
        bytes_per_scale = 4  # float32
    elif mode == "streamed":
        bytes_per_scale = 2 * len(first.rate_sums)  # bfloat16, for each stage
    else:
        bytes_per_scale = 2

    extents = [extent for members in experts for extent in members]
    row_scale_count = sum(CELL_SIZE * count_cells(extent.rows) for extent in extents)
    column_scale_count = len(experts) * CELL_SIZE * count_cells(first.columns)
    weight_bytes = sum(_compute_weight_bytes(extent, grid, mode) for extent in extents)
    return (row_scale_count + column_scale_count) * bytes_per_scale + weight_bytes
