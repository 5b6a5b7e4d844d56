"""Row and column scales that bring a matrix close to a unit Gaussian, with every weight within the codebook's range.

Leading axes index independent matrices.
"""

import torch
from torch import Tensor

from tessera.encoder.tables import TILE_RMS
from tessera.kernels.code import CELL_SIZE, Codebook
from tessera.kernels.reference import E2M1_MAX, E4M3_MAX, rotate_both_axes

# The ratio between unrotated NVFP4 row scales that still fits E4M3 when multiplied by the block scales.
ROW_SCALE_RANGE = 2**10
# The rotation spreads a weight over its cell, adding 1/64 of it to each entry. The tables end at about 4.
MAX_WEIGHT_RATIO = 16
MAX_CELL_RMS = 1.25
# Small steps let a row or a column with several outliers take more of the widening. The last leaves no excess.
CLAMP_EXPONENTS = (0.25, 0.25, 0.25, 0.25, 0.5)
# For `limit_input`. By the width of a column or a block, the input energy that widening may raise it to, as a multiple
# of the median block's.
MAX_INPUT_ENERGIES = {1: 1 / 16, CELL_SIZE: 2}
# Replaces MAX_WEIGHT_RATIO for `limit_input`, since rows are then widened alone, and 16 would widen too many.
LIMITED_INPUT_MAX_WEIGHT_RATIO = 32
# `limit_input` increases the weight error, so it is used only if it divides the INT8 input's error by more than this.
MIN_INPUT_ERROR_REDUCTION = 2


def _invert_scales(scales: Tensor) -> Tensor:
    """Return 1 / scales, or 0 for the zero scale of an all-zero row or column, which dequantizes to exactly zero."""
    return torch.where(scales.abs() > 1e-30, 1 / scales, 0)


def transform_to_tile(W: Tensor, row_scales: Tensor, column_scales: Tensor, rotated: bool) -> Tensor:
    """Divide `W` [..., R, C] by `row_scales` [..., R] and `column_scales` [..., C]. Rotate both axes if `rotated`."""
    scaled = (W * _invert_scales(row_scales)[..., None]).mul_(_invert_scales(column_scales)[..., None, :])
    return rotate_both_axes(scaled) if rotated else scaled


def _fit_rank_one_rms(squares: Tensor) -> tuple[Tensor, Tensor]:
    """Return row and column RMS whose squared outer product fits `squares`, by three Sinkhorn iterations."""
    row_count, column_count = squares.shape[-2:]
    column_variances = torch.ones_like(squares[..., :1, :])
    for _ in range(3):
        row_variances = _invert_scales(column_variances) @ squares.mT / column_count
        column_variances = _invert_scales(row_variances) @ squares / row_count
    return row_variances[..., 0, :].sqrt(), column_variances[..., 0, :].sqrt()


def _find_outlier_indices(max_excess: Tensor) -> Tensor:
    """Return the indices along the last axis at which `max_excess` exceeds 1 in any matrix."""
    return (max_excess.reshape(-1, max_excess.shape[-1]) > 1).any(0).nonzero()[:, 0]


