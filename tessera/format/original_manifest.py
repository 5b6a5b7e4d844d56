"""The manifest of a tessera-quant unit: a sequence of varint-coded fields that describes the unit's planes."""

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tessera.errors import FormatError
from tessera.format.column_unit import ORIGINAL_FAMILIES, ROW_GROUP_SIZE, TRELLIS_ROOT_Q256, ColumnRung
from tessera.format.digests import digest_bytes
from tessera.format.rungs import Q256_PER_BIT
from tessera.format.unit import validate_shape
from tessera.format.validation import require
from tessera.kernels.code import SCALE_BLOCK_SIZE

SCHEMA = "prismaquant.tessera.v1"
DIGEST_BYTES = 32
MAX_VARINT_BYTES = 10
MAX_WINDOW_BITS = 24
BODY_RUN_COLUMNS = 256  # the body plane declares a bit count for each run of this many columns
DEFAULT_GEOMETRY = [BODY_RUN_COLUMNS, 32, SCALE_BLOCK_SIZE]
TRELLIS_SPAN = 2
TRELLIS_ALPHABET_SIZE = 256

# The kinds of scale.
S6B_SCALES = 0
LOOKUP_SCALES = 1
CHANNEL_SCALES = 2

# Each grid as it appears in the encoding profile, whose digest the manifest stores.
GRID_DESCRIPTORS = {
    "E4M3": "c089dac6522dbe0687f835eb48e593e37a34ffeea2a8aa62cfdaa9ed08442652,arity=1,size=256",
    "BF16": "04bbd1a1b59d9fa5d761bc660c5d3133e989e02fdc99bb48668b1f5e703b6815,arity=1,size=65536",
    "E2M1x2": "514a7213611e0c7a9e4d8971f9c9182a265fa4705cd68667829748f4f8123a15,arity=2,size=256",
}


class PlaneType(NamedTuple):
    """The fields of a plane's descriptor that do not depend on the unit."""

    kind: int
    index_domain: int
    element_bits: int
    granularity: int
    element_type: int


PLANE_TYPES = {  # in stored order
    "ALPHABET": PlaneType(0, 5, 8, 0, 0),
    "DESCENDANT": PlaneType(1, 5, 8, 0, 0),
    "BODY": PlaneType(2, 0, 1, 1, 0),
    "SCALE_BASE": PlaneType(3, 2, 8, 0, 3),
    "DIAG_SU": PlaneType(5, 3, 16, 0, 4),
    "DIAG_SV": PlaneType(6, 4, 16, 0, 4),
    "SCALE_REFINE": PlaneType(7, 1, 4, 0, 0),
    "COMPLETION": PlaneType(4, 0, 1, 3, 0),
    "RELEASE": PlaneType(8, 0, 4, 0, 1),
}
INITIAL_STATE_PLANE_KIND = 9

# Unsupported features, under the names that docs/original.md lists.
ROTATION_FEATURE = "input rotation, channel diagonals"
S6B_FEATURE = "S6b block scales"
SHARD_FEATURE = "shard, initial state"
COMPLETION_FEATURE = "completion bits, released positions"
GEOMETRY_FEATURE = "non-default geometry"
LADDER_FEATURE = "rate ladder"
UNSUPPORTED_PLANE_FEATURES = {
    PLANE_TYPES["DIAG_SU"].kind: ROTATION_FEATURE,
    PLANE_TYPES["SCALE_BASE"].kind: S6B_FEATURE,
    PLANE_TYPES["COMPLETION"].kind: COMPLETION_FEATURE,
    PLANE_TYPES["RELEASE"].kind: COMPLETION_FEATURE,
}


class PlaneDescriptor(NamedTuple):
    """A plane as the manifest declares it. `counts` has the number of elements in each run."""

    plane_type: PlaneType
    counts: list[int]
    digest: bytes

    @property
    def bit_count(self) -> int:
        return sum(self.counts) * self.plane_type.element_bits


class TerminalDescriptor(NamedTuple):
    """The totals that the manifest declares for the payload. `bits_per_weight` is a fraction in lowest terms."""

    element_counts: list[int]
    payload_bytes: int
    bits_per_weight: tuple[int, int]
    payload_digest: bytes


def reject_feature(is_used: object, feature: str) -> None:
    """Raise FormatError that names the unsupported `feature`, if `is_used` is true."""
    require(not is_used, f"it uses a feature that this release does not read ({feature})")


