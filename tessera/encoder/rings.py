"""Trellis-quantize 16 x 16 blocks. On the E2M1 grid, also choose a block scale for each of their rows."""

from functools import cache

import torch
from torch import Tensor

from tessera.kernels.code import Codebook
from tessera.kernels.reference import from_ring_order, round_to_e2m1, to_ring_order
from tessera.kernels.viterbi.search import search_trellis


@cache
def _get_scale_table(codebook: Codebook, device: torch.device) -> Tensor:
    return torch.from_numpy(codebook.block_scales).to(device)


def _choose_initial_scales(targets: Tensor, rates: Tensor, scale_table: Tensor) -> Tensor:
    """Return [ring_count, 16]: the scale that minimizes rounding error plus the trellis's added noise below 4 bits."""
    candidates = scale_table.view(-1, 1, 1, 1)
    trellis_noise = 2 * (2.0 ** -rates.float() - 2.0**-8)[:, None] * scale_table.view(-1, 1, 1).square()
    rounding_errors = (round_to_e2m1(targets / candidates) * candidates - targets).square().mean(-1)
    return scale_table[(rounding_errors + trellis_noise).argmin(0)]


def quantize_rings(targets: Tensor, rates: Tensor, codebook: Codebook) -> tuple[Tensor, Tensor, Tensor | None]:
    """Quantize independent rings with `codebook`.

    Args:
        targets: float32 [ring_count, 16, 16].
        rates: uint8 [ring_count].

    Returns:
        The int16 [ring_count, 256] fields of `search_trellis`; the float32 [ring_count, 16, 16] decoded values, with
        block scales applied; and int64 [ring_count, 16] scale indices on the E2M1 grid, or else None.
    """
    if codebook.block_scales is None:
        fields, values = search_trellis(to_ring_order(targets), rates, codebook)
        return fields, from_ring_order(values), None

    scale_table = _get_scale_table(codebook, targets.device)
    scales = _choose_initial_scales(targets, rates, scale_table)
    fields, values = search_trellis(to_ring_order(targets / scales[..., None]), rates, codebook, scales.square())
    # Refit each scale by least squares, and round it to the table. A second search would gain only 0.1%.
    values = from_ring_order(values)
    fitted_scales = (values * targets).sum(-1) / values.square().sum(-1).clamp_min(1e-9)
    scale_indices = (fitted_scales[..., None] - scale_table).abs().argmin(-1)
    return fields, values * scale_table[scale_indices, None], scale_indices
