"""Synthetic inputs for the encoder's tests. They use torch's global generator, which tests/encoder seeds."""

import torch

from tessera.encoder.encode import encode_groups
from tessera.encoder.groups import Group
from tessera.encoder.hessian import HessianAccumulator
from tessera.encoder.recipe import build_recipe
from tessera.format.rungs import Rung

QUICK_RECIPE = build_recipe("quick")


def compute_relative_squared_error(actual, expected):
    """Return |actual - expected|^2 / |expected|^2."""
    return ((actual - expected).square().sum() / expected.square().sum()).item()


def sample_correlated(token_count, width):
    """Return Gaussian [token_count, width], whose covariance has random eigenvectors and a condition number of 1000."""
    independent = torch.randn(token_count, width) * torch.logspace(0, -1.5, width)
    return independent @ torch.linalg.qr(torch.randn(width, width))[0]


def build_group(row_count=128, column_count=256, outlier=None):
    """Return a weight and its Hessian factors. An `outlier` value goes at [5, 9], in a sensitive row and column."""
    weight = torch.randn(row_count, column_count)
    x = torch.randn(2048, column_count)
    g = torch.randn(2048, row_count)
    if outlier:
        weight[5, 9] = outlier
        x[:, 9] *= 100
        g[:, 5] *= 100
    accumulator = HessianAccumulator([row_count], column_count, 1, torch.device("cpu"))
    accumulator.add_batch(x, [g])
    return weight, accumulator.compute_factors(len(x))


def encode_unit(weight, hessian, rung_spec="bf16@4", recipe=QUICK_RECIPE):
    """Encode `weight` as the unit layers.3.down_proj. A `rung_spec` with commas is a ladder."""
    rung = Rung.parse_ladder(rung_spec) if "," in rung_spec else Rung.parse(rung_spec, recipe.name)
    return encode_groups([Group([weight], hessian, ["layers.3.down_proj"])], [rung], recipe, "00" * 32)[0]
