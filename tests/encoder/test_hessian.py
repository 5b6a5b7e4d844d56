"""Storing Hessian factors."""

from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file

from support.encoder_inputs import build_group, sample_correlated
from tessera.encoder.hessian import HessianAccumulator, HessianFactors

CPU = torch.device("cpu")


def test_saved_factors_load_with_an_error_far_below_the_damping(tmp_path):
    accumulator = HessianAccumulator([100, 256], 190, 3, CPU)
    x = sample_correlated(300, 190) * torch.logspace(-4, 4, 190)
    accumulator.add_batch(x, [torch.randn(300, 100), sample_correlated(300, 256)])
    hessian = accumulator.compute_factors(300)
    with ThreadPoolExecutor() as executor:
        hessian.save(tmp_path / "hessian", executor).result()
    loaded = HessianFactors.load(tmp_path / "hessian", CPU)
    for expected, actual in ((hessian.H, loaded.H), (hessian.G, loaded.G)):
        roots = expected.diagonal(dim1=-2, dim2=-1).sqrt()
        assert ((expected - actual).abs() <= 2e-5 * roots[..., None] * roots[..., None, :]).all()


def test_saved_file_has_the_stored_keys(tmp_path):
    _, hessian = build_group()
    with ThreadPoolExecutor() as executor:
        hessian.save(tmp_path / "hessian", executor).result()
    assert set(load_file(tmp_path / "hessian")) == {"H_roots", "H", "G_roots", "G", "peaks", "token_weights"}
