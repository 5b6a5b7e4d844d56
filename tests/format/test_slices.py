"""Slicing units, and reassembling the slices."""

from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.random_units import LADDERS, RUNGS, SEAL, STATE_BITS, assert_units_equal, make_random_unit
from tessera.checkpoint.decode import build_quantized_weight
from tessera.encoder.codebook import codebook
from tessera.errors import FormatError
from tessera.format.rungs import FP8, Rung
from tessera.format.slices import gather_region, is_region_covered, slice_unit
from tessera.format.unit import parse_unit, serialize_unit
from tessera.kernels.code import CELL_SIZE
from tessera.kernels.weights import dequantize_weight


def generate_partitions(size):
    """Return a strategy for lists of cell-aligned ranges that partition `range(size)`."""
    boundary_sets = st.sets(st.sampled_from(range(0, size, CELL_SIZE)))
    return boundary_sets.map(lambda boundaries: [range(*pair) for pair in pairwise(sorted({0, size, *boundaries}))])


@given(RUNGS | LADDERS, st.integers(1, 200), st.integers(1, 200), st.data())
def test_serialized_slices_decode_exactly_and_reassemble(rung, rows, columns, data):
    unit = make_random_unit(rung, rows, columns)
    codebooks = {rung.family: codebook(rung.family, STATE_BITS)}
    weight = dequantize_weight(build_quantized_weight(unit, codebooks))
    row_ranges = data.draw(generate_partitions(rows))
    column_ranges = data.draw(generate_partitions(columns))
    slices = []
    for row_range, column_range in product(row_ranges, column_ranges):
        serialized = serialize_unit(slice_unit(unit, SEAL, row_range, column_range))
        slices.append(parse_unit(bytearray(serialized), "slice"))
        actual = dequantize_weight(build_quantized_weight(slices[-1], codebooks))
        assert torch.equal(actual, weight[row_range.start : row_range.stop, column_range.start : column_range.stop])
    regions = [part.region for part in slices]
    assert is_region_covered(regions, *unit.region)
    assert not is_region_covered(regions[1:], *unit.region)
    assert not is_region_covered(regions[:-1], *unit.region)
    assert_units_equal(gather_region(slices, *unit.region), unit)


def test_overlapping_slices_must_agree():
    unit = make_random_unit(Rung(FP8, 1024), 192, 64)
    upper, lower = (slice_unit(unit, SEAL, range(first_row, first_row + 128), range(64)) for first_row in (0, 64))
    assert_units_equal(gather_region([upper, lower], *unit.region), unit)
    with pytest.raises(FormatError, match="disagree"):
        gather_region([upper, replace(lower, body=~lower.body)], *unit.region)
