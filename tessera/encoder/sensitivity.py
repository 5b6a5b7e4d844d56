"""How much KL an error in each matrix adds, from which rates are allocated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tessera.encoder.codebook import codebook
from tessera.encoder.groups import Group, list_member_weights, split_by_group, split_by_member, stack_padded
from tessera.encoder.recipe import Recipe
from tessera.encoder.retries import Attempt, batch_first_attempt, iterate_attempts
from tessera.encoder.transform import IncoherenceTransform, compute_incoherence_transform
from tessera.format.rungs import Family


@dataclass(frozen=True)
class Sensitivity:
    """The predicted KL per unit of error in one matrix.

    Attributes:
        cell_costs: [row_block_count, column_block_count], per unit of mean squared error in each cell of the tile.
        input_cost: Per unit of relative squared error in the input.
    """

    cell_costs: NDArray[np.float64]
    input_cost: float


def extract_sensitivities(
    transform: IncoherenceTransform, groups: Sequence[Group], family: Family
) -> list[Sensitivity]:
    """Return the sensitivity of each member of `groups` in `family`, given their `transform`."""
    cell_costs = split_by_member(transform.cell_costs.cpu(), groups)
    input_costs = split_by_member(transform.input_costs.cpu(), groups)
    if not family.rotated:  # the plain recipe allocates a unit's rates evenly, as if its cells had equal costs
        cell_costs = [costs * 0 + costs.mean() for costs in cell_costs]
    return [
        Sensitivity(by_cell.numpy(), by_row_block.sum().item())
        for by_cell, by_row_block in zip(cell_costs, input_costs, strict=True)
    ]


@torch.no_grad()
def compute_sensitivities(groups: Sequence[Group], family: Family, recipe: Recipe) -> list[Sensitivity]:
    """Return the sensitivity of each member of `groups`, without quantizing them.

    Args:
        groups: A batch: their shapes are equal.
        family: Determines whether the tiles are rotated.
        recipe: The encoder's settings.

    Raises:
        CheckError: A group's Cholesky factorization failed at every damping.
    """
    family_codebook = codebook(family, recipe.state_bits)

    def run_attempt(batch: Sequence[Group], attempt: Attempt) -> list[list[Sensitivity]]:
        W = stack_padded(list_member_weights(batch), batch)
        hessians = [group.hessian for group in batch]
        transform = compute_incoherence_transform(W, hessians, family_codebook, recipe.seed, attempt.damping_factor)
        return split_by_group(extract_sensitivities(transform, batch, family), batch)

    sensitivities = []
    for group, run_group_attempt in zip(groups, batch_first_attempt(run_attempt, groups), strict=True):
        _, group_sensitivities = next(iterate_attempts(run_group_attempt, group.names))
        sensitivities += group_sensitivities
    return sensitivities
