"""The in-memory form of a tessera-quant unit, in which each column is a separate bit stream."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tessera.format.rungs import BF16, FP8, NVFP4, PAIR_TABLE_SHAPE, PLAIN_FAMILIES, Q256_PER_BIT, Rung
from tessera.format.unit import Region
from tessera.kernels.code import SCALE_BLOCK_SIZE
from tessera.kernels.footprint import Extent

ROW_GROUP_SIZE = 4  # a column's rate is counted in bits per this many rows
TRELLIS_ROOT_Q256 = 1792  # the NVFP4 trellis's nominal rate, in 1/256 bit per pair of weights
TRELLIS_GROUP_BITS = 15  # its actual rate, in bits per row group

# Keyed by tessera-quant's name for the grid.
ORIGINAL_FAMILIES = {
    "E4M3": replace(PLAIN_FAMILIES[FP8.name], recipe="original"),
    "BF16": replace(PLAIN_FAMILIES[BF16.name], recipe="original"),
    "E2M1x2": replace(
        NVFP4, recipe="original", min_q256=TRELLIS_ROOT_Q256 // 2, tables=((PAIR_TABLE_SHAPE, range(7, 8)),)
    ),
}


class ColumnRung(Rung):
    """A rung at which each column is a separate stream, with a whole number of bits for each code."""

    @property
    def slice_alignment(self) -> tuple[int, int]:
        return (ROW_GROUP_SIZE, SCALE_BLOCK_SIZE) if self.family.grid == "e2m1" else (1, 1)

    def count_bits_before(self, column: int | NDArray[np.int64]) -> NDArray[np.int64]:
        """Count the bits that one row group takes in all columns before `column`, which may be an array."""
        column = np.asarray(column)
        if self.family.grid == "e2m1":
            return TRELLIS_GROUP_BITS * column
        return ROW_GROUP_SIZE * (column * self.q256 // Q256_PER_BIT)

    def compute_extent(self, rows: int, columns: int, first_column: int = 0) -> Extent:
        """Return the Extent of a `rows` x `columns` region that starts at `first_column`."""
        # A fractional rate mixes columns of two rates, which differ by one bit per weight.
        low_rate = int(self.count_bits_before(1))
        total_bits = int(self.count_bits_before(first_column + columns) - self.count_bits_before(first_column))
        high_rate_count = (total_bits - low_rate * columns) // ROW_GROUP_SIZE
        counts = Counter({low_rate: columns - high_rate_count, low_rate + ROW_GROUP_SIZE: high_rate_count})
        return Extent(rows, columns, column_rates=+counts)  # unary plus drops zero counts


@dataclass(frozen=True)
class ColumnUnit:
    """A region of a tessera-quant unit. The arrays always describe the whole matrix.

    Attributes:
        rung: The family and rate.
        rows: The number of rows in the region.
        columns: The number of columns in the region.
        total_rows: The number of rows in the whole matrix.
        encoder: The encoder identity in hexadecimal, or empty if it is not recorded.
        digest: The digest of the header and the manifest, which contains the digests of the planes.
        stored_bytes: The size of the whole serialized unit.
        table: For a window code, E4M3 or BF16 bit patterns, all finite. For the trellis, four subsets of 64 codes.
        body: The columns' bit streams, concatenated.
        row_scales: float32 [total_rows], including the global scale. For NVFP4, only the global scale.
        scale_indices: For NVFP4, two 4-bit indices into `block_scales` in each byte, high nibble first.
        block_scales: For NVFP4, float32 values of E4M3.
        input_scale: For NVFP4, the static activation scale.
        first_row: The region's first row in the whole matrix.
        first_column: The region's first column in the whole matrix.
    """

    rung: ColumnRung
    rows: int
    columns: int
    total_rows: int
    encoder: str
    digest: str
    stored_bytes: int
    table: NDArray[np.uint8] | NDArray[np.uint16]
    body: NDArray[np.uint8]
    row_scales: NDArray[np.float32]
    scale_indices: NDArray[np.uint8]
    block_scales: NDArray[np.float32]
    input_scale: float = 1.0
    first_row: int = 0
    first_column: int = 0
    absent_bytes = 0  # as in Unit; never a truncated ladder

    @property
    def extent(self) -> Extent:
        """The region's shape and column rates, which determine its size in memory."""
        return self.rung.compute_extent(self.rows, self.columns, self.first_column)

    @property
    def terminal_bytes(self) -> list[int]:
        """As in Unit. There is always one terminal."""
        return [self.stored_bytes]

    @property
    def region(self) -> Region:
        """The rows and columns in the whole matrix."""
        return (
            range(self.first_row, self.first_row + self.rows),
            range(self.first_column, self.first_column + self.columns),
        )

    def slice_region(self, rows: range, columns: range) -> Self:
        """Select `rows` x `columns` of the whole matrix, without copying."""
        return replace(self, rows=len(rows), columns=len(columns), first_row=rows.start, first_column=columns.start)

    def describe_rates(self) -> dict[str, object]:
        """Return a histogram of the columns by bits per weight, as `tessera inspect` reports it."""
        column_rates = self.extent.column_rates or {}
        return {"columns_by_bits": {f"{rate / ROW_GROUP_SIZE:g}": count for rate, count in column_rates.items()}}
