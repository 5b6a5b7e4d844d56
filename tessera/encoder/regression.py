"""The ridge regression behind drift correction, with its penalty and its strength chosen on held-out tokens."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tessera.kernels.code import CELL_SIZE, count_cells
from tessera.models.precision import accumulate_products, use_fast_matmul

RIDGES = 0.03, 0.3, 3.0  # each diagonal entry gains this fraction of itself, and of the mean diagonal
HELD_OUT_INTERVAL = 6  # one batch of this many is held out
MAX_ERROR_MEDIANS = 3  # caps a token's error norm, since an attention sink's can be a thousand times the median
MAX_STRENGTH = 1.0


class Correction(NamedTuple):
    """A group's drift correction.

    Attributes:
        shift: float32 [row_count, column_count] to add to the weights, or None if no correction helps.
        ridge: The entry of RIDGES that was chosen.
        strength: The factor on the regression's solution, which `shift` includes.
    """

    shift: Tensor | None
    ridge: float | None
    strength: float


NO_CORRECTION = Correction(None, None, 0.0)


class _NormalEquations:
    """The weighted sums `gram` = sum w x x^T and `cross` = sum w x e^T, for inputs x and errors e."""

    def __init__(self, input_width: int, error_width: int, device: torch.device) -> None:
        self.gram = torch.zeros(input_width, input_width, device=device)
        self.cross = torch.zeros(input_width, error_width, device=device)

    def add_batch(self, token_weights: Tensor, error: Tensor, x: Tensor) -> None:
        root_weights = token_weights.sqrt()[:, None]
        error_norms = torch.linalg.vector_norm(error, dim=1, dtype=torch.float32)
        max_norm = MAX_ERROR_MEDIANS * torch.where(token_weights > 0, error_norms, torch.nan).nanmedian()
        clip_factors = torch.where(error_norms > max_norm, max_norm / error_norms, 1)
        weighted_x = x * root_weights.to(x.dtype)
        accumulate_products(self.gram[None], weighted_x, weighted_x)
        weighted_error = error * (root_weights * clip_factors[:, None]).to(error.dtype)
        accumulate_products(self.cross[None], weighted_x, weighted_error)

    def solve_ridge(self, ridge: float) -> Tensor | None:
        """Return the coefficients [input_width, error_width], or None if the Cholesky factorization fails."""
        damped = self.gram.clone()
        diagonal = damped.diagonal()
        diagonal += ridge * (diagonal + diagonal.mean()) + 1e-30
        cholesky_factor, info = torch.linalg.cholesky_ex(damped)
        del damped, diagonal
        return None if info else torch.cholesky_solve(self.cross, cholesky_factor)


def _multiply_by_output_factor(values: Tensor, G: Tensor, row_counts: list[int]) -> Tensor:
    """Return G . values, for `values` [sum(row_counts), width] that lack the padding that G has after each member."""
    padded = torch.cat([pad(part, (0, 0, 0, -len(part) % CELL_SIZE)) for part in values.split(row_counts)])
    products = (G @ padded.view(len(G), -1, values.shape[1])).view_as(padded)
    parts = products.split([CELL_SIZE * count_cells(row_count) for row_count in row_counts])
    return torch.cat([part[:row_count] for part, row_count in zip(parts, row_counts, strict=True)])


def fit_correction(
    samples: Iterable[tuple[Tensor, Tensor, Tensor]], G: Tensor, row_counts: list[int], W: Tensor | None = None
) -> Correction:
    """Fit a ridge regression of a group's output error on its input.

    Each of RIDGES is fitted without the held-out batches, and gets the strength that minimizes sum w e^T G e on them.
    The best pair is then fitted again on all batches. With fewer than two batches the result is NO_CORRECTION.

    Args:
        samples: For each batch, the token weights w [token_count], the error e [token_count, error_width] and the
            input x [token_count, column_count].
        G: The group's `HessianFactors.G`.
        row_counts: The row count of each member.
        W: If given, e is the input's error, and the output's is W e. That is cheaper if W has more rows than columns.
    """
    equations: dict[bool, _NormalEquations] = {}  # by whether the batches are held out
    for batch_index, (token_weights, error, x) in enumerate(samples):
        is_held_out = batch_index % HELD_OUT_INTERVAL == 1
        if is_held_out not in equations:
            equations[is_held_out] = _NormalEquations(x.shape[1], error.shape[1], x.device)
        equations[is_held_out].add_batch(token_weights, error, x)
    if True not in equations:
        return NO_CORRECTION
    training = equations[False]
    held_out = equations[True]

    with use_fast_matmul():
        input_metric = None if W is None else W.T @ _multiply_by_output_factor(W, G, row_counts)
    best = NO_CORRECTION
    best_reduction = 0.0
    for ridge in RIDGES:
        if (solution := training.solve_ridge(ridge)) is None:
            continue
        # At strength s, the held-out loss decreases by 2 s linear_term - s^2 quadratic_term.
        with use_fast_matmul():
            if input_metric is None:
                weighted_solution = _multiply_by_output_factor(solution.T, G, row_counts).T
            else:
                weighted_solution = solution @ input_metric
            linear_term, quadratic_term = (
                (weighted_solution * moment).sum(dtype=torch.float64).item()
                for moment in (held_out.cross, held_out.gram @ solution)
            )
        strength = min(max(linear_term / quadratic_term, 0), MAX_STRENGTH) if quadratic_term > 0 else 0
        reduction = strength * (2 * linear_term - strength * quadratic_term)
        if reduction > best_reduction:
            best = Correction(None, ridge, strength)
            best_reduction = reduction

    training.gram += held_out.gram
    training.cross += held_out.cross
    del held_out, equations
    if best.ridge is None or (solution := training.solve_ridge(best.ridge)) is None:
        return NO_CORRECTION
    return best._replace(shift=best.strength * (solution.T if W is None else W @ solution.T))
