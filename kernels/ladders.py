"""The resident form of a ladder. Each stage has its own scales, so the single tile is their dequantized sum, W."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tessera.kernels.code import CELL_SIZE, Codebook, count_cells
from tessera.kernels.stack import PackedWeights, pad_bias, validate_member_shapes
from tessera.kernels.weights import QuantizedWeight, dequantize_into


def pack_resident_ladders(
    experts: Sequence[Sequence[QuantizedWeight]], device: torch.device, bias: Tensor | None
) -> PackedWeights:
    """Dequantize a module's ladders on `device` into one unrotated bfloat16 tile, with scales of 1.

    Args:
        experts: The members of each expert. A dense module is one expert.
        bias: [sum of an expert's member rows].

    Raises:
        ValueError: The ladders differ in shape.
    """
    validate_member_shapes([[(member.rows, member.columns) for member in members] for members in experts])
    expert_count = len(experts)
    member_rows = tuple(member.rows for member in experts[0])
    column_count = experts[0][0].columns
    padded_member_rows = [CELL_SIZE * count_cells(row_count) for row_count in member_rows]
    padded_rows = sum(padded_member_rows)
    padded_columns = CELL_SIZE * count_cells(column_count)

    tile = torch.zeros(expert_count * padded_rows, padded_columns, dtype=torch.bfloat16, device=device)
    ladders = (member for members in experts for member in members)
    for destination, ladder in zip(tile.split(padded_member_rows * expert_count), ladders, strict=True):
        dequantize_into(destination[: ladder.rows, :column_count], ladder.to(device))
    return PackedWeights(
        codebook=Codebook("bf16", {}, rotated=False),
        member_rows=member_rows,
        columns=column_count,
        weights=tile,
        row_scales=tile.new_ones(expert_count, padded_rows),
        column_scales=tile.new_ones(expert_count, padded_columns),
        bias=pad_bias(bias, member_rows, device),
    )
