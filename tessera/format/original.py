"""Parsing units and fused frames of `prismaquant.tessera.v1`, as tessera-quant 0.1.0 writes them.

A unit is a header, a manifest, and a payload of concatenated planes. A frame is a list of named units.
docs/original.md lists what is checked and what is rejected.
"""

import math
import struct
from hashlib import sha256
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from tessera.errors import FormatError
from tessera.format.codebooks import E4M3_MAGNITUDES
from tessera.format.column_unit import ColumnRung, ColumnUnit
from tessera.format.digests import digest_bytes
from tessera.format.original_manifest import (
    PLANE_TYPES,
    TRELLIS_ALPHABET_SIZE,
    OriginalManifest,
    TerminalDescriptor,
    reject_feature,
)
from tessera.format.validation import require
from tessera.kernels.code import Grid

UNIT_MAGIC = b"\x89TESSERA"
FRAME_MAGIC = b"TSRFUSE1"
SCHEMA_VERSION = (1, 7)
FRAME_VERSION = 1
UNIT_HEADER = struct.Struct("<8s2H3I")  # magic, major and minor version, lengths of the header, manifest and payload
FRAME_HEADER = struct.Struct("<8s2B")  # magic, version, member count
MEMBER_RECORD = struct.Struct("<HIQ")  # length of the name that follows, rows, length of the unit
MAX_MANIFEST_BYTES = 2**20

TRELLIS_SUBSET_COUNT = 4
# For each E2M1 bit pattern, its rank in ascending order of value.
E2M1_VALUE_RANKS = np.argsort([15, 14, 13, 12, 11, 10, 9, 0, 8, 1, 2, 3, 4, 5, 6, 7])
E4M3_MAX_SUBNORMAL = 0x07
E4M3_NAN = 0x7F


