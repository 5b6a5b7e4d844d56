"""Pack the quantized tiles of a batch into a unit for each member."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tessera.encoder.codebook import codebook
from tessera.encoder.groups import Group, list_member_weights, split_by_member
from tessera.format.codebooks import digest_codebook, serialize_codebook
from tessera.format.rungs import Rung
from tessera.format.unit import Unit
from tessera.kernels.code import CELL_WORDS
from tessera.kernels.reference import pack_nibbles
from tessera.kernels.viterbi.search import pack_cells


@dataclass(frozen=True)
class QuantizedTiles:
    """A batch's stored values. `quantize_tiles_ldlq` and `IncoherenceTransform` document their shapes."""

    rates: Tensor
    fields: Tensor
    row_scales: Tensor
    column_scales: Tensor
    scale_indices: Tensor


def _serialize_scales(scales: Tensor) -> Tensor:
    """Return the bfloat16 bit patterns of `scales` as int16 on the CPU, with negative zero stored as zero."""
    return torch.where(scales == 0, 0, scales).bfloat16().view(torch.int16).cpu()


def pack_units(
    tiles: QuantizedTiles, groups: Sequence[Group], rungs: Sequence[Rung], state_bits: int, identity: str
) -> list[Unit]:
    """Return a unit for each member of `groups`, whose stored values are `tiles`.

    Args:
        rungs: One for each member, all of one family.
        state_bits: Selects the codebook.
        identity: The encoder's identity, which each unit records.
    """
    family = rungs[0].family
    family_codebook = codebook(family, state_bits)
    codebook_digest = digest_codebook(family, serialize_codebook(family, family_codebook))
    rates = split_by_member(tiles.rates.cpu(), groups)
    row_scales = split_by_member(_serialize_scales(tiles.row_scales), groups)
    # The columns of an unrotated unit all have the same scale.
    column_scales = _serialize_scales(tiles.column_scales if family.rotated else tiles.column_scales[:, :1])
    words = pack_cells(tiles.fields, tiles.rates, family_codebook).cpu()
    bodies = words.split([CELL_WORDS * int(member_rates.sum()) for member_rates in rates])
    scale_indices = split_by_member(pack_nibbles(tiles.scale_indices).cpu(), groups) if family.grid == "e2m1" else None

    units = []
    for index, (weight, rung) in enumerate(zip(list_member_weights(groups), rungs, strict=True)):
        row_count, column_count = weight.shape
        planes = (
            rates[index].flatten().numpy(),
            row_scales[index].numpy(),
            column_scales[index // len(groups[0].weights)].numpy(),
            bodies[index].numpy(),
            None if scale_indices is None else scale_indices[index].flatten().numpy(),
        )
        units.append(Unit(rung, row_count, column_count, identity, codebook_digest, *planes))
    return units
