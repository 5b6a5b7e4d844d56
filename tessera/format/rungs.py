"""Families, rungs, and the number of bits that a rung allocates to a matrix.

A rung's rate is counted in q256, 1/256 bit per weight. A cell's rate is counted in half bits per weight.
"""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Self

from tessera.errors import InputError
from tessera.kernels.code import CELL_SIZE, Grid, count_cells
from tessera.kernels.footprint import Extent

RECIPES = ("default", "plain")
Q256_PER_BIT = 256
Q256_PER_HALF_BIT = 128
# The shapes of codebook tables: (entries, weights decoded per trellis step).
PAIR_TABLE_SHAPE = (2**11, 2)
SCALAR_TABLE_SHAPE = (2**11, 1)
WIDE_TABLE_SHAPE = (2**14, 1)
MAX_TERMINAL_COUNT = 8
BITS_PATTERN = r"\s*[0-9]{1,9}(?:\.[0-9]{1,30})?\s*"


@dataclass(frozen=True)
class Family:
    """A number format that tiles decode to, as one recipe stores it.

    Attributes:
        name: The name in a rung spec, such as "fp8".
        number: The identifier in a unit's header.
        grid: The number format of the decoded tile.
        min_q256: The lowest rate of a rung.
        tables: For each codebook table, its shape and the cell rates that use it.
        recipe: One of `RECIPES`, or "original" for tessera-quant's format.
    """

    name: str
    number: int
    grid: Grid
    min_q256: int
    tables: tuple[tuple[tuple[int, int], range], ...]
    recipe: str = "default"

    @property
    def cell_rates(self) -> list[int]:
        """The valid cell rates in ascending order, in half bits per weight."""
        return [rate for _, rates in self.tables for rate in rates]

    @property
    def q256_range(self) -> range:
        """The valid rates of a rung."""
        return range(self.min_q256, Q256_PER_HALF_BIT * self.cell_rates[-1] + 1)

    @property
    def rotated(self) -> bool:
        """Whether tiles are stored in the Hadamard-rotated basis."""
        return self.recipe == "default"

    def get_nearest_rung(self, q256: int) -> "Rung":
        """Return this family's rung at `q256`, clamped to `q256_range`."""
        return Rung(self, min(max(q256, self.q256_range[0]), self.q256_range[-1]))

    def with_recipe(self, recipe: str) -> "Family":
        """Return the family of the same name under `recipe`."""
        return (PLAIN_FAMILIES if recipe == "plain" else FAMILIES)[self.name]


FP8 = Family(
    name="fp8",
    number=1,
    grid="e4m3",
    min_q256=256,
    tables=((PAIR_TABLE_SHAPE, range(2, 10)), (SCALAR_TABLE_SHAPE, range(10, 17, 2))),
)
BF16 = Family(
    name="bf16",
    number=2,
    grid="bf16",
    min_q256=256,
    tables=(
        (PAIR_TABLE_SHAPE, range(2, 10)),
        (SCALAR_TABLE_SHAPE, range(10, 15, 2)),
        (WIDE_TABLE_SHAPE, range(16, 33, 2)),
    ),
)
NVFP4 = Family(name="nvfp4", number=3, grid="e2m1", min_q256=512, tables=((PAIR_TABLE_SHAPE, range(2, 9)),))
INT8 = replace(FP8, name="int8", number=4, grid="int8")
FAMILIES = {family.name: family for family in (FP8, BF16, NVFP4, INT8)}
PLAIN_FAMILIES = {
    "fp8": replace(FP8, recipe="plain", tables=((WIDE_TABLE_SHAPE, range(2, 17, 2)),)),
    "bf16": replace(BF16, recipe="plain", tables=((WIDE_TABLE_SHAPE, range(2, 33, 2)),)),
    "nvfp4": replace(NVFP4, recipe="plain"),
    "int8": replace(INT8, recipe="plain", tables=((WIDE_TABLE_SHAPE, range(2, 17, 2)),)),
}


def get_family(name: str, recipe: str = "default") -> Family:
    """Return the family `name` under `recipe`. Case and surrounding whitespace in `name` are ignored.

    Raises:
        InputError: `name` or `recipe` is unknown.
    """
    if recipe not in RECIPES:
        raise InputError(f"There is no recipe {recipe!r}. Use one of: {', '.join(RECIPES)}.")
    family = FAMILIES.get(name.strip().lower())
    if family is None:
        raise InputError(f"There is no family {name!r}. Use one of: {', '.join(FAMILIES)}.")
    return family.with_recipe(recipe)


def _format_bits(q256: int) -> str:
    """Format `q256` as an exact decimal number of bits."""
    return str(Decimal(q256) / Q256_PER_BIT)


def _parse_bits(text: str) -> int:
    """Parse a decimal number of bits, and round it to the nearest q256."""
    return round(Fraction(text.strip()) * Q256_PER_BIT)


