"""Drift correction's ridge regression, and its validation on held-out batches."""

import torch

from tessera.encoder.regression import NO_CORRECTION, fit_correction
from tessera.kernels.code import count_cells


def fit_batches(errors, x, W=None):
    """Fit `errors` on `x`, both [batch_count, token_count, width], with equal token weights and an identity G."""
    row_count = errors.shape[-1] if W is None else len(W)
    G = torch.eye(64).expand(count_cells(row_count), 64, 64)
    return fit_correction(zip(torch.ones(x.shape[:2]), errors, x, strict=True), G, [row_count], W)


def test_linear_error_of_the_output_or_of_the_input_is_recovered():
    x = torch.randn(12, 256, 48)
    slope = torch.randn(48, 48)
    W = torch.randn(100, 48)
    from_output_error = fit_batches(x @ slope.T @ W.T, x)
    from_input_error = fit_batches(x @ slope.T, x, W)
    for correction in (from_output_error, from_input_error):
        assert correction.strength == 1
        assert (correction.shift - W @ slope).norm() < 0.1 * (W @ slope).norm()


def test_noise_is_not_overfitted():
    x = torch.randn(6, 64, 128)
    noise = torch.randn(6, 64, 64)
    correction = fit_batches(noise, x)
    unseen_x = torch.randn(4096, 128)
    assert correction.shift is None or (unseen_x @ correction.shift.T).square().mean() < 0.005


def test_no_correction_if_the_held_out_batch_is_missing_or_contradicts_the_fit():
    x = torch.randn(6, 256, 32)
    errors = x @ torch.randn(32, 64)
    assert fit_batches(errors[:1], x[:1]) == NO_CORRECTION
    errors[1] *= -1
    assert fit_batches(errors, x) == NO_CORRECTION
