"""The encoder's settings."""

from dataclasses import dataclass
from typing import NamedTuple

from tessera.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """All settings that affect the encoder's output.

    Attributes:
        name: "default", or "plain" for row scales without rotation.
        effort: The key of EFFORTS that supplies the next three.
        state_bits: The trellis has 2^state_bits states.
        stripe_cells: The maximum height, in cells, of a diagonal block of G. LDLQ feeds errors back only within one.
        drift: Whether each group's target compensates for the error of earlier groups.
        seed: For the random signs of the scales.
    """

    name: str
    effort: str
    state_bits: int
    stripe_cells: int
    drift: bool
    seed: int = 0

    def to_dict(self) -> dict[str, str | int | bool]:
        """Return the form that receipts store and that the encoder's identity hashes. Its keys must not change."""
        return {
            "name": self.name,
            "effort": self.effort,
            "state_bits": self.state_bits,
            "stripe_cells": self.stripe_cells,
            "drift": self.drift,
            "seed": self.seed,
        }


class Effort(NamedTuple):
    """The fields of a Recipe that trade encoding time for accuracy."""

    state_bits: int
    stripe_cells: int
    drift: bool


EFFORTS = {
    "quick": Effort(state_bits=8, stripe_cells=1, drift=False),
    "best": Effort(state_bits=10, stripe_cells=64, drift=True),
}


def build_recipe(effort: str, seed: int = 0, name: str = "default") -> Recipe:
    """Return the recipe `name` with `seed`, and with the settings of `effort`.

    Raises:
        InputError: `effort` is not in EFFORTS.
    """
    if effort not in EFFORTS:
        raise InputError(f"There is no effort {effort!r}. Use one of: {', '.join(EFFORTS)}.")
    return Recipe(name, effort, *EFFORTS[effort], seed)
