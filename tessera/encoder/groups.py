"""The encoder's input: groups of matrices, in batches of equal shape that are encoded together."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor
from torch.nn.functional import pad

from tessera.encoder.hessian import HessianFactors
from tessera.format.inventory import EXPERT, Inventory
from tessera.kernels.code import CELL_SIZE, count_cells

# By device type, the limit on a batch's sum of (R + C)^2, which bounds the elements of W, H and G. The encoder holds
# about 30 bytes for each. The limit does not depend on the free memory, because batching affects rounding.
MAX_BATCH_ELEMENTS = {"cpu": 2**23, "cuda": 2**28}


@dataclass(frozen=True)
class Group:
    """The matrices that read one input.

    Attributes:
        weights: [row_count, column_count] for each member. The column counts are equal.
        hessian: The Kronecker factors, on the device to compute on.
        names: The members' names, for error messages.
        shift: Drift correction, [sum of row counts, column_count], which is added to the weights to make the target.
            A ladder ignores it, since each of its terminals would need a different one.
    """

    weights: Sequence[Tensor]
    hessian: HessianFactors
    names: Sequence[str] = ()
    shift: Tensor | None = None


def stack_padded(weights: Sequence[Tensor], groups: Sequence[Group]) -> Tensor:
    """Return float32 [B, R, C] on the device of `groups`: `weights`, one for each member, padded to whole cells."""
    device = groups[0].hessian.H.device
    padded = [pad(W.to(device).float(), (0, -W.shape[1] % CELL_SIZE, 0, -len(W) % CELL_SIZE)) for W in weights]
    return torch.cat(padded).view(len(groups), -1, padded[0].shape[1])


def list_member_weights(groups: Sequence[Group]) -> list[Tensor]:
    """Return the weights of every member of `groups`, in order."""
    return [weight for group in groups for weight in group.weights]


def split_by_member(tensor: Tensor, groups: Sequence[Group]) -> list[Tensor]:
    """Split `tensor` [B, entry_count, ...], with equally many entries for each row block, into each member's part."""
    entries = tensor.flatten(0, 1)
    block_counts = [count_cells(len(weight)) for weight in list_member_weights(groups)]
    entries_per_block = len(entries) // sum(block_counts)
    return list(entries.split([entries_per_block * block_count for block_count in block_counts]))


def split_by_group[Item](items: Sequence[Item], groups: Sequence[Group]) -> list[list[Item]]:
    """Split `items`, one for each member of `groups`, into a list for each group."""
    return [list(group_items) for group_items in batched(items, len(groups[0].weights))]


def partition_into_batches(
    inventory: Inventory, names: Sequence[str], device: torch.device
) -> list[dict[str, list[str]]]:
    """Partition the matrices `names` of `inventory` into the batches that `device` encodes together.

    A batch is one dense group, or the same projection of several experts of one module.

    Returns:
        For each batch, the names of the members of each of its groups.
    """
    groups_by_kind: dict[Hashable, dict[str, list[str]]] = {}
    for group, members in inventory.partition_by_group(names).items():
        matrix = inventory.matrices[members[0]]
        kind = (matrix.module, group.rpartition(".")[2]) if matrix.role == EXPERT else group
        groups_by_kind.setdefault(kind, {})[group] = members

    batches: list[dict[str, list[str]]] = []
    for groups in groups_by_kind.values():
        matrices = [inventory.matrices[name] for name in next(iter(groups.values()))]
        element_count = (sum(matrix.rows for matrix in matrices) + matrices[0].columns) ** 2
        batches += map(dict, batched(groups.items(), max(MAX_BATCH_ELEMENTS[device.type] // element_count, 1)))
    return batches
