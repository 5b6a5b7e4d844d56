"""Block LDLQ on both axes: quantize tiles ring by ring, with each target compensating for the errors before it."""

import torch
from torch import Tensor

from tessera.encoder.rings import quantize_rings
from tessera.kernels.code import CELL_RINGS, CELL_SIZE, RING_SIZE, RING_WEIGHTS, Codebook

RINGS_PER_SIDE = CELL_SIZE // RING_SIZE  # of a cell


def predict_target_rms(U_H: Tensor, U_G: Tensor, distortions: Tensor) -> Tensor:
    """Return [B, C / 64]: the RMS of each column block's targets after error feedback, for tiles of unit variance.

    Args:
        U_H: [B, C, C].
        U_G: [B, stripe_count, stripe_rows, stripe_rows].
        distortions: [B, R / 64, C / 64], the mean squared error of each cell.
    """
    batch_size, row_block_count, column_block_count = distortions.shape
    # The error variance that each row block passes on in total, and that each column block passes to each other.
    row_gains = U_G.square().sum(3).view(batch_size, 1, row_block_count, CELL_SIZE).mean(3)
    column_gains = U_H.square().view(batch_size, column_block_count, CELL_SIZE, -1, CELL_SIZE).sum(2).mean(3)
    feedback_variances = ((row_gains @ distortions @ column_gains)[:, 0] - distortions.sum(1)) / row_block_count
    return (1 + feedback_variances).sqrt()


def quantize_tiles_ldlq(
    tiles: Tensor, U_H: Tensor, U_G: Tensor, rates: Tensor, codebook: Codebook
) -> tuple[Tensor, Tensor, Tensor]:
    """Sweep over each tile, quantizing each ring toward its block of tile + U_G^T E U_H, where E is the error so far.

    Tiles and their stripes are independent, and so are the rings on one anti-diagonal of a stripe. Each iteration
    therefore searches one anti-diagonal of every stripe in a single launch.

    Args:
        tiles: float32 [B, R, C], scaled and rotated.
        U_H: [B, C, C], unit upper triangular in blocks of 16.
        U_G: [B, stripes_per_tile, stripe_rows, stripe_rows], likewise.
        rates: uint8 [B, R / 64, C / 64].

    Returns:
        int16 [B * cell_count, 16, 256] fields for `pack_cells`; E, the float32 [B, R, C] tiles minus their decoded
        values; and uint8 [B, R, C / 16] scale indices, which are zero unless `codebook` has block scales.
    """
    batch_size, stripes_per_tile, stripe_rows, _ = U_G.shape
    stripe_count = batch_size * stripes_per_tile
    # The size of a stripe, in rings.
    ring_rows = stripe_rows // RING_SIZE
    ring_columns = tiles.shape[2] // RING_SIZE

    # Ring (i, j) of stripe s is [i, s, :, j, :] in `source` and E. Along an anti-diagonal, j decreases as i increases.
    # So H_panels and EU, whose first axis is j, store it in reverse, which makes each anti-diagonal one slice.
    source = tiles.view(stripe_count, ring_rows, RING_SIZE, ring_columns, RING_SIZE).transpose(0, 1)
    ring_rates = rates.repeat_interleave(RINGS_PER_SIDE, 1).repeat_interleave(RINGS_PER_SIDE, 2)
    ring_rates = ring_rates.view(stripe_count, ring_rows, ring_columns)
    H_panels = U_H.view(batch_size, -1, ring_columns, RING_SIZE).permute(2, 0, 1, 3).flip(0).contiguous()
    G_panels = U_G.view(stripe_count, stripe_rows, ring_rows, RING_SIZE).permute(2, 0, 3, 1).contiguous()
    E = tiles.new_zeros(ring_rows, stripe_count, RING_SIZE, ring_columns, RING_SIZE)
    EU = tiles.new_zeros(ring_columns, stripe_count, ring_rows, RING_SIZE, RING_SIZE)  # E U_H, for quantized rings
    E_rows = E.view(ring_rows, batch_size, stripes_per_tile * RING_SIZE, -1)
    EU_columns = EU.view(ring_columns, stripe_count, stripe_rows, RING_SIZE)
    fields = tiles.new_empty(ring_rows, stripe_count, ring_columns, RING_WEIGHTS, dtype=torch.int16)
    scale_indices = tiles.new_zeros(ring_rows, stripe_count, RING_SIZE, ring_columns, dtype=torch.uint8)

    for diagonal in range(ring_rows + ring_columns - 1):
        start = max(0, diagonal - ring_columns + 1)
        stop = min(ring_rows, diagonal + 1)
        i = torch.arange(start, stop, device=tiles.device)
        j = diagonal - i
        i_slice = slice(start, stop)
        reversed_j_slice = slice(ring_columns - 1 - diagonal + start, ring_columns - 1 - diagonal + stop)
        # Only these first columns and rows can hold errors that feed into this anti-diagonal.
        column_count = (diagonal - start) * RING_SIZE
        row_count = (stop - 1) * RING_SIZE

        feedback_from_left = E_rows[i_slice, :, :, :column_count] @ H_panels[reversed_j_slice, :, :column_count]
        feedback_from_left = feedback_from_left.view(-1, stripe_count, RING_SIZE, RING_SIZE)
        feedback_from_above = G_panels[i_slice, :, :, :row_count] @ EU_columns[reversed_j_slice, :, :row_count]
        original = source[i, :, :, j]
        targets = (original + feedback_from_left + feedback_from_above).flatten(0, 1)

        new_fields, decoded, new_scale_indices = quantize_rings(targets, ring_rates[:, i, j].T.flatten(), codebook)
        if new_scale_indices is not None:
            scale_indices[i, :, :, j] = new_scale_indices.view(-1, stripe_count, RING_SIZE).byte()
        error = original - decoded.view(original.shape)
        E[i, :, :, j] = error
        EU[ring_columns - 1 - j, :, i] = error + feedback_from_left
        fields[i, :, j] = new_fields.view(-1, stripe_count, RING_WEIGHTS)

    cell_shape = -1, RINGS_PER_SIDE, ring_columns // RINGS_PER_SIDE, RINGS_PER_SIDE, RING_WEIGHTS
    fields_by_cell = fields.transpose(0, 1).reshape(cell_shape).transpose(1, 2)
    return (
        fields_by_cell.reshape(-1, CELL_RINGS, RING_WEIGHTS),
        E.transpose(0, 1).reshape(tiles.shape),
        scale_indices.transpose(0, 1).reshape(batch_size, -1, ring_columns),
    )