def _split_payload(payload: memoryview, manifest: OriginalManifest, rung: ColumnRung) -> dict[str, NDArray[np.uint8]]:
    """Verify `payload` against `manifest`, and return a view of each plane by name."""
    descriptors = manifest.planes
    expected_counts = manifest.compute_expected_counts(rung)
    require(
        [descriptor.plane_type for descriptor in descriptors] == list(PLANE_TYPES.values()),
        "its planes have a wrong type or order",
    )
    require(
        [descriptor.counts for descriptor in descriptors] == expected_counts,
        "a plane's extent does not match its shape and rate",
    )
    offsets = list(accumulate((-(-descriptor.bit_count // 8) for descriptor in descriptors), initial=0))
    require(len(payload) == offsets[-1], f"its planes take {offsets[-1]} bytes, but its payload has {len(payload)}")

    bit_count = 8 * len(payload)
    weight_count = manifest.rows * manifest.columns
    divisor = math.gcd(bit_count, weight_count)
    expected_terminal = TerminalDescriptor(
        element_counts=[sum(counts) for counts in expected_counts],
        payload_bytes=len(payload),
        bits_per_weight=(bit_count // divisor, weight_count // divisor),
        payload_digest=manifest.payload_digest,
    )
    require(manifest.terminal == expected_terminal, "its terminal does not match its payload")

    planes = {}
    for name, descriptor, (start, end) in zip(PLANE_TYPES, descriptors, pairwise(offsets), strict=True):
        plane = payload[start:end]
        require(sha256(plane).digest() == descriptor.digest, f"the {name} plane does not match its digest")
        padding_mask = (1 << (-descriptor.bit_count % 8)) - 1  # the low bits of the last byte
        require(start == end or not plane[-1] & padding_mask, f"the {name} plane's padding is not zero")
        planes[name] = np.frombuffer(plane, np.uint8)
    require(sha256(payload).digest() == manifest.payload_digest, "its payload does not match its digest")
    return planes


def _build_trellis_table(planes: dict[str, NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Validate the NVFP4 alphabet, in which each code is two E2M1 nibbles, and order it by trellis subset."""
    alphabet = planes["ALPHABET"]
    require(np.bincount(alphabet, minlength=TRELLIS_ALPHABET_SIZE).all(), "its alphabet is not a permutation")
    require(np.array_equal(alphabet, planes["DESCENDANT"]), "its descendants differ from its alphabet")
    subsets = (E2M1_VALUE_RANKS[alphabet >> 4] + E2M1_VALUE_RANKS[alphabet & 15]) % TRELLIS_SUBSET_COUNT
    return alphabet.take(np.argsort(subsets, kind="stable"))


def _validate_block_scales(scale_table: NDArray[np.uint8], packed_indices: NDArray[np.uint8]) -> None:
    # The two bounds also restrict the values to positive, normal and finite ones.
    is_ascending = (np.diff([E4M3_MAX_SUBNORMAL, *scale_table.tolist(), E4M3_NAN]) > 0).all()
    require(2 <= len(scale_table) <= 16 and is_ascending, "its scale table is not 2 to 16 ascending E4M3 values")
    max_index = max(packed_indices.max() >> 4, (packed_indices & 15).max())
    require(max_index < len(scale_table), "a scale index is past its table's end")


def _build_window_table(alphabet: NDArray[np.uint8], grid: Grid) -> NDArray[np.uint8] | NDArray[np.uint16]:
    """Return the bit patterns in `alphabet`, with each non-finite one replaced by the largest value of its sign."""
    table = alphabet.view("<u2") if grid == "bf16" else alphabet
    sign_bit = 0x8000 if grid == "bf16" else 0x80
    max_finite = 0x7F7F if grid == "bf16" else 0x7E
    magnitudes = table & (sign_bit - 1)
    return table if magnitudes.max() <= max_finite else (table & sign_bit) | np.minimum(magnitudes, max_finite)


def _parse_column_unit(data: memoryview) -> ColumnUnit:
    require(len(data) >= UNIT_HEADER.size, "it is too short to contain a header")
    magic, major, minor, header_bytes, manifest_bytes, payload_bytes = UNIT_HEADER.unpack_from(data)
    require(magic == UNIT_MAGIC, "it does not start with the magic bytes of a tessera-quant unit")
    version = (major, minor)
    reject_feature(
        version != SCHEMA_VERSION, f"{'older' if version < SCHEMA_VERSION else 'newer'} schema: {major}.{minor}"
    )
    require(
        header_bytes == UNIT_HEADER.size and manifest_bytes <= MAX_MANIFEST_BYTES, "its header gives a wrong length"
    )
    payload_start = UNIT_HEADER.size + manifest_bytes
    manifest = OriginalManifest(bytes(data[UNIT_HEADER.size : payload_start]))
    rung = manifest.resolve_rung()
    expected_bytes = payload_start + payload_bytes
    problem = "truncated" if len(data) < expected_bytes else "too long"
    require(
        len(data) == expected_bytes,
        f"it is {problem}: it has {len(data)} bytes where its header gives {expected_bytes}",
    )

    planes = _split_payload(data[payload_start:], manifest, rung)
    scale_table = np.frombuffer(manifest.scale_table, np.uint8)
    if manifest.is_window_code:
        table = _build_window_table(planes["ALPHABET"], rung.family.grid)
        row_scales = planes["DIAG_SV"].view("<f2").astype(np.float32)
        require(np.isfinite(row_scales).all(), "a row scale is not finite")
    else:
        table = _build_trellis_table(planes)
        _validate_block_scales(scale_table, planes["SCALE_REFINE"])
        row_scales = np.ones(manifest.rows, np.float32)
    return ColumnUnit(
        rung,
        rows=manifest.rows,
        columns=manifest.columns,
        total_rows=manifest.rows,
        encoder=manifest.encoder,
        digest=digest_bytes(data[:payload_start]),
        stored_bytes=len(data),
        table=table,
        body=planes["BODY"],
        row_scales=row_scales * np.float32(manifest.global_scale),
        scale_indices=planes["SCALE_REFINE"],
        block_scales=E4M3_MAGNITUDES[scale_table],
    )


def parse_column_unit(data: bytes | memoryview, error_context: str) -> ColumnUnit:
    """Parse the tessera-quant unit in `data`, with every check that the format allows.

    Returns:
        A unit whose body is a view of `data`.

    Raises:
        FormatError: The unit is invalid or uses an unsupported feature. The message starts with `error_context`.
    """
    try:
        return _parse_column_unit(memoryview(data))
    except FormatError as error:
        raise FormatError(f"{error_context}: {error}.") from error


def parse_frame(data: bytes | memoryview, error_context: str) -> dict[str, ColumnUnit]:
    """Parse the fused frame in `data`.

    Returns:
        Its member units by name, in stored order. They have the same family and number of columns.

    Raises:
        FormatError: The frame or a member is invalid. The message starts with `error_context`.
    """

    def check_frame(condition: object, message: str) -> None:
        require(condition, f"{error_context}: {message}.")

    data = memoryview(data)
    check_frame(len(data) >= FRAME_HEADER.size, "it is too short to contain a frame")
    magic, version, member_count = FRAME_HEADER.unpack_from(data)
    check_frame(
        (magic, version) == (FRAME_MAGIC, FRAME_VERSION) and member_count,
        "it does not start with the header of a fused frame",
    )
    offset = FRAME_HEADER.size
    members = []
    for _ in range(member_count):
        check_frame(offset + MEMBER_RECORD.size <= len(data), "its list of members is truncated")
        name_bytes, rows, length = MEMBER_RECORD.unpack_from(data, offset)
        offset += MEMBER_RECORD.size + name_bytes
        members.append((str(data[offset - name_bytes : offset], "utf-8", "surrogateescape"), rows, length))
    check_frame(offset + sum(length for _, _, length in members) == len(data), "it is truncated or too long")

    units: dict[str, ColumnUnit] = {}
    for name, rows, length in members:
        check_frame(
            name and name.isprintable() and name not in units, "a member's name is repeated, or is not UTF-8 text"
        )
        unit = parse_column_unit(data[offset : offset + length], f"{error_context}, member {name[:80]}")
        check_frame(unit.rows == rows, f"its member {name[:80]} has {unit.rows} rows, but is listed with {rows}")
        units[name] = unit
        offset += length
    input_layouts = {(unit.rung.family, unit.columns) for unit in units.values()}
    check_frame(len(input_layouts) == 1, "its members differ in family or columns")
    return units
