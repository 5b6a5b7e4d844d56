"""Units and frames of tessera-quant: its reference vectors, and random units that are corrupt or unsupported."""

import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from support.original_units import (
    ENCODER_IDENTITY,
    GLOBAL_SCALE,
    SCALE_TABLE,
    VECTORS,
    build_frame_file,
    build_unit_file,
    compute_sha256,
    is_bitwise_equal,
    make_column_unit,
    make_random_planes,
    pack_blob,
    pack_ratio,
    pack_uints,
)
from tessera.checkpoint.decode import build_column_matrix
from tessera.errors import FormatError
from tessera.format.original import parse_column_unit, parse_frame
from tessera.kernels.weights import decode_native_layout, dequantize_weight

requires_vectors = pytest.mark.skipif(not VECTORS.is_dir(), reason=f"needs tessera-quant's vectors in {VECTORS}")

# Arguments of `build_unit_file`: grid, q256, rows, columns and, for a window code, window bits.
SMALL_FP8 = ("E4M3", 896, 5, 6, 4)
SMALL_BF16 = ("BF16", 640, 3, 2, 3)
SMALL_NVFP4 = ("E2M1x2", 896, 4, 16)


@st.composite
def generate_window_arguments(draw):
    grid = draw(st.sampled_from(["E4M3", "BF16"]))
    quarter_bits = draw(st.integers(4, 32))
    rows = draw(st.integers(1, 70))
    columns = 4 * draw(st.integers(1, 70))  # so that a row takes whole bits
    window_bits = -(-quarter_bits // 4) + draw(st.integers(0, 6))
    return grid, 64 * quarter_bits, rows, columns, window_bits


@st.composite
def generate_trellis_arguments(draw):
    return "E2M1x2", 896, 4 * draw(st.integers(1, 20)), 16 * draw(st.integers(1, 20))


def generate_aligned_ranges(size, alignment):
    boundaries = st.lists(st.sampled_from(range(0, size + 1, alignment)), min_size=2, max_size=2, unique=True)
    return boundaries.map(lambda pair: range(*sorted(pair)))


@requires_vectors
def test_every_reference_unit_decodes_bit_for_bit(cli, tmp_path):
    for entry in json.loads((VECTORS / "index.json").read_text())["units"]:
        path = VECTORS / entry["unit"]
        output_directory = tmp_path / entry["name"]
        expected = load_file(VECTORS / entry["expected"])
        assert cli("verify", path, "--json")[1]["file_bytes"] == entry["file_bytes"]
        assert cli("inspect", path, "--json")[1]["rung"] == f"{entry['family']}@{entry['q256'] / 256:.10g}"
        assert cli("decode", path, "--out", output_directory, "--dtype", "float32")[0] == 0
        ((name, weight),) = load_file(output_directory / "model.safetensors").items()
        assert name == "weight"
        assert is_bitwise_equal(weight, expected["decoded"])
        if entry["family"] != "bf16":
            matrix = build_column_matrix(parse_column_unit(bytearray(path.read_bytes()), "unit"))
            _, *native_tensors = decode_native_layout(matrix)
            assert all(map(torch.equal, native_tensors, (expected[name] for name in ("tile", "block_scale"))))


@given(generate_window_arguments() | generate_trellis_arguments(), st.data())
def test_unit_parses_and_any_region_decodes_exactly(arguments, data):
    unit = make_column_unit(*arguments)
    assert (unit.rung.q256, unit.rows, unit.columns) == arguments[1:4]
    _, expected_body = make_random_planes(*arguments)["BODY"]
    assert unit.body.tobytes() == expected_body
    row_alignment, column_alignment = unit.rung.slice_alignment
    rows = data.draw(generate_aligned_ranges(unit.rows, row_alignment))
    columns = data.draw(generate_aligned_ranges(unit.columns, column_alignment))
    weight = dequantize_weight(build_column_matrix(unit))
    actual = dequantize_weight(build_column_matrix(unit.slice_region(rows, columns)))
    assert is_bitwise_equal(actual, weight[rows.start : rows.stop, columns.start : columns.stop])


@pytest.mark.parametrize("arguments", [SMALL_FP8, SMALL_BF16, SMALL_NVFP4], ids=lambda arguments: arguments[0])
def test_bit_flip_is_detected_outside_unprotected_fields(arguments):
    grid, _, rows, columns, *_ = arguments
    data = build_unit_file(*arguments)
    encoder_offset = data.index(ENCODER_IDENTITY)
    unprotected_fields = [  # (offset, length)
        (data.index(b"\4unit") + 1, 4),  # the unit's name
        (data.index(pack_uints(1, rows, columns, 256)), 1),  # the container class
        (data.index(b"t-nvfp4"), 7),  # the terminal's name
        (data.rindex(pack_ratio(GLOBAL_SCALE), 0, encoder_offset), 2),
        (encoder_offset, len(ENCODER_IDENTITY)),
    ]
    if grid == "E2M1x2":
        unprotected_fields.append((data.index(SCALE_TABLE), len(SCALE_TABLE)))
    unprotected_offsets = {offset for start, length in unprotected_fields for offset in range(start, start + length)}
    for offset in set(range(len(data))) - unprotected_offsets:
        for bit in range(offset % 2, 8, 2):
            corrupted = bytearray(data)
            corrupted[offset] ^= 1 << bit
            with pytest.raises(FormatError, match="error context"):
                parse_column_unit(corrupted, "error context")


def test_truncated_or_extended_data_is_rejected():
    unit = build_unit_file(*SMALL_FP8)
    for parse, data in ((parse_column_unit, unit), (parse_frame, build_frame_file([("a", 5, unit), ("b", 5, unit)]))):
        assert parse(data, "error context")
        for length in [*range(len(data)), len(data) + 1]:
            with pytest.raises(FormatError):
                parse((data + b"\0")[:length], "error context")


@pytest.mark.parametrize(
    ("arguments", "overrides", "message"),
    [
        (SMALL_FP8, {"arrangement": pack_uints(1, 2, 3, 4)}, "stored rate schedule"),
        (SMALL_FP8, {"rotation": pack_uints(1)}, "input rotation"),
        (SMALL_FP8, {"planes": {"DIAG_SU": ([6], bytes(12))}}, "channel diagonals"),
        (SMALL_NVFP4, {"scale_kind": pack_uints(0), "scale": b""}, "S6b block scales"),
        (SMALL_NVFP4, {"planes": {"SCALE_BASE": ([2], bytes(2))}}, "S6b block scales"),
        (SMALL_FP8, {"planes": {"COMPLETION": ([8], bytes(1))}}, "completion bits"),
        (SMALL_FP8, {"planes": {"RELEASE": ([2], bytes(1))}}, "released positions"),
        (SMALL_FP8, {"shard": pack_uints(1, 7, 7)}, "shard"),
        (SMALL_FP8, {"plane_count": pack_uints(10, 9)}, "initial state"),
        (SMALL_FP8, {"terminals": pack_uints(2)}, "rate ladder"),
        (SMALL_FP8, {"clip": pack_uints(1)}, "rate ladder"),
        (SMALL_NVFP4, {"profile": compute_sha256(b"")}, "scalar E2M1 grid, other trellis codes"),
        (SMALL_NVFP4, {"root": pack_uints(1536)}, "other NVFP4 rates"),
        (SMALL_NVFP4, {"span": pack_uints(1)}, "other NVFP4 rates"),
        (SMALL_NVFP4, {"body_kind": pack_uints(1, 12)}, "window body over E2M1 pairs"),
        (SMALL_BF16, {"reach": pack_uints(1, 5, 0, 1) + pack_ratio(1)}, "custom table seed or spread"),
        (SMALL_FP8, {"ALPHABET": pack_uints(0, 5, 1, 8, 0, 1, 0)}, "by-reference"),
        (SMALL_FP8, {"ALPHABET": pack_uints(0, 5, 0, 8, 1, 1, 0)}, "LSB-first"),
        (SMALL_FP8, {"ALPHABET": pack_uints(0, 5, 0, 8, 0, 16, 0)}, "non-default geometry"),
        (SMALL_FP8, {"geometry": pack_uints(128, 32, 16)}, "non-default geometry"),
        # Invalid fields, under valid digests.
        (SMALL_FP8, {"shape": pack_uints(2**40, 6)}, "not a valid shape"),
        (
            SMALL_FP8,
            {"shape": pack_uints(2**22, 6), "parameters": pack_uints(6 * 2**22)},
            "extent does not match its shape",
        ),
        (SMALL_FP8, {"name": pack_uints(2**60)}, "manifest is truncated"),
        (SMALL_FP8, {"terminal": pack_uints(2**60)}, "manifest is truncated"),
        (SMALL_FP8, {"root": b"\x80\x87\0"}, "shortest form"),
        (SMALL_FP8, {"scale": pack_uints(4, 2)}, "lowest terms"),
        (SMALL_FP8, {"scale": pack_uints(2, 3)}, "positive float64"),
        (SMALL_FP8, {"scale": pack_uints(1, 2)}, "positive float64"),
        (SMALL_FP8, {"encoder": pack_uints(0, 0)}, "trailing bytes"),
        (("E4M3", 896, 5, 7, 4), {}, "inconsistent"),
        (("E4M3", 1280, 5, 6, 4), {}, "inconsistent"),
        (SMALL_FP8, {"planes": {"BODY": ([105], bytes(13) + b"\1")}}, "padding is not zero"),
        (SMALL_FP8, {"planes": {"DIAG_SV": ([5], b"\0\x7c" * 5)}}, "row scale is not finite"),
        (SMALL_NVFP4, {"planes": {"ALPHABET": ([256], bytes(256))}}, "not a permutation"),
        (SMALL_NVFP4, {"planes": {"DESCENDANT": ([256], bytes(range(256)))}}, "descendants"),
        (SMALL_NVFP4, {"scale_kind": pack_uints(1) + pack_blob(b"\x30\x30")}, "ascending"),
        (SMALL_NVFP4, {"scale_kind": pack_uints(1) + pack_blob(b"\x30\x31")}, "past its table's end"),
    ],
)
def test_error_names_unsupported_feature_or_invalid_field(arguments, overrides, message):
    with pytest.raises(FormatError, match=message):
        make_column_unit(*arguments, **overrides)


def test_invalid_standalone_file_is_rejected_without_output(cli, tmp_path):
    old_version = bytearray(build_unit_file(*SMALL_FP8))
    struct.pack_into("<H", old_version, 10, 6)
    for data, message in ((old_version, "older schema"), (b"", "too short"), (bytes(99), "does not start")):
        (tmp_path / "a.tessera").write_bytes(data)
        for command in (["verify"], ["inspect"], ["decode", "--out", tmp_path / "out"]):
            status, _, error = cli(*command, tmp_path / "a.tessera")
            assert status == 1 and message in error and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("grid", "table", "max_value"), [("E4M3", b"\x7f\xff", 448), ("BF16", b"\xc1\x7f\x80\xff", 2**127 * (2 - 2**-7))]
)
def test_non_finite_table_entries_saturate(grid, table, max_value):
    planes = {"ALPHABET": ([len(table)], table), "BODY": ([2], b"\x40"), "DIAG_SV": ([2], np.ones(2, "<f2").tobytes())}
    weight = dequantize_weight(build_column_matrix(make_column_unit(grid, 256, 2, 1, 1, planes=planes)))
    assert weight.tolist() == [[max_value * GLOBAL_SCALE], [-max_value * GLOBAL_SCALE]]
