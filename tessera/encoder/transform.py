"""Prepare matrices for LDLQ: damp their Hessian factors, apply incoherence processing, and factor them as U D U^T."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tessera.encoder.hessian import HessianFactors
from tessera.encoder.scales import compute_int8_scales, compute_row_scales, compute_two_sided_scales
from tessera.encoder.tables import TILE_RMS
from tessera.kernels.code import CELL_SIZE, RING_SIZE, Codebook
from tessera.kernels.reference import rotate_both_axes

# By recipe and factor, what is added to each diagonal entry: a fraction of the mean diagonal, and a fraction of the
# entry itself. Receipts record these.
DAMPING = {"default": {"H": (0.01, 0.03), "G": (0.01, 0.30)}, "plain": {"H": (0.05, 0.05), "G": (0.01, 0.30)}}
MIN_UNBATCHED_CHOLESKY_SIZE = 4096  # from this size, cuSOLVER's batched factorization is 3.5 times as slow as a loop


@dataclass(frozen=True)
class IncoherenceTransform:
    """The scales that make each matrix's tile close to a Gaussian of TILE_RMS, and its Hessian factors as U D U^T.

    W = diag(row_scales) . Had . tile . Had . diag(column_scales).

    Attributes:
        row_scales: [B, R].
        column_scales: [B, C].
        U_H: [B, C, C], unit upper triangular in blocks of 16.
        U_G: [B, stripe_count, stripe_rows, stripe_rows], likewise.
        cell_costs: [B, R / 64, C / 64], each cell's KL per unit of mean squared error in the tile, over TILE_RMS^2.
        input_costs: [B, R / 64], each row block's KL per unit of relative squared error in the input.
    """

    row_scales: Tensor
    column_scales: Tensor
    U_H: Tensor
    U_G: Tensor
    cell_costs: Tensor
    input_costs: Tensor


def _get_diagonal(blocks: Tensor) -> Tensor:
    return blocks.diagonal(dim1=-2, dim2=-1)


def _split_into_cells(values: Tensor) -> Tensor:
    """Reshape `values` [B, ...], which has an entry for each channel, to [B, channel_count / 64, 64]."""
    return values.reshape(len(values), -1, CELL_SIZE)


def _damp_blocks(blocks: Tensor, mean_fraction: float, entry_fraction: float) -> Tensor:
    """Divide `blocks` [B, block_count, size, size] by their mean diagonal and damp them in place. Return that mean."""
    mean = _get_diagonal(blocks).mean((1, 2)).clamp_min(1e-30)
    _get_diagonal(blocks.div_(mean[:, None, None, None])).mul_(1 + entry_fraction).add_(mean_fraction)
    return mean


def _damp_hessians(
    hessians: Sequence[HessianFactors], rotated: bool, damping_factor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return normalized, damped stacks of H [B, 1, C, C] and G, and the float64 KL per unit of tr(G E H E^T), [B]."""
    damping = DAMPING["default" if rotated else "plain"]
    H = torch.stack([hessian.H[None] for hessian in hessians])
    if rotated:
        G = torch.stack([hessian.G for hessian in hessians])
    else:  # feedback between unrotated rows of very different norms would push targets out of the table's range
        G = torch.diag_embed(_split_into_cells(torch.stack([_get_diagonal(hessian.G) for hessian in hessians])))
    H_mean = _damp_blocks(H, *(damping_factor * fraction for fraction in damping["H"]))
    G_mean = _damp_blocks(G, *(damping_factor * fraction for fraction in damping["G"]))
    return H, G, H_mean.double() * G_mean / 2


def _factor_cholesky(matrices: Tensor) -> Tensor:
    """Return the lower Cholesky factors of `matrices` [count, size, size]."""
    if len(matrices) > 1 and matrices.shape[1] >= MIN_UNBATCHED_CHOLESKY_SIZE:
        return torch.stack([torch.linalg.cholesky(matrix) for matrix in matrices])
    factors: Tensor = torch.linalg.cholesky(matrices)
    return factors