def compute_clamp_factors(excess: Tensor, max_column_factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return row and column factors of at least 1, whose product is at least `excess` at every entry.

    Args:
        excess: [..., row_count, column_count], each magnitude divided by its limit.
        max_column_factors: [..., column_count], at least 1. The row factors cover the excess that these leave.
    """
    row_factors = torch.ones_like(excess[..., 0])
    column_factors = torch.ones_like(excess[..., 0, :])
    outlier_rows = _find_outlier_indices(excess.amax(-1))
    if len(outlier_rows):
        outlier_columns = _find_outlier_indices(excess.amax(-2))
        remaining = excess[..., outlier_rows, :][..., outlier_columns]
        for exponent in CLAMP_EXPONENTS:
            row_steps = remaining.amax(-1).clamp_min(1) ** exponent
            column_steps = remaining.amax(-2).clamp_min(1) ** exponent
            if max_column_factors is not None:
                column_steps = column_steps.minimum((max_column_factors / column_factors)[..., outlier_columns])
            remaining.div_(row_steps[..., None]).div_(column_steps[..., None, :])
            row_factors[..., outlier_rows] *= row_steps
            column_factors[..., outlier_columns] *= column_steps
        if max_column_factors is not None:
            row_factors[..., outlier_rows] *= remaining.amax(-1).clamp_min(1)
    return row_factors, column_factors


def _compute_input_energies(column_scales: Tensor, H_diagonal: Tensor, width: int) -> Tensor:
    """Return [..., C / width]: the energy of each `width` channels of the input, once `column_scales` multiply it."""
    energies: Tensor = (H_diagonal * column_scales.square()).unflatten(-1, (-1, width))
    return energies.sum(-1)


def _compute_max_column_factors(column_scales: Tensor, H_diagonal: Tensor, width: int) -> Tensor:
    """Return [..., C / width]: the factors on `column_scales` that reach MAX_INPUT_ENERGIES[width], or 1 beyond it."""
    block_energies = _compute_input_energies(column_scales, H_diagonal, CELL_SIZE)
    median_energy = block_energies.quantile(0.5, -1, keepdim=True, interpolation="lower")
    inverse_energies = _invert_scales(_compute_input_energies(column_scales, H_diagonal, width))
    return (MAX_INPUT_ENERGIES[width] * median_energy * inverse_energies).sqrt().clamp_min(1)


def _compute_cell_variances(W: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    """Return [..., R / 64, C / 64], the mean square of each cell of the scaled `W`. Rotation would not change it."""
    squares = transform_to_tile(W, row_scales, column_scales, rotated=False).square_()
    return squares.view(*W.shape[:-2], W.shape[-2] // CELL_SIZE, CELL_SIZE, -1, CELL_SIZE).mean((-3, -1))


def compute_two_sided_scales(
    W: Tensor, H_diagonal: Tensor, G_diagonal: Tensor, seed: int, limit_input: bool = False
) -> tuple[Tensor, Tensor]:
    """Return signed row scales [..., R] and column scales [..., C] for a rotated tile.

    A sensitive row or column gets a small scale, and so a small error. That amplifies the few weights that write
    massive activations. A cell with one of them would exceed the tables' range, so its row and column are widened.

    Args:
        W: float32 [..., R, C].
        H_diagonal: [..., C], of the damped H.
        G_diagonal: [..., R], of the damped G.
        seed: For the random signs.
        limit_input: Whether to widen columns only up to MAX_INPUT_ENERGIES, and rows by the remainder.
    """
    max_weight_ratio = LIMITED_INPUT_MAX_WEIGHT_RATIO if limit_input else MAX_WEIGHT_RATIO
    row_count, column_count = W.shape[-2:]
    row_rms, column_rms = _fit_rank_one_rms(W.square())
    signs = torch.randint(2, (row_count + column_count,), generator=torch.Generator().manual_seed(seed)).to(W) * 2 - 1
    row_scales = signs[:row_count] * (row_rms.square() / G_diagonal) ** 0.25
    column_scales = signs[row_count:] * (column_rms.square() / H_diagonal) ** 0.25

    # Alternate between normalizing cells and clamping weights: outliers inflate their cells' RMS, and narrowing the
    # scales of those cells exposes more outliers.
    is_converged = torch.zeros_like(row_scales[..., :1], dtype=torch.bool)
    for _ in range(3):
        row_factors, column_factors = _fit_rank_one_rms(_compute_cell_variances(W, row_scales, column_scales))
        row_scales = row_scales * row_factors.masked_fill(is_converged, 1).repeat_interleave(CELL_SIZE, -1)
        column_scales = column_scales * column_factors.masked_fill(is_converged, 1).repeat_interleave(CELL_SIZE, -1)
        row_factors, column_factors = compute_clamp_factors(
            transform_to_tile(W, row_scales, column_scales, rotated=False).abs_().div_(max_weight_ratio),
            _compute_max_column_factors(column_scales, H_diagonal, 1) if limit_input else None,
        )
        is_converged = row_factors.amax(-1, keepdim=True) == 1
        if is_converged.all():
            break
        row_scales = row_scales * row_factors
        column_scales = column_scales * column_factors

    cell_rms = _compute_cell_variances(W, row_scales, column_scales).sqrt()
    row_factors, column_factors = compute_clamp_factors(
        cell_rms / MAX_CELL_RMS,
        _compute_max_column_factors(column_scales, H_diagonal, CELL_SIZE) if limit_input else None,
    )
    row_scales = row_scales * row_factors.repeat_interleave(CELL_SIZE, -1)
    column_scales = column_scales * column_factors.repeat_interleave(CELL_SIZE, -1)
    return row_scales, column_scales


def compute_int8_scales(W: Tensor, H_diagonal: Tensor, G_diagonal: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Return the scales of `compute_two_sided_scales`, with `limit_input` for each matrix whose INT8 input needs it.

    The column scales multiply the input, and a token's largest rotated block sets the INT8 step of all its channels.
    So widening the column of a massive activation increases the error of every other channel.

    Args:
        W: float32 [..., R, C].
        H_diagonal: [..., C], of the damped H.
        G_diagonal: [..., R], of the damped G.
        seed: For the random signs.
    """
    gradient_energies = (G_diagonal[..., None, :] @ W.square())[..., 0, :]

    def estimate_input_error(scales: Tensor) -> Tensor:
        max_energy = _compute_input_energies(scales, H_diagonal, CELL_SIZE).amax(-1, keepdim=True)
        return max_energy * (gradient_energies * _invert_scales(scales.square())).sum(-1, keepdim=True)

    row_scales, column_scales = compute_two_sided_scales(W, H_diagonal, G_diagonal, seed)
    limited_rows, limited_columns = compute_two_sided_scales(W, H_diagonal, G_diagonal, seed, limit_input=True)
    is_limited = estimate_input_error(column_scales) > MIN_INPUT_ERROR_REDUCTION * estimate_input_error(limited_columns)
    return limited_rows.where(is_limited, row_scales), limited_columns.where(is_limited, column_scales)


def compute_row_scales(W: Tensor, codebook: Codebook) -> tuple[Tensor, Tensor]:
    """Return row scales [..., R], and column scales [..., C] of 1, for an unrotated tile.

    A row's scale is its RMS in `W` [..., R, C], or more if its largest weight would exceed the range of `codebook`.
    """
    max_value = max(float(abs(code.table).max()) for code in codebook.codes.values()) / TILE_RMS[codebook.grid]
    if codebook.block_scales is not None:
        max_value *= float(codebook.block_scales.max())
    row_rms = W.square().mean(-1).sqrt()
    min_scales = W.abs().amax(-1) / max_value
    if codebook.block_scales is not None:
        # Standard NVFP4 has no row scales, and only powers of two fold exactly into its block scales.
        row_rms = row_rms.log2().round().exp2()
        min_scales = min_scales.log2().ceil().exp2()
        max_scale = row_rms.maximum(min_scales).amax(-1, keepdim=True)
        min_scales = min_scales.maximum((min_scales > 0) * max_scale / ROW_SCALE_RANGE)
    return row_rms.maximum(min_scales), torch.ones_like(W[..., 0, :])


def compute_activation_global_scale(input_peaks: Tensor, column_scales: Tensor, rotated: bool) -> Tensor:
    """Return NVFP4's global scale [..., 1]: the largest power of two that keeps every calibration input in its range.

    Args:
        input_peaks: [..., C], the maximum magnitude of each input channel.
        column_scales: [..., C], which multiply the input.
        rotated: Whether the input is then rotated. If so, the lesser of two upper bounds replaces the maximum.
    """
    peaks = input_peaks * column_scales.abs()
    if rotated:
        blocks = peaks.unflatten(-1, (-1, CELL_SIZE))
        peaks = blocks.norm(dim=-1).minimum(blocks.sum(-1) / CELL_SIZE**0.5)
    max_input = peaks.amax(-1, keepdim=True)
    return torch.where(max_input > 0, (E4M3_MAX * E2M1_MAX / max_input).log2().floor().exp2(), 1)
