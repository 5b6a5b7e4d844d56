"""What the encoder's identity depends on."""

from dataclasses import replace

import torch

from tessera.encoder import scales, transform
from tessera.encoder.identity import compute_encoder_identity
from tessera.encoder.recipe import build_recipe

CPU = torch.device("cpu")


def test_identity_depends_on_effort_and_output_but_not_on_seed(monkeypatch):
    compute_uncached_identity = compute_encoder_identity.__wrapped__
    recipe = build_recipe("quick")
    identity = compute_encoder_identity(recipe, CPU)
    assert identity == compute_uncached_identity(replace(recipe, seed=5), CPU)
    assert identity != compute_encoder_identity(build_recipe("best"), CPU)
    monkeypatch.setitem(transform.DAMPING["default"], "H", (0.011, 0.03))
    assert identity != compute_uncached_identity(recipe, CPU)


def test_identity_depends_on_int8_scales(monkeypatch):
    recipe = build_recipe("quick")
    identity = compute_encoder_identity(recipe, CPU)
    monkeypatch.setattr(scales, "LIMITED_INPUT_MAX_WEIGHT_RATIO", 31)
    assert identity != compute_encoder_identity.__wrapped__(recipe, CPU)
