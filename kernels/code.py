"""The trellis code, and the geometry that the format and every kernel share. Imports no torch.

    window[t] = ((window[t-1] << b) | bits[t]) mod 2^L
    values[t] = table[(window[t] * M mod 2^L) * 2^Q // 2^L]

A ring is 16 x 16 weights, coded as one tail-biting (circular) bit stream: the first windows wrap around to its last
bits. The stream covers the left 16 x 8 half in row-major order and then the right half, so that each quarter is
8 x 8 weights in whole words, which one GPU thread decodes and multiplies.
A cell is 4 x 4 rings in row-major order, at one rate. A rate is in half bits per weight.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # ledger queries import this module, and start faster without NumPy
    import numpy as np
    from numpy.typing import NDArray

RING_SIZE = 16
CELL_SIZE = 64
RING_WEIGHTS = RING_SIZE * RING_SIZE
CELL_RINGS = (CELL_SIZE // RING_SIZE) ** 2

# The 32-bit words in a ring and in a cell, for each half bit of rate.
RING_WORDS = RING_WEIGHTS // 64
CELL_WORDS = CELL_RINGS * RING_WORDS

# The number format of decoded values.
type Grid = Literal["e2m1", "e4m3", "int8", "bf16"]

# Per weight of a tile; see reference.GRID_DTYPES.
GRID_BYTES: dict[Grid, int] = {"e2m1": 2, "e4m3": 1, "int8": 1, "bf16": 2}
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SCALE_BLOCK_SIZE = 16  # on the E2M1 grid, this many consecutive weights of a row share a scale


def count_cells(length: int) -> int:
    """Return the number of cells that cover `length` rows or columns."""
    return -(-length // CELL_SIZE)


@dataclass(frozen=True, eq=False)
class Code:
    """The trellis code of one rate.

    Attributes:
        rate: Half bits per weight.
        window_bits: L, the length of the shift register.
        multiplier: M, the odd constant that hashes a window to a table row.
        table: float32 [2^Q, V], with values that the grid represents exactly.
    """

    rate: int
    window_bits: int
    multiplier: int
    table: "NDArray[np.float32]"

    @property
    def values_per_step(self) -> int:
        """V: the number of weights that one trellis step decodes."""
        return int(self.table.shape[1])

    @property
    def step_bits(self) -> int:
        """b: the number of bits that one trellis step consumes."""
        return self.rate * self.values_per_step // 2

    @property
    def state_bits(self) -> int:
        """S: the number of bits that a window retains from earlier steps."""
        return self.window_bits - self.step_bits

    @property
    def index_bits(self) -> int:
        """Q: the number of bits in a table row's index."""
        return len(self.table).bit_length() - 1

    @property
    def aligned_multiplier(self) -> int:
        """M * 2^(32 - L).

        A 32-bit product with it discards all bits older than the window, and has the table row in its top Q bits.
        """
        return self.multiplier << (32 - self.window_bits)


@dataclass(frozen=True, eq=False)
class Codebook:
    """The trellis codes of one family.

    Attributes:
        grid: The number format of the tables' values.
        codes: The code for each cell rate. Codes that share a table hold the same array object.
        rotated: Whether tiles are Hadamard-rotated. If False, the identity replaces both Hadamard matrices.
        block_scales: float32 [16] with E4M3 values on the E2M1 grid, and None on the others.
    """

    grid: Grid
    codes: Mapping[int, Code]
    rotated: bool = True
    block_scales: "NDArray[np.float32] | None" = None
