"""Random units in Tessera's format. Any bits are a valid body, so no encoder is needed."""

from dataclasses import fields, replace
from itertools import accumulate

import numpy as np
from hypothesis import strategies as st

from tessera.encoder.codebook import get_distortions
from tessera.encoder.rates import RateDistortionCurve
from tessera.format.rungs import BF16, FAMILIES, PLAIN_FAMILIES, Rung
from tessera.format.slices import slice_unit
from tessera.format.unit import CELL_SCALE_INDEX_BYTES, Unit, serialize_unit
from tessera.kernels.code import CELL_SIZE, CELL_WORDS, count_cells

STATE_BITS = 8
SEAL = "ef" * 32
LADDER = Rung.parse_ladder("1,2,3.5")
RUNGS = st.sampled_from([*FAMILIES.values(), *PLAIN_FAMILIES.values()]).flatmap(
    lambda family: st.sampled_from(family.q256_range).map(lambda q256: Rung(family, q256))
)
LADDERS = st.lists(st.integers(256, 1300), min_size=2, max_size=3).map(
    lambda stage_rates: Rung(BF16, sum(stage_rates), tuple(accumulate(stage_rates)))
)


def make_random_unit(rung, rows, columns):
    """Return a valid `rows` x `columns` unit at `rung`. The same arguments give the same unit."""
    if rung.ladder:
        first_stage, *residual_stages = (make_random_unit(stage, rows, columns) for stage in rung.stages)
        return replace(first_stage, rung=rung, residual_stages=tuple(residual_stages))
    rng = np.random.default_rng(rung.q256)
    rate_sum = rung.compute_rate_sum(rows, columns)
    sensitivities = rng.lognormal(0, 2, count_cells(rows) * count_cells(columns))
    rates, _ = RateDistortionCurve(sensitivities, get_distortions(rung.family, STATE_BITS)).allocate_rates(rate_sum)
    row_scales, column_scales = (
        np.pad(rng.integers(0x3000, 0x4000, count, np.int16), (0, -count % CELL_SIZE)) for count in (rows, columns)
    )
    if not rung.family.rotated:
        column_scales = column_scales[:1]
    body = rng.integers(-(2**31), 2**31, rate_sum * CELL_WORDS, np.int32)
    scale_indices = None
    if rung.family.grid == "e2m1":
        scale_indices = rng.integers(0, 256, rates.size * CELL_SCALE_INDEX_BYTES, np.uint8)
    return Unit(rung, rows, columns, "ab" * 32, "cd" * 32, rates, row_scales, column_scales, body, scale_indices)


def serialize_last_cell(rung):
    """Return a serialized slice: the partial last cell of a 69 x 70 unit at `rung`."""
    return serialize_unit(slice_unit(make_random_unit(rung, 69, 70), SEAL, range(64, 69), range(64, 70)))


def assert_units_equal(actual, expected):
    """Compare the rungs, shapes, digests and planes of all stages."""
    assert (actual.rung, len(actual.stages)) == (expected.rung, len(expected.stages))
    field_names = {field.name for field in fields(Unit)} - {"origin", "absent_bytes", "residual_stages"}
    for actual_stage, expected_stage in zip(actual.stages, expected.stages, strict=True):
        for name in field_names:
            assert np.array_equal(getattr(actual_stage, name), getattr(expected_stage, name)), name
