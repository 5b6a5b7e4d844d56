"""A budget: a limit on one of the accountant's byte counts."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from tessera.errors import InputError
from tessera.format.accountant import compute_encoded_bytes, compute_price
from tessera.format.inventory import Inventory
from tessera.format.plans import Assignment
from tessera.format.rungs import Family

# Bytes by lowercase suffix: kb, kib, mb, mib and so on.
SIZE_UNITS = {
    f"{prefix}{binary_marker}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for binary_marker, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True)
class Budget:
    """A `limit` in bytes on one `figure`: encoded_bytes, file_bytes, streamed_bytes or resident_bytes."""

    figure: str
    limit: int

    def to_dict(self) -> dict[str, str | int]:
        """Return the form that receipts store. Its keys must not change."""
        return {"figure": self.figure, "limit": self.limit}

    def compute_spent_bytes(self, inventory: Inventory, assignment: Assignment) -> int:
        """Return the budget's figure for the model of `inventory` under `assignment`."""
        if self.figure == "encoded_bytes":
            return compute_encoded_bytes(inventory, assignment)
        return int(getattr(compute_price(inventory, assignment), self.figure))

    def compute_byte_range(
        self, inventory: Inventory, names: Sequence[str], families: Sequence[Family]
    ) -> tuple[int, int]:
        """Return the minimum and maximum of the figure, over plans that give the units `names` one of `families`."""
        extreme_rungs = [family.get_nearest_rung(q256) for family in families for q256 in (0, 2**16)]
        byte_counts = [self.compute_spent_bytes(inventory, dict.fromkeys(names, rung)) for rung in extreme_rungs]
        return min(byte_counts), max(byte_counts)


def build_bits_budget(inventory: Inventory, names: Sequence[str], families: Sequence[Family], bits: float) -> Budget:
    """Return a budget of `bits` per weight for the units `names`, counting scales, padding and manifests.

    Raises:
        InputError: `bits` is outside the range that `families` can reach on this model.
    """
    weight_count = inventory.count_weights(names)
    limit = math.floor(Fraction(str(bits)) * weight_count / 8) if math.isfinite(bits) else 0
    budget = Budget("encoded_bytes", limit)
    min_bytes, max_bytes = budget.compute_byte_range(inventory, names, families)
    if not min_bytes <= limit <= max_bytes:
        # Rounded inward to three decimals, so that both ends are valid.
        min_bits = math.ceil(8000 * min_bytes / weight_count) / 1000
        max_bits = 8000 * max_bytes // weight_count / 1000
        raise InputError(
            f"{bits:g} bits per weight is out of range. With scales, padding and manifests counted, "
            f"{' or '.join(family.name for family in families)} takes {min_bits} to {max_bits} on this model."
        )
    return budget


def parse_size(size: object) -> int:
    """Return the bytes in `size`, which is a byte count or a string such as 4.5GB or 900MiB.

    Raises:
        InputError: `size` has another form.
    """
    match = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*([a-z]*)\s*", str(size).lower())
    if match is None or match[2] not in ("", "b", *SIZE_UNITS):
        raise InputError(f"{size!r} is not a size. Write bytes, or a size such as 4.5GB or 900MiB.")
    number, suffix = match.groups()
    return math.floor(Fraction(number) * int(SIZE_UNITS.get(suffix, 1)))


def build_size_budget(
    inventory: Inventory, names: Sequence[str], families: Sequence[Family], figure: str, size: str | int
) -> Budget:
    """Return a budget that limits `figure` to `size`, in any form that `parse_size` takes.

    Raises:
        InputError: `size` is malformed, or below what `families` need for the units `names`.
    """
    budget = Budget(figure, parse_size(size))
    min_bytes, _ = budget.compute_byte_range(inventory, names, families)
    if budget.limit < min_bytes:
        raise InputError(
            f"A budget of {size} is too small: this model's {figure} are at least {min_bytes:,}. Increase the budget."
        )
    return budget
