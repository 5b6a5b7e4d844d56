"""The binary format of a unit: a sealed manifest followed by typed planes. docs/format.md specifies every byte."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tessera.errors import FormatError, InputError
from tessera.format.rungs import FAMILIES, MAX_TERMINAL_COUNT, PLAIN_FAMILIES, Family, Rung
from tessera.format.validation import require
from tessera.kernels.code import CELL_SIZE, CELL_WORDS, SCALE_BLOCK_SIZE, count_cells
from tessera.kernels.footprint import Extent

MAGIC = b"\x89TSRUNIT"
VERSION = 1
PLANE_ALIGNMENT = 16
MAX_DIMENSION = 2**22

HEADER = struct.Struct("<8s4H3I2H32s32s")  # the fields of _Header
PLANE_RECORD = struct.Struct("<2IQ32s")  # the fields of _PlaneRecord
TERMINAL_RECORD = struct.Struct("<2Q32s")  # q256, length of the terminal's prefix, digest
ORIGIN_RECORD = struct.Struct("<4I32s")  # the fields of Origin
SEAL_BYTES = 32

# The element types of planes.
UINT8 = 1
BFLOAT16 = 2
UINT32 = 3

BODY_PLANE_INDEX = 3  # within a stage
CELL_SCALE_INDEX_BYTES = CELL_SIZE * CELL_SIZE // SCALE_BLOCK_SIZE // 2  # 4 bits for each scale block
BFLOAT16_EXPONENT_MASK = 0x7F80

type Region = tuple[range, range]  # rows and columns of a matrix


class _Header(NamedTuple):
    magic: bytes
    version: int
    family_number: int
    q256: int  # of a ladder's top terminal
    plane_count: int  # in each stage
    rows: int
    columns: int
    hadamard_size: int  # 0 under the plain recipe
    terminal_count: int  # 0 unless the unit is a ladder
    origin_count: int  # 1 for a slice, else 0
    encoder_identity: bytes
    codebook_digest: bytes


class _PlaneRecord(NamedTuple):
    """A plane as the manifest declares it. The digest includes the padding."""

    kind: int
    element_type: int
    element_count: int
    digest: bytes


class _PlaneSpec(NamedTuple):
    """A plane as a unit's family and shape require it. `name` is its attribute of Unit."""

    name: str
    kind: int
    element_type: int
    dtype: np.dtype[Any]
    element_count: int

    @property
    def unpadded_bytes(self) -> int:
        return self.element_count * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        return -(-self.unpadded_bytes // PLANE_ALIGNMENT) * PLANE_ALIGNMENT


class Origin(NamedTuple):
    """A slice's offset in the whole matrix, and the shape and seal of the unit that it was sliced from."""

    first_row: int
    first_column: int
    rows: int
    columns: int
    seal: bytes


@dataclass(frozen=True)
class Unit:
    """One encoded matrix. Planes are flat arrays; R and C are `rows` and `columns` padded to whole cells.

    In a ladder, the planes are those of the first stage.

    Attributes:
        rung: The family and rate. In a ladder, the selected terminal.
        rows: The number of rows, without padding.
        columns: The number of columns, without padding.
        encoder: The encoder identity, in hexadecimal.
        codebook: The digest of the codebook, in hexadecimal.
        rates: uint8 [cell_count], half bits per weight, in row-major order.
        row_scales: bfloat16 bit patterns [R].
        column_scales: bfloat16 bit patterns [C], or [1] under the plain recipe.
        body: int32 [CELL_WORDS * sum(rates)], the cells' bit streams in row-major order.
        scale_indices: uint8 [R * C / 32], two 4-bit block scale indices in each byte. Only for NVFP4.
        residual_stages: The later stages of a ladder, whose matrices are added to the first.
        origin: Only for a slice.
        absent_bytes: The size of the stages that a truncated ladder declares but does not contain.
    """

    rung: Rung
    rows: int
    columns: int
    encoder: str
    codebook: str
    rates: NDArray[np.uint8]
    row_scales: NDArray[np.int16]
    column_scales: NDArray[np.int16]
    body: NDArray[np.int32]
    scale_indices: NDArray[np.uint8] | None = None
    residual_stages: tuple["Unit", ...] = ()
    origin: Origin | None = None
    absent_bytes: int = 0

    @property
    def stages(self) -> list["Unit"]:
        """Each stage that is present, as a single-stage unit."""
        if not self.residual_stages:
            return [self]
        return [replace(self, rung=self.rung.stages[0], residual_stages=()), *self.residual_stages]

    @property
    def region(self) -> Region:
        """The unit's rows and columns in the whole matrix."""
        first_row = self.origin.first_row if self.origin else 0
        first_column = self.origin.first_column if self.origin else 0
        return range(first_row, first_row + self.rows), range(first_column, first_column + self.columns)

    @property
    def extent(self) -> Extent:
        """The shape and the rate sum of each stage, which determine the unit's size."""
        return Extent(self.rows, self.columns, tuple(len(stage.body) // CELL_WORDS for stage in self.stages))

    @property
    def terminal_bytes(self) -> list[int]:
        """The prefix length of each terminal that is present. The last is the size of the unit."""
        return _compute_terminal_bytes(self.rung, self.extent, self.origin is not None)

    @property
    def cells_by_bits(self) -> dict[str, int]:
        """A histogram of the cells by bits per weight, summed over the stages."""
        counts = np.bincount(np.sum([stage.rates for stage in self.stages], 0, np.int64))
        return {f"{rate / 2:g}": int(count) for rate, count in enumerate(counts) if count}

    def describe_rates(self) -> dict[str, object]:
        """Return the histogram of rates, as `tessera inspect` reports it."""
        return {"cells_by_bits": self.cells_by_bits}


def _build_plane_specs(family: Family, rows: int, columns: int, rate_sum: int) -> list[_PlaneSpec]:
    """Return the planes of one stage in stored order. `rate_sum` affects only the length of the body."""
    row_block_count = count_cells(rows)
    column_block_count = count_cells(columns)
    cell_count = row_block_count * column_block_count
    column_scale_count = column_block_count * CELL_SIZE if family.rotated else 1
    specs = [
        _PlaneSpec("rates", 1, UINT8, np.dtype("u1"), cell_count),
        _PlaneSpec("row_scales", 2, BFLOAT16, np.dtype("<i2"), row_block_count * CELL_SIZE),
        _PlaneSpec("column_scales", 3, BFLOAT16, np.dtype("<i2"), column_scale_count),
        _PlaneSpec("body", 4, UINT32, np.dtype("<i4"), rate_sum * CELL_WORDS),
    ]
    if family.grid == "e2m1":
        specs.append(_PlaneSpec("scale_indices", 5, UINT8, np.dtype("u1"), cell_count * CELL_SCALE_INDEX_BYTES))
    return specs


def _build_stage_specs(family: Family, extent: Extent) -> list[list[_PlaneSpec]]:
    return [_build_plane_specs(family, extent.rows, extent.columns, rate_sum) for rate_sum in extent.rate_sums]


def _compute_manifest_bytes(plane_count: int, terminal_count: int, origin_count: int) -> int:
    stage_count = max(terminal_count, 1)
    return (
        HEADER.size
        + stage_count * plane_count * PLANE_RECORD.size
        + terminal_count * TERMINAL_RECORD.size
        + origin_count * ORIGIN_RECORD.size
        + SEAL_BYTES
    )


def _compute_terminal_bytes(rung: Rung, extent: Extent, is_slice: bool) -> list[int]:
    """Return the length of the unit's prefix that ends with each stage of `extent`."""
    stage_specs = _build_stage_specs(rung.family, extent)
    manifest_bytes = _compute_manifest_bytes(len(stage_specs[0]), len(rung.ladder), is_slice)
    stage_bytes = (sum(spec.stored_bytes for spec in specs) for specs in stage_specs)
    return [manifest_bytes + plane_bytes for plane_bytes in accumulate(stage_bytes)]


@lru_cache(2**14)  # the allocator calls this for each unit at each Lagrange multiplier
def compute_unit_bytes(rung: Rung, rows: int, columns: int) -> int:
    """Return the serialized size of a `rows` x `columns` unit at `rung`."""
    return _compute_terminal_bytes(rung, rung.compute_extent(rows, columns), is_slice=False)[-1]


def _read_header(data: bytes | memoryview) -> _Header:
    return _Header(*HEADER.unpack_from(data))


def get_seal(data: bytes | memoryview) -> str:
    """Return the seal stored in the serialized unit `data`, in hexadecimal, without verifying it.

    Once `parse_unit` has accepted `data`, its seal and its length identify all its bytes.
    """
    header = _read_header(data)
    manifest_bytes = _compute_manifest_bytes(header.plane_count, header.terminal_count, header.origin_count)
    return memoryview(data)[:manifest_bytes][-SEAL_BYTES:].hex()


def _pack_terminal_records(rung: Rung, terminal_bytes: Sequence[int], plane_records: bytes) -> bytes:
    """Pack a record for each terminal of `rung`. Its digest covers the records, and so the digests, of its planes."""
    record_bytes_per_stage = len(plane_records) // len(terminal_bytes)
    return b"".join(
        TERMINAL_RECORD.pack(q256, length, sha256(plane_records[: record_bytes_per_stage * stage_count]).digest())
        for stage_count, (q256, length) in enumerate(zip(rung.ladder, terminal_bytes, strict=False), 1)
    )


def serialize_unit(unit: Unit) -> bytes:
    """Serialize `unit`. A ladder must have all its stages; its lower terminals are prefixes of the result."""
    rung = unit.rung
    specs = _build_plane_specs(rung.family, unit.rows, unit.columns, rate_sum=0)
    plane_records = b""
    planes = []
    for stage in unit.stages:
        for spec in specs:
            values = getattr(stage, spec.name)
            plane = values.astype(spec.dtype, copy=False).tobytes() + bytes(-values.nbytes % PLANE_ALIGNMENT)
            plane_records += PLANE_RECORD.pack(spec.kind, spec.element_type, values.size, sha256(plane).digest())
            planes.append(plane)
    header = _Header(
        magic=MAGIC,
        version=VERSION,
        family_number=rung.family.number,
        q256=rung.q256,
        plane_count=len(specs),
        rows=unit.rows,
        columns=unit.columns,
        hadamard_size=CELL_SIZE if rung.family.rotated else 0,
        terminal_count=len(rung.ladder),
        origin_count=int(unit.origin is not None),
        encoder_identity=bytes.fromhex(unit.encoder),
        codebook_digest=bytes.fromhex(unit.codebook),
    )
    manifest = HEADER.pack(*header) + plane_records + _pack_terminal_records(rung, unit.terminal_bytes, plane_records)
    if unit.origin:
        manifest += ORIGIN_RECORD.pack(*unit.origin)
    return b"".join([manifest, sha256(manifest).digest(), *planes])


def is_aligned_range(indices: range, size: int, alignment: int) -> bool:
    """Return whether `indices` is a non-empty contiguous range within `size`, with both ends on valid boundaries.

    The valid boundaries are the multiples of `alignment`, and `size`.
    """
    is_within_bounds = 0 <= indices.start < indices.stop <= size and indices.step == 1
    is_stop_aligned = indices.stop % alignment == 0 or indices.stop == size
    return is_within_bounds and indices.start % alignment == 0 and is_stop_aligned


def _verify_manifest(data: memoryview) -> tuple[_Header, memoryview]:
    """Check the magic, the version and the seal of `data`, and return its header and its whole manifest."""
    require(len(data) >= HEADER.size, "it is too short to contain a manifest")
    header = _read_header(data)
    require(header.magic == MAGIC, "its manifest does not start with a unit's magic bytes")
    require(header.version == VERSION, f"its manifest has version {header.version}, and this release reads {VERSION}")
    manifest_bytes = _compute_manifest_bytes(header.plane_count, header.terminal_count, header.origin_count)
    manifest = data[:manifest_bytes]
    is_sealed = len(manifest) == manifest_bytes and sha256(manifest[:-SEAL_BYTES]).digest() == manifest[-SEAL_BYTES:]
    require(is_sealed, "its manifest does not match its digest")
    return header, manifest


def _validate_header(header: _Header) -> Family:
    """Check the range of each field of `header`, and return the family that it declares."""
    require(header.hadamard_size in (0, CELL_SIZE), f"its rotation size {header.hadamard_size} is not supported")
    require(
        header.terminal_count <= MAX_TERMINAL_COUNT and header.origin_count <= 1,
        "it declares too many terminals or origins",
    )
    families = {family.number: family for family in (FAMILIES if header.hadamard_size else PLAIN_FAMILIES).values()}
    require(header.family_number in families, f"family {header.family_number} is unknown")
    family = families[header.family_number]
    require(header.q256 in family.q256_range, f"q256 {header.q256} is outside its family's range")
    validate_shape(header.rows, header.columns)
    expected_count = len(_build_plane_specs(family, header.rows, header.columns, rate_sum=0))
    require(header.plane_count == expected_count, f"it has {header.plane_count} planes, expected {expected_count}")
    return family


def validate_shape(rows: int, columns: int) -> None:
    """Raise FormatError unless `rows` and `columns` are both from 1 to `MAX_DIMENSION`."""
    require(0 < rows <= MAX_DIMENSION and 0 < columns <= MAX_DIMENSION, f"{rows} x {columns} is not a valid shape")


def _validate_origin(origin: Origin, rows: int, columns: int) -> None:
    """Check that a `rows` x `columns` slice at `origin` consists of whole cells of the original matrix."""
    require(
        is_aligned_range(range(origin.first_row, origin.first_row + rows), origin.rows, CELL_SIZE)
        and is_aligned_range(range(origin.first_column, origin.first_column + columns), origin.columns, CELL_SIZE)
        and max(origin.rows, origin.columns) <= MAX_DIMENSION,
        "it is not sliced at cell boundaries",
    )


def _read_planes(data: memoryview, specs: Sequence[_PlaneSpec], records: Sequence[_PlaneRecord]) -> dict[str, Any]:
    """Verify the planes of the stage at the start of `data`, and return a view of each by name."""
    arrays = {}
    start = 0
    for spec, record in zip(specs, records, strict=True):
        plane = data[start : start + spec.stored_bytes]
        require(sha256(plane).digest() == record.digest, f"the {spec.name} plane does not match its digest")
        require(not any(plane[spec.unpadded_bytes :]), f"the {spec.name} plane's padding is not zero")
        arrays[spec.name] = np.frombuffer(plane, spec.dtype, spec.element_count)
        start += len(plane)
    return arrays


def _validate_plane_values(stage: Unit) -> None:
    rate_counts = np.bincount(stage.rates, minlength=256)
    valid_cell_count = rate_counts[stage.rung.family.cell_rates].sum()
    require(valid_cell_count == len(stage.rates), "a cell has a rate that its family does not support")
    rate_sum = rate_counts @ np.arange(256)
    require(rate_sum == len(stage.body) // CELL_WORDS, f"its cells' rates do not add up to its body at {stage.rung}")
    for scales, unpadded_count in ((stage.row_scales, stage.rows), (stage.column_scales, stage.columns)):
        require(((scales & BFLOAT16_EXPONENT_MASK) != BFLOAT16_EXPONENT_MASK).all(), "a scale is not finite")
        require(not scales[unpadded_count:].any(), "a scale in the padding is not zero")


def _parse_unit(data: memoryview) -> Unit:
    header, manifest = _verify_manifest(data)
    family = _validate_header(header)
    plane_count = header.plane_count

    terminals_start = HEADER.size + max(header.terminal_count, 1) * plane_count * PLANE_RECORD.size
    origin_start = terminals_start + header.terminal_count * TERMINAL_RECORD.size
    plane_record_data = bytes(manifest[HEADER.size : terminals_start])
    terminal_record_data = bytes(manifest[terminals_start:origin_start])
    records = [_PlaneRecord(*fields) for fields in PLANE_RECORD.iter_unpack(plane_record_data)]
    stage_records = [records[start : start + plane_count] for start in range(0, len(records), plane_count)]
    ladder = tuple(q256 for q256, _, _ in TERMINAL_RECORD.iter_unpack(terminal_record_data))
    require(not ladder or ladder[-1] == header.q256, "its last terminal does not have the rate in its header")
    top_rung = Rung(family, header.q256, ladder)

    extent = top_rung.compute_extent(header.rows, header.columns)
    origin = Origin(*ORIGIN_RECORD.unpack_from(manifest, origin_start)) if header.origin_count else None
    if origin:
        _validate_origin(origin, header.rows, header.columns)
        # A slice's cells keep the rates that they had in the whole unit, so its rung does not give their sum.
        rate_sums = tuple(stage[BODY_PLANE_INDEX].element_count // CELL_WORDS for stage in stage_records)
        extent = Extent(header.rows, header.columns, rate_sums)

    stage_specs = _build_stage_specs(family, extent)
    terminal_bytes = _compute_terminal_bytes(top_rung, extent, origin is not None)
    valid_lengths = " or ".join(map(str, terminal_bytes))
    require(len(data) in terminal_bytes, f"it has {len(data)} bytes where its manifest implies {valid_lengths}")
    for spec, record in zip((spec for specs in stage_specs for spec in specs), records, strict=True):
        require(
            (record.kind, record.element_type, record.element_count)
            == (spec.kind, spec.element_type, spec.element_count),
            f"the {spec.name} plane has a wrong type or extent",
        )
    require(
        terminal_bytes[-1] < 2**63  # or it could overflow its field
        and terminal_record_data == _pack_terminal_records(top_rung, terminal_bytes, plane_record_data),
        "a terminal does not match its planes",
    )

    rung = top_rung.terminals[terminal_bytes.index(len(data))]
    stage_starts = [len(manifest), *terminal_bytes]
    stages = []
    for index, stage_rung in enumerate(rung.stages):
        stage = Unit(
            stage_rung,
            header.rows,
            header.columns,
            header.encoder_identity.hex(),
            header.codebook_digest.hex(),
            origin=origin,
            **_read_planes(data[stage_starts[index] :], stage_specs[index], stage_records[index]),
        )
        _validate_plane_values(stage)
        stages.append(stage)
    return replace(stages[0], rung=rung, residual_stages=tuple(stages[1:]), absent_bytes=terminal_bytes[-1] - len(data))


def parse_unit(data: bytes | memoryview, error_context: str) -> Unit:
    """Verify every byte of a serialized unit, and parse it.

    Args:
        data: The unit. For a ladder, its length selects the terminal.
        error_context: The start of any error message, such as the tensor's name.

    Returns:
        A unit whose planes are views of `data`.

    Raises:
        FormatError: `data` is corrupt or invalid.
    """
    try:
        return _parse_unit(memoryview(data))
    except (FormatError, InputError) as error:
        raise FormatError(f"{error_context}: {str(error).rstrip('.')}.") from error
