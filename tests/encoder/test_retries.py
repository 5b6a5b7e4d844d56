"""The encoder's self-check and its retries."""

from dataclasses import replace

import pytest
import torch

from support.encoder_inputs import QUICK_RECIPE, build_group, encode_unit
from tessera.encoder import encode
from tessera.encoder.groups import Group
from tessera.encoder.retries import EncodedUnit
from tessera.encoder.sensitivity import compute_sensitivities
from tessera.errors import CheckError
from tessera.format.rungs import BF16


def shrink_scales(monkeypatch, factor):
    """Multiply the scales by `factor`, so that the tile exceeds the tables' range and the self-check must detect it."""
    predict_target_rms = encode.predict_target_rms
    monkeypatch.setattr(encode, "predict_target_rms", lambda *arguments: factor * predict_target_rms(*arguments))


def test_clipped_unit_is_retried_with_wider_scales(monkeypatch):
    weight, hessian = build_group()
    expected = encode_unit(weight, hessian)
    shrink_scales(monkeypatch, 0.5)
    retried = encode_unit(weight, hessian)
    assert retried.attempts > 1
    assert retried.relative_error < 4 * expected.relative_error


def test_unit_that_fails_every_attempt_is_rejected_by_name(monkeypatch):
    shrink_scales(monkeypatch, 0.05)
    with pytest.raises(CheckError, match=r"layers\.3\.down_proj: its Hessian-weighted error is .* predicted"):
        encode_unit(*build_group())


def test_failed_factorization_is_retried_with_more_damping_and_then_rejected_by_name():
    weight, hessian = build_group()

    def build_indefinite_hessian(negative_eigenvalue):
        H = torch.eye(256)
        H[0, 1] = H[1, 0] = 1 - negative_eigenvalue
        return replace(hessian, H=H)

    assert encode_unit(weight, build_indefinite_hessian(-0.1)).attempts == 2
    (sensitivity,) = compute_sensitivities([Group([weight], build_indefinite_hessian(-0.1))], BF16, QUICK_RECIPE)
    assert sensitivity.cell_costs.min() > 0
    with pytest.raises(CheckError, match=r"layers\.3\.down_proj: the Cholesky factorization"):
        encode_unit(weight, build_indefinite_hessian(-100))


def test_to_dict_has_the_stored_keys():
    assert EncodedUnit(encode_unit(*build_group()).unit, 0.1, 0.2, 0.3, 0.4, 2).to_dict() == {
        "predicted_kl": 0.1,
        "relative_error": 0.2,
        "weighted_error": 0.3,
        "predicted_weighted_error": 0.4,
        "attempts": 2,
    }