@dataclass(frozen=True)
class Rung:
    """A family and a rate. An invalid combination raises InputError.

    Attributes:
        family: The family.
        q256: The mean rate, in 1/256 bit per weight. In a ladder, the rate of the selected terminal.
        ladder: The rates of all terminals in ascending order, or empty if this is not a ladder.
    """

    family: Family
    q256: int
    ladder: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        valid_rates = self.family.q256_range
        if self.q256 not in valid_rates:
            raise InputError(
                f"{self} is out of range: {self.family.name} takes {valid_rates[0] // Q256_PER_BIT} to "
                f"{valid_rates[-1] // Q256_PER_BIT} bits per weight."
            )
        if not self.ladder:
            return
        if self.family != BF16:
            raise InputError("A ladder requires the bf16 family and the default recipe. Omit --family and --recipe.")
        has_valid_steps = all(upper - lower >= valid_rates[0] for lower, upper in pairwise((0, *self.ladder)))
        if not (has_valid_steps and 2 <= len(self.ladder) <= MAX_TERMINAL_COUNT and self.ladder[-1] in valid_rates):
            raise InputError(
                f"A ladder has 2 to {MAX_TERMINAL_COUNT} rates from 1 to 16 bits, "
                "each at least 1 above the one before, such as 3,4,6."
            )
        if self.q256 not in self.ladder:
            raise InputError(f"{self} is not a terminal of its ladder.")

    def __str__(self) -> str:
        ladder = f"[{','.join(map(_format_bits, self.ladder))}]" if self.ladder else ""
        return f"{self.family.name}@{_format_bits(self.q256)}{ladder}"

    @classmethod
    def parse(cls, text: str, recipe: str = "default") -> Self:
        """Parse `text`, a rung spec such as `fp8@4` or `bf16@4.25`, under `recipe`."""
        match = re.fullmatch(rf"\s*(\w+)\s*@({BITS_PATTERN})", text)
        if match is None:
            raise InputError(f"{text[:80]!r} is not a rung. Write a family and bits, such as fp8@4 or bf16@4.25.")
        return cls(get_family(match[1], recipe), _parse_bits(match[2]))

    @classmethod
    def parse_ladder(cls, text: str, family: str = "bf16", recipe: str = "default") -> Self:
        """Parse `text`, a list of rates such as `3,4,6`, to the top terminal of a ladder of `family` and `recipe`."""
        rates = text.split(",")
        if not all(re.fullmatch(BITS_PATTERN, rate) for rate in rates):
            raise InputError(f"{text[:80]!r} is not a ladder. Write ascending bits per weight, such as 3,4,6.")
        ladder = tuple(map(_parse_bits, rates))
        return cls(get_family(family, recipe), ladder[-1], ladder)

    @classmethod
    def parse_stored(cls, text: str, recipe: str = "default") -> Self:
        """Parse any `text` that `str(rung)` returns, including a terminal such as `bf16@4[3,4,6]`, under `recipe`."""
        rung_spec, _, ladder_spec = text.partition("[")
        rung = cls.parse(rung_spec, recipe)
        if not ladder_spec:
            return rung
        return replace(rung, ladder=cls.parse_ladder(ladder_spec.removesuffix("]")).ladder)

    @property
    def terminals(self) -> list["Rung"]:
        """All terminals of the ladder, or only this rung if it is not a ladder."""
        return [replace(self, q256=q256) for q256 in self.ladder] or [self]

    @property
    def stages(self) -> list["Rung"]:
        """The rung of each stage up to the selected terminal. Their rates sum to `q256`."""
        lower_terminals = [q256 for q256 in self.ladder if q256 < self.q256]
        return [Rung(self.family, upper - lower) for lower, upper in pairwise((0, *lower_terminals, self.q256))]

    @property
    def slice_alignment(self) -> tuple[int, int]:
        """The row and column alignment of a slice's boundaries. The end of the matrix is always a valid boundary."""
        return CELL_SIZE, CELL_SIZE

    def compute_extent(self, rows: int, columns: int) -> Extent:
        """Return the Extent, which determines the size, of a `rows` x `columns` matrix at this rung."""
        return Extent(rows, columns, tuple(stage.compute_rate_sum(rows, columns) for stage in self.stages))

    def compute_rate_sum(self, rows: int, columns: int) -> int:
        """Return the largest achievable sum of cell rates, in half bits, for `rows` x `columns` within `q256`."""
        cell_count = count_cells(rows) * count_cells(columns)
        rate_sum = cell_count * self.q256 // Q256_PER_HALF_BIT
        # Only pair tables have odd rates. Above their range, every cell takes whole bits.
        pair_rate_stop = max(
            (rates.stop for shape, rates in self.family.tables if shape == PAIR_TABLE_SHAPE), default=0
        )
        return rate_sum if rate_sum <= pair_rate_stop * cell_count else rate_sum - rate_sum % 2