class _FieldReader:
    """Reads the manifest's fields in order. Each length is checked against the remaining bytes before it is used."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0

    def _require_remaining(self, byte_count: int) -> None:
        require(byte_count <= len(self.data) - self.offset, "its manifest is truncated")

    def read_bytes(self, length: int) -> bytes:
        self._require_remaining(length)
        self.offset += length
        return self.data[self.offset - length : self.offset]

    def read_uint(self) -> int:
        """Read an unsigned LEB128 varint of at most 64 bits."""
        value = 0
        for index, byte in enumerate(self.data[self.offset : self.offset + MAX_VARINT_BYTES]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                is_canonical = (byte != 0 or index == 0) and value < 2**64
                require(is_canonical, "a varint in its manifest is not in its shortest form")
                self.offset += index + 1
                return value
        raise FormatError("a varint in its manifest is not terminated")

    def read_uints(self, count: int) -> list[int]:
        self._require_remaining(count)
        return [self.read_uint() for _ in range(count)]

    def read_flag(self) -> bool:
        value = self.read_uint()
        require(value <= 1, "a flag in its manifest is neither 0 nor 1")
        return bool(value)

    def read_sequence(self) -> list[int]:
        """Read a count, and that many varints."""
        return self.read_uints(self.read_uint())

    def read_blob(self) -> bytes:
        """Read a length, and that many bytes."""
        return self.read_bytes(self.read_uint())

    def read_string(self) -> str:
        blob = self.read_blob()
        require(blob.isascii(), "a string in its manifest is not ASCII")
        return blob.decode()

    def read_ratio(self) -> tuple[int, int]:
        """Read a zigzag-coded numerator and a denominator."""
        zigzag, denominator = self.read_uints(2)
        numerator = -(zigzag + 1) // 2 if zigzag % 2 else zigzag // 2
        require(denominator and math.gcd(numerator, denominator) == 1, "a ratio in its manifest is not in lowest terms")
        return numerator, denominator


def _read_plane_descriptor(reader: _FieldReader) -> PlaneDescriptor:
    kind = reader.read_uint()
    reject_feature(kind == INITIAL_STATE_PLANE_KIND, SHARD_FEATURE)
    index_domain, storage, element_bits, bit_order, alignment, granularity = reader.read_uints(6)
    reject_feature(storage or bit_order, "by-reference or LSB-first planes")
    reject_feature(alignment != 1, GEOMETRY_FEATURE)
    counts = reader.read_sequence()
    offsets = reader.read_sequence()
    if kind in UNSUPPORTED_PLANE_FEATURES:
        reject_feature(any(counts), UNSUPPORTED_PLANE_FEATURES[kind])
    require(offsets in ([], [0, *accumulate(counts)][:-1]), "a plane's offsets do not follow from its counts")
    plane_type = PlaneType(kind, index_domain, element_bits, granularity, element_type=reader.read_uint())
    return PlaneDescriptor(plane_type, counts, reader.read_bytes(DIGEST_BYTES))


def _read_terminal_descriptor(reader: _FieldReader) -> TerminalDescriptor:
    terminal_count = reader.read_uint()
    require(terminal_count, "it has no terminal")
    reject_feature(terminal_count > 1, LADDER_FEATURE)
    reader.read_string()  # the terminal's name
    reject_feature(reader.read_uint(), LADDER_FEATURE)
    return TerminalDescriptor(
        element_counts=reader.read_sequence(),
        payload_bytes=reader.read_uint(),
        bits_per_weight=reader.read_ratio(),
        payload_digest=reader.read_bytes(DIGEST_BYTES),
    )


def _read_global_scale(reader: _FieldReader) -> float:
    numerator, denominator = reader.read_ratio()
    scale = numerator / denominator
    is_exact = scale.as_integer_ratio() == (numerator, denominator)
    require(numerator > 0 and is_exact, "its global scale is not a positive float64")
    return scale


def _read_reach(reader: _FieldReader) -> bool:
    """Read the optional `reach` record of table parameters, and return whether it is present.

    Only the default of BF16 is supported: a seed of 0, no first ratio, and a channel sigma of 1.
    """
    if not reader.read_flag():
        return False
    seed = reader.read_uint()
    ratios = [reader.read_ratio() if reader.read_flag() else None for _ in range(2)]
    reject_feature(seed != 0 or ratios != [None, (1, 1)], "custom table seed or spread")
    return True


class OriginalManifest:
    """The parsed fields of a manifest.

    Attributes:
        profile_digest: The digest of a string that describes the code and the grid.
        root_q256: The nominal rate, in 1/256 bit per code: per weight, or per pair of weights for the trellis.
        rows: The number of rows.
        columns: The number of columns.
        planes: The descriptors of the planes, in stored order.
        terminal: The descriptor of the only terminal.
        payload_digest: The digest of all planes.
        span: The trellis's span, or 1 for a window code.
        scale_kind: `LOOKUP_SCALES` or `CHANNEL_SCALES`.
        scale_table: For `LOOKUP_SCALES`, the block scales as E4M3 bytes. Otherwise empty.
        global_scale: A factor on all weights.
        is_window_code: Whether the body is a scalar window code (FP8, BF16) rather than the trellis (NVFP4).
        window_bits: The length of the window.
        has_reach: Whether the `reach` record is present, as it is for BF16.
        encoder: The encoder identity in hexadecimal, or empty.
    """

    def __init__(self, data: bytes) -> None:
        """Parse `data`, and raise FormatError if it is invalid or uses an unsupported feature.

        A feature is rejected at its first field, since it may change the layout of all later fields.
        """
        reader = _FieldReader(data)
        require(reader.read_string() == SCHEMA, f"its schema is not {SCHEMA}")
        self.profile_digest = reader.read_bytes(DIGEST_BYTES)
        reader.read_string()  # the unit's name
        self.root_q256 = reader.read_uint()
        reject_feature(reader.read_uint(), ROTATION_FEATURE)
        require(reader.read_uint() <= 2, "its container class is unknown")
        self.rows, self.columns = reader.read_uints(2)
        validate_shape(self.rows, self.columns)
        reject_feature(reader.read_uints(len(DEFAULT_GEOMETRY)) != DEFAULT_GEOMETRY, GEOMETRY_FEATURE)
        require(reader.read_uint() == self.rows * self.columns, "its parameter count does not match its shape")
        reject_feature(reader.read_uint(), "stored rate schedule")

        plane_count = reader.read_uint()
        # One more is allowed here, so that an initial state plane is reported by name.
        require(plane_count <= len(PLANE_TYPES) + 1, f"it declares {plane_count} planes")
        self.planes = [_read_plane_descriptor(reader) for _ in range(plane_count)]
        self.terminal = _read_terminal_descriptor(reader)
        self.payload_digest = reader.read_bytes(DIGEST_BYTES)

        self.span = reader.read_uint()
        self.scale_kind = reader.read_uint()
        reject_feature(self.scale_kind == S6B_SCALES, S6B_FEATURE)
        require(self.scale_kind in (LOOKUP_SCALES, CHANNEL_SCALES), "its scale kind is unknown")
        self.scale_table = reader.read_blob() if self.scale_kind == LOOKUP_SCALES else b""
        self.global_scale = _read_global_scale(reader)
        self.is_window_code = reader.read_flag()
        self.window_bits = reader.read_uint()
        reject_feature(reader.read_flag(), SHARD_FEATURE)
        self.has_reach = _read_reach(reader)
        self.encoder = reader.read_bytes(DIGEST_BYTES).hex() if reader.read_flag() else ""
        require(reader.offset == len(data), "its manifest has trailing bytes")

    def resolve_rung(self) -> ColumnRung:
        """Infer the unit's rung. The grid is not stored, so it is confirmed by recomputing the profile's digest.

        Raises:
            FormatError: The profile is unsupported, or the fields are inconsistent.
        """
        if self.is_window_code:
            reject_feature(self.scale_kind == LOOKUP_SCALES, "window body over E2M1 pairs")
            grid = "BF16" if self.has_reach else "E4M3"
            q256 = self.root_q256
            column_rates = sorted({q256 // Q256_PER_BIT, -(-q256 // Q256_PER_BIT)})
            prefix = f"body:window,L={self.window_bits}|rates:{','.join(map(str, column_rates))}"
            suffix = "scale:channel|reach:channel_sigma=1.0" if self.has_reach else "scale:channel"
            is_consistent = (
                self.span == 1
                and column_rates[-1] <= self.window_bits <= MAX_WINDOW_BITS
                and self.columns * q256 % Q256_PER_BIT == 0
                and q256 in ORIGINAL_FAMILIES[grid].q256_range
            )
        else:
            reject_feature((self.root_q256, self.span) != (TRELLIS_ROOT_Q256, TRELLIS_SPAN), "other NVFP4 rates")
            grid = "E2M1x2"
            q256 = self.root_q256 // 2
            prefix = "conv:m=6,g=0o133,0o171|forest:build_forest/value-order-dyadic|rates:7"
            suffix = "trellis:span=2|scale:lut"
            is_consistent = (
                self.scale_kind == LOOKUP_SCALES
                and self.window_bits == 0
                and not self.has_reach
                and self.rows % ROW_GROUP_SIZE == 0
                and self.columns % SCALE_BLOCK_SIZE == 0
            )
        profile = f"{SCHEMA}|{prefix}|grid:{GRID_DESCRIPTORS[grid]}|{suffix}"
        is_known_profile = digest_bytes(profile.encode()) == self.profile_digest.hex()
        reject_feature(not is_known_profile, "scalar E2M1 grid, other trellis codes")
        require(is_consistent, "its shape, rate, window and scales are inconsistent")
        return ColumnRung(ORIGINAL_FAMILIES[grid], q256)

    def compute_expected_counts(self, rung: ColumnRung) -> list[list[int]]:
        """Return the `counts` that each plane must declare at `rung`, in stored order."""
        run_boundaries = np.append(np.arange(0, self.columns, BODY_RUN_COLUMNS), self.columns)
        run_bits = self.rows * np.diff(rung.count_bits_before(run_boundaries)) // ROW_GROUP_SIZE
        counts = {"BODY": run_bits.tolist(), "COMPLETION": []}
        if self.is_window_code:
            entry_bytes = 2 if rung.family.grid == "bf16" else 1
            counts["ALPHABET"] = [entry_bytes << self.window_bits]
            counts["DIAG_SV"] = [self.rows]
        else:
            counts["ALPHABET"] = [TRELLIS_ALPHABET_SIZE]
            counts["DESCENDANT"] = [TRELLIS_ALPHABET_SIZE]
            counts["SCALE_REFINE"] = [self.rows * self.columns // SCALE_BLOCK_SIZE]
        return [counts.get(name, [0]) for name in PLANE_TYPES]
