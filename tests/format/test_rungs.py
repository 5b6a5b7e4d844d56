"""Parsing rungs and ladders, and the bits that a rung allocates."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.random_units import LADDERS, RUNGS
from tessera.errors import InputError
from tessera.format.rungs import BF16, FP8, Rung
from tessera.kernels.code import count_cells


@given(RUNGS, st.integers(1, 20000), st.integers(1, 20000))
def test_rate_sum_is_within_one_bit_of_nominal_rate(rung, rows, columns):
    assert 0 <= count_cells(rows) * count_cells(columns) * rung.q256 / 128 - rung.compute_rate_sum(rows, columns) < 2


@given(RUNGS | LADDERS)
def test_rung_round_trips_through_its_spec(rung):
    assert all(Rung.parse_stored(str(terminal), rung.family.recipe) == terminal for terminal in rung.terminals)


def test_parse_ignores_case_and_whitespace_and_rounds_rate():
    assert Rung.parse(" FP8 @ 4.0 ") == Rung(FP8, 1024)
    assert str(Rung.parse("bf16@4.05")) == "bf16@4.05078125"
    assert [str(Rung(BF16, q256)) for q256 in (1088, 2560)] == ["bf16@4.25", "bf16@10"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fp8@9", "1 to 8"),
        ("bf16@0.5", "1 to 16"),
        ("int4@4", "fp8, bf16"),
        ("fp8@4,25", "not a rung"),
        ("4", "not a rung"),
    ],
)
def test_invalid_rung_error_gives_remedy(text, message):
    with pytest.raises(InputError, match=message):
        Rung.parse(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["4"], "2 to 8 rates"),
        (["4,3"], "at least 1 above"),
        (["3,3.5"], "at least 1 above"),
        (["0.5,2"], "from 1 to 16"),
        (["3,17"], "1 to 16"),
        (["3;4"], "not a ladder"),
        (["3,4", "fp8"], "bf16 family"),
        (["3,4", "bf16", "plain"], "default recipe"),
    ],
)
def test_invalid_ladder_error_gives_remedy(arguments, message):
    with pytest.raises(InputError, match=message):
        Rung.parse_ladder(*arguments)
