"""The encoder's identity: a digest of the recipe, and of this code's output for a fixed small matrix."""

from dataclasses import replace
from functools import cache

import torch

from tessera.encoder.encode import encode_groups
from tessera.encoder.groups import Group
from tessera.encoder.hessian import HessianAccumulator
from tessera.encoder.recipe import Recipe
from tessera.encoder.regression import fit_correction
from tessera.encoder.statistics import sample_label_gradient
from tessera.format.digests import digest_bytes, digest_json
from tessera.format.rungs import FAMILIES, Rung
from tessera.format.unit import serialize_unit

ROW_COUNT = 120
COLUMN_COUNT = 100
TOKEN_COUNT = 256
BATCH_COUNT = 4
Q256_RATES = (544, 928, 1664, 2048)  # in 1/256 bit per weight
LADDER = "1,2.5,4.5"
PLACEHOLDER_IDENTITY = "00" * 32


@cache
def compute_encoder_identity(recipe: Recipe, device: torch.device) -> str:
    """Return a digest of `recipe`, without its seed, and of the units that it produces on `device` in each family.

    Any change to the Hessians, scales, rates, tables, search or drift correction that alters a byte changes it.
    """
    recipe = replace(recipe, seed=0)
    generator = torch.Generator().manual_seed(0)
    channel_scales = torch.logspace(-1, 1, COLUMN_COUNT)
    channel_scales[9] = 100  # a massive activation
    x, noise = (torch.randn(2, TOKEN_COUNT, COLUMN_COUNT, generator=generator) * channel_scales).to(device)
    weight = torch.randn(ROW_COUNT, COLUMN_COUNT, generator=generator).to(device) / 40
    weight[3, 5] = 50  # an outlier, which exercises the scale clamp
    weight[7, 9] = 4  # another, on the massive activation, which exercises `compute_int8_scales`

    gradient = sample_label_gradient(x @ weight.T, torch.ones(TOKEN_COUNT, device=device), generator)
    accumulator = HessianAccumulator([ROW_COUNT], COLUMN_COUNT, recipe.stripe_cells, device)
    accumulator.add_batch(x, [gradient])
    hessian = accumulator.compute_factors(TOKEN_COUNT)
    output_error = (x + noise) @ weight.T / 10
    samples = zip(*(tensor.chunk(BATCH_COUNT) for tensor in (hessian.token_weights, output_error, x)), strict=True)
    shift = fit_correction(samples, hessian.G, [ROW_COUNT]).shift if recipe.drift else None

    families = [family.with_recipe(recipe.name) for family in FAMILIES.values()]
    rungs = [Rung(family, q256) for family in families for q256 in Q256_RATES if q256 in family.q256_range]
    if recipe.name == "default":
        rungs.append(Rung.parse_ladder(LADDER))
    group = Group([weight], hessian, shift=shift)
    units = [encode_groups([group], [rung], recipe, PLACEHOLDER_IDENTITY)[0].unit for rung in rungs]
    return digest_json({"recipe": recipe.to_dict(), "outputs": [digest_bytes(serialize_unit(unit)) for unit in units]})
