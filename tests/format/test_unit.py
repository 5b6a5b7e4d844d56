"""Serializing and parsing units."""

import hashlib
import struct
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.random_units import LADDER, LADDERS, RUNGS, assert_units_equal, make_random_unit, serialize_last_cell
from tessera.errors import FormatError
from tessera.format.rungs import FP8, PLAIN_FAMILIES, Rung
from tessera.format.unit import compute_unit_bytes, parse_unit, serialize_unit

HEADER_BYTES = 96
RECORD_BYTES = 48  # of a plane, a terminal or an origin


def get_record_offset(index):
    return HEADER_BYTES + index * RECORD_BYTES


def patch_manifest(data, offset, value, record_count):
    """Write `value` at `offset` of the unit `data`, and recompute the seal, which follows `record_count` records."""
    data = bytearray(data)
    data[offset : offset + len(value)] = value
    seal_offset = get_record_offset(record_count)
    data[seal_offset : seal_offset + 32] = hashlib.sha256(data[:seal_offset]).digest()
    return data


@given(RUNGS | LADDERS, st.integers(1, 400), st.integers(1, 400))
def test_unit_round_trips_at_computed_size_for_any_rung_shape_and_terminal(rung, rows, columns):
    data = serialize_unit(make_random_unit(rung, rows, columns))
    assert len(data) == compute_unit_bytes(rung, rows, columns)
    for terminal in rung.terminals:
        length = compute_unit_bytes(terminal, rows, columns)
        parsed = parse_unit(data[:length], "unit")
        assert_units_equal(parsed, make_random_unit(terminal, rows, columns))
        assert length + parsed.absent_bytes == len(data)


@pytest.mark.parametrize("rung", [Rung(FP8, 256), PLAIN_FAMILIES["nvfp4"].get_nearest_rung(0), LADDER], ids=str)
def test_every_bit_flip_is_detected(rung):
    """A ladder is tested as a slice that is truncated to its first terminal."""
    data = serialize_last_cell(rung) if rung.ladder else serialize_unit(make_random_unit(rung, 5, 6))
    data = data[: parse_unit(data, "unit").terminal_bytes[0]]
    for bit in range(8 * len(data)):
        corrupted = bytearray(data)
        corrupted[bit // 8] ^= 1 << bit % 8
        with pytest.raises(FormatError, match="error context"):
            parse_unit(corrupted, "error context")


@pytest.mark.parametrize("rung", [Rung(FP8, 256), LADDER], ids=str)
def test_only_terminal_lengths_are_accepted(rung):
    data = serialize_unit(make_random_unit(rung, 5, 6))
    accepted_rungs = []
    for length in range(len(data) + 2):
        with suppress(FormatError):
            accepted_rungs.append(parse_unit((data + b"\0")[:length], "unit").rung)
    assert accepted_rungs == rung.terminals


@pytest.mark.parametrize(
    ("plane", "index", "value", "message"),
    [
        ("rates", 0, 11, "rate that its family does not support"),
        ("rates", 0, 2, "do not add up"),
        ("row_scales", 0, 0x7FC0, "not finite"),
        ("column_scales", 100, 1, "padding is not zero"),
    ],
)
def test_invalid_plane_is_rejected_despite_valid_digest(plane, index, value, message):
    unit = make_random_unit(Rung(FP8, 1536), 5, 70)
    values = getattr(unit, plane).copy()
    values[index] = value
    with pytest.raises(FormatError, match=message):
        parse_unit(serialize_unit(replace(unit, **{plane: values})), "unit")


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (8, struct.pack("<H", 2), "version 2"),
        (10, struct.pack("<H", 9), "family 9"),
        (12, struct.pack("<H", 4000), "q256 4000"),
        (16, struct.pack("<I", 2**32 - 1), "not a valid shape"),
        (16, struct.pack("<I", 2**20), "manifest implies"),
        (24, struct.pack("<I", 128), "rotation"),
        (get_record_offset(0) + 8, struct.pack("<Q", 2**60), "wrong type or extent"),
    ],
)
def test_invalid_manifest_is_rejected_despite_valid_seal(offset, value, message):
    data = patch_manifest(serialize_unit(make_random_unit(Rung(FP8, 1024), 5, 70)), offset, value, record_count=4)
    with pytest.raises(FormatError, match=message):
        parse_unit(data, "unit")


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (get_record_offset(12), struct.pack("<Q", 500), "at least 1 above"),
        (get_record_offset(14), struct.pack("<Q", 1024), "last terminal"),
        (get_record_offset(13) + 8, struct.pack("<Q", 2**63), "terminal does not match"),
        (get_record_offset(11) + 8, struct.pack("<Q", 2**64 - 64), "manifest implies"),
        (get_record_offset(15), struct.pack("<I", 32), "cell boundaries"),
        (get_record_offset(15) + 8, struct.pack("<I", 100), "cell boundaries"),
    ],
)
def test_invalid_terminal_or_origin_is_rejected_despite_valid_seal(offset, value, message):
    """Records 0 to 11 are planes, 12 to 14 are terminals, and 15 is the origin."""
    data = patch_manifest(serialize_last_cell(LADDER), offset, value, record_count=16)
    with pytest.raises(FormatError, match=message):
        parse_unit(data, "unit")