def _factor_block_ldl(blocks: Tensor, scales: Tensor, rotated: bool) -> tuple[Tensor, Tensor]:
    """Transform one Hessian factor to the tile's basis, and factor it as U D U^T in blocks of 16.

    Args:
        blocks: [B, block_count, size, size]. Scaled in place.
        scales: [B, block_count * size].
        rotated: Whether to rotate after scaling.

    Returns:
        U, in the shape of `blocks`, and the mean diagonal of D over each 64 channels.
    """
    batch_size, block_count, size, _ = blocks.shape
    scales = scales.view(batch_size, block_count, size)
    scaled = blocks.mul_(scales[..., None]).mul_(scales[..., None, :]).flatten(0, 1)
    # Padding and all-zero channels have a scale of zero, which would make the blocks singular.
    diagonal = _split_into_cells(_get_diagonal(blocks))
    floor = 0.01 * diagonal.mean(2, keepdim=True) + (1e-8 * diagonal.mean((1, 2), keepdim=True) + 1e-30)
    _get_diagonal(scaled).copy_(diagonal.maximum(floor).view(-1, size))

    # Cholesky in reversed order gives upper . upper^T. Dividing each panel by its diagonal block leaves U.
    upper = _factor_cholesky((rotate_both_axes(scaled) if rotated else scaled).flip(1, 2)).flip(1, 2)
    panel_count = size // RING_SIZE
    panels = upper.view(-1, size, panel_count, RING_SIZE).transpose(1, 2)
    diagonal_blocks = panels.reshape(-1, panel_count, panel_count, RING_SIZE, RING_SIZE)
    diagonal_blocks = diagonal_blocks.diagonal(dim1=1, dim2=2).movedim(-1, 1)
    identity = torch.eye(RING_SIZE, device=blocks.device)
    U = panels @ torch.linalg.solve_triangular(diagonal_blocks, identity, upper=True)
    pivots = diagonal_blocks.square().sum(-1).reshape(batch_size, -1, CELL_SIZE).mean(2)
    return U.transpose(1, 2).reshape(blocks.shape), pivots


def _find_max_magnitudes(matrices: Tensor) -> Tensor:
    """Return [B] for `matrices` [B, R, C]. Normalizing by it keeps squares within float32's range."""
    return matrices.abs().amax((1, 2)).clamp_min(1e-30)


def compute_incoherence_transform(
    W: Tensor, hessians: Sequence[HessianFactors], codebook: Codebook, seed: int, damping_factor: float = 1
) -> IncoherenceTransform:
    """Damp `hessians`, choose the scales of `W`, and factor the transformed H and G.

    Args:
        W: float32 [B, R, C].
        hessians: One for each of the B matrices.
        codebook: Determines the tile's RMS, whether it is rotated, and the limits on its scales.
        seed: For the random signs of the scales.
        damping_factor: Multiplies DAMPING.

    Raises:
        torch.linalg.LinAlgError: A damped factor is not positive definite.
    """
    H, G, kl_scales = _damp_hessians(hessians, codebook.rotated, damping_factor)

    max_magnitudes = _find_max_magnitudes(W)
    if codebook.rotated:
        compute_scales = compute_int8_scales if codebook.grid == "int8" else compute_two_sided_scales
        row_scales, column_scales = compute_scales(
            W / max_magnitudes[:, None, None], _get_diagonal(H).flatten(1), _get_diagonal(G).flatten(1), seed
        )
    else:
        row_scales, column_scales = compute_row_scales(W / max_magnitudes[:, None, None], codebook)

    U_H, column_pivots = _factor_block_ldl(H, column_scales, codebook.rotated)
    U_G, row_pivots = _factor_block_ldl(G, row_scales, codebook.rotated)

    cost_scales = (max_magnitudes.double() ** 2 * kl_scales)[:, None]
    input_costs = _split_into_cells(_get_diagonal(G)).sum(2) * _get_diagonal(H).sum(2) * cost_scales
    cell_costs = (row_pivots[:, :, None] * column_pivots[:, None]).double() * cost_scales[:, None] * CELL_SIZE**2
    row_scales = row_scales * max_magnitudes[:, None] / TILE_RMS[codebook.grid]
    return IncoherenceTransform(row_scales, column_scales, U_H[:, 0], U_G, cell_costs, input_costs)


def compute_weighted_errors(
    error: Tensor, hessians: Sequence[HessianFactors], rotated: bool, damping_factor: float
) -> Tensor:
    """Return float64 [B, R / 64]: each row block's term of tr(G E H E^T) / 2, with H and G damped.

    It uses neither the scales nor the LDL factors, so it also detects a bug in those.

    Args:
        error: E, float32 [B, R, C], the error of the dequantized weights.
        hessians: One for each of the B matrices.
        rotated: Selects the recipe's entry in DAMPING.
        damping_factor: Multiplies DAMPING.
    """
    H, G, kl_scales = _damp_hessians(hessians, rotated, damping_factor)
    max_magnitudes = _find_max_magnitudes(error)
    E = error / max_magnitudes[:, None, None]
    products = (G @ E.view(*G.shape[:3], -1)).view_as(E).mul_(E @ H[:, 0])
    block_sums = products.view(len(E), E.shape[1] // CELL_SIZE, -1).sum(2)
    return block_sums.double() * (max_magnitudes.double() ** 2 * kl_scales)[:, None]
