"""Groups tokens into tiles that each multiply one matrix. Routed tokens are sorted by expert on the device.

The input transform of a routed batch starts its dependents only once the sort has completed. Later kernels therefore
read the sort's results before their own wait_for_prior_grid, from L2.
"""

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, launch_small_kernel, wait_for_prior_grid

# A longer sort is launched without PDL. Its programs would concentrate on the first idle SMs, and take twice as long.
MAX_PDL_ITEM_COUNT = 512


@dataclass(frozen=True)
class Batch:
    """An assignment of items to slots in token tiles. An item is a token, or a (token, chosen expert) pair.

    In a dense batch the items fill the slots in order, and the three tensors are None.

    Attributes:
        tile_width: The slots in a tile.
        tile_count: For a routed batch an upper bound, since the host never reads `choices`.
        active_tile_count: An estimate of the tiles that are not empty.
        choices: [item_count], each item's expert.
        slots: int32 [item_count], each item's slot, or -1 if its choice is not a valid expert.
        tile_metadata: int32 [tile_count + 1, 2], each tile's expert and its number of items. The last row starts with
            the number of tiles that are not empty, which come first.
    """

    item_count: int
    tile_width: int
    tile_count: int
    active_tile_count: int
    choices: Tensor | None = None
    slots: Tensor | None = None
    tile_metadata: Tensor | None = None

    @property
    def slot_count(self) -> int:
        """An exclusive upper bound on the items' slot indices."""
        return self.item_count if self.slots is None else self.tile_count * self.tile_width


@triton.jit
def load_tile_metadata(
    tile_metadata: tl.tensor, tile_index: tl.tensor, item_count: tl.tensor, TILE_WIDTH: tl.constexpr
) -> tl.tuple:
    """Return the expert and the number of items of tile `tile_index`. `tile_metadata` is None for a dense batch."""
    if tile_metadata is None:
        return 0, tl.minimum(item_count - tile_index * TILE_WIDTH, TILE_WIDTH)
    else:  # noqa: RET505 (Triton compiles whatever follows a return)
        row = tile_metadata + 2 * tile_index
        return tl.load(row, cache_modifier=".cg"), tl.load(row + 1, cache_modifier=".cg")


@triton.jit
def load_active_tile_count(tile_metadata: tl.tensor, tile_count: tl.tensor) -> tl.tensor:
    """Return the number of tiles that are not empty, of a routed batch's `tile_count`."""
    return tl.load(tile_metadata + 2 * tile_count, cache_modifier=".cg")


@triton.jit(do_not_specialize=["item_count", "expert_count", "tile_count", "tile_width"])
def sort_by_expert_kernel(
    choices: tl.tensor,
    slots: tl.tensor,
    tile_metadata: tl.tensor,
    item_count: tl.tensor,
    expert_count: tl.tensor,
    tile_count: tl.tensor,
    tile_width: tl.tensor,
    BIN_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write a Batch's `slots` and `tile_metadata` by a counting sort of `choices`.

    Each expert has one program. An additional last program handles invalid choices and unused tiles.
    """
    launch_dependents(USE_PDL)
    wait_for_prior_grid(USE_PDL)
    expert = tl.program_id(0)
    offsets = tl.arange(0, BLOCK_SIZE)
    histogram = tl.zeros([BIN_COUNT], tl.int32)
    for start in range(0, item_count, BLOCK_SIZE):
        choice = tl.load(choices + start + offsets, start + offsets < item_count, other=-1)
        bin_index = tl.where((choice >= 0) & (choice < expert_count), choice, expert_count)
        histogram += tl.histogram(bin_index.to(tl.int32), BIN_COUNT)
    first_tile = tl.sum(tl.where(tl.arange(0, BIN_COUNT) < expert, tl.cdiv(histogram, tile_width), 0))
    tl.store(tile_metadata + 2 * tile_count, first_tile, expert == expert_count)

    assigned_count = 0
    for start in range(0, item_count, BLOCK_SIZE):
        in_bounds = start + offsets < item_count
        choice = tl.load(choices + start + offsets, in_bounds, other=-1)
        matches = in_bounds & (tl.where((choice >= 0) & (choice < expert_count), choice, expert_count) == expert)
        slot = first_tile * tile_width + assigned_count + tl.cumsum(matches.to(tl.int32)) - 1
        tl.store(slots + start + offsets, tl.where(expert < expert_count, slot, -1), matches)
        assigned_count += tl.sum(matches.to(tl.int32))

    own_tile_count = tl.where(expert < expert_count, tl.cdiv(assigned_count, tile_width), tile_count - first_tile)
    for start in range(0, own_tile_count, BLOCK_SIZE):
        tile = start + offsets
        tile_items = tl.where(expert < expert_count, tl.minimum(assigned_count - tile * tile_width, tile_width), 0)
        tl.store(tile_metadata + 2 * (first_tile + tile), expert % expert_count, tile < own_tile_count)
        tl.store(tile_metadata + 2 * (first_tile + tile) + 1, tile_items, tile < own_tile_count)


def build_dense_batch(token_count: int, tile_width: int) -> Batch:
    """Assign `token_count` tokens, in order, to tiles of `tile_width` slots."""
    tile_count = triton.cdiv(token_count, tile_width)
    return Batch(token_count, tile_width, tile_count, tile_count)


def build_routed_batch(choices: Tensor, expert_count: int, tile_width: int, gpu: DeviceProperties) -> Batch:
    """Assign items to tiles of one expert each, without synchronizing with the host.

    Args:
        choices: Integers [items]. An item with a value outside [0, expert_count) gets no slot.
        expert_count: The module's experts.
        tile_width: The slots in a tile.
        gpu: The current device.
    """
    choices = choices.contiguous()
    item_count = len(choices)
    tile_count = min(item_count, (item_count + expert_count * (tile_width - 1)) // tile_width)
    slots = torch.empty(item_count, dtype=torch.int32, device=choices.device)
    tile_metadata = torch.empty(tile_count + 1, 2, dtype=torch.int32, device=choices.device)
    launch_small_kernel(
        sort_by_expert_kernel,
        (expert_count + 1,),
        gpu if item_count <= MAX_PDL_ITEM_COUNT else replace(gpu, use_tuned_kernels=False),
        choices,
        slots,
        tile_metadata,
        item_count,
        expert_count,
        tile_count,
        tile_width,
        BIN_COUNT=max(32, triton.next_power_of_2(expert_count + 1)),
        BLOCK_SIZE=512,
    )
    # The expected number of distinct experts under uniform routing.
    active_expert_count = math.ceil(expert_count * (1 - (1 - 1 / expert_count) ** item_count))
    active_tile_count = min(tile_count, max(active_expert_count, item_count // tile_width))
    return Batch(item_count, tile_width, tile_count, active_tile_count, choices, slots, tile_metadata)
