"""Serialization of a family's codebook to the tensors that a checkpoint stores once for all its units."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tessera.errors import FormatError
from tessera.format.digests import digest_bytes
from tessera.format.rungs import Family
from tessera.format.tensorfile import TensorFile, TensorSpec
from tessera.kernels.code import E2M1_MAGNITUDES, Code, Codebook, Grid

MAX_WINDOW_BITS = 30
BLOCK_SCALE_COUNT = 16
CODE_PARAMETER_COUNT = 3  # rate, window bits, multiplier
# E4M3 represents every E2M1 value exactly.
TABLE_DTYPES: dict[Grid, str] = {"e2m1": "F8_E4M3", "e4m3": "F8_E4M3", "int8": "I8", "bf16": "BF16"}

# The finite non-negative E4M3 values, indexed by bit pattern. Pattern 127 is NaN.
_exponent, _mantissa = np.divmod(np.arange(127), 8)
E4M3_MAGNITUDES = np.ldexp(_mantissa + 8.0 * (_exponent > 0), np.maximum(_exponent, 1) - 10).astype(np.float32)
E4M3_SIGN_BIT = 0x80


def _serialize_table(table: NDArray[np.float32], grid: Grid) -> bytes:
    """Convert `table`, whose values are exact in `TABLE_DTYPES[grid]`, to that type's bytes."""
    if grid == "bf16":
        return (table.view(np.uint32) >> 16).astype("<u2").tobytes()
    if grid == "int8":
        return table.astype(np.int8).tobytes()
    bit_patterns = np.searchsorted(E4M3_MAGNITUDES, np.abs(table)) + E4M3_SIGN_BIT * np.signbit(table)
    return bytes(bit_patterns.astype("u1"))


def _parse_table(data: bytes | memoryview, grid: Grid) -> NDArray[np.float32]:
    """Convert `data`, of type `TABLE_DTYPES[grid]`, to a flat float32 array."""
    if grid == "bf16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if grid == "int8":
        return np.frombuffer(data, np.int8).astype(np.float32)
    magnitudes = np.append(E4M3_MAGNITUDES, np.float32("nan"))
    values = np.concatenate([magnitudes, -magnitudes])
    return np.asarray(values[np.frombuffer(data, np.uint8)], np.float32)


def build_codebook_specs(family: Family) -> dict[str, TensorSpec]:
    """Return the tensors of `family`'s codebook in digest order: code parameters, tables, then any block scales."""
    specs = {f"{family.name}.codes": TensorSpec("I32", (len(family.cell_rates), CODE_PARAMETER_COUNT))}
    for index, (shape, _) in enumerate(family.tables):
        specs[f"{family.name}.table{index}"] = TensorSpec(TABLE_DTYPES[family.grid], shape)
    if family.grid == "e2m1":
        specs[f"{family.name}.block_scales"] = TensorSpec("F8_E4M3", (BLOCK_SCALE_COUNT,))
    return specs


def serialize_codebook(family: Family, codebook: Codebook) -> dict[str, bytes]:
    """Return the bytes of each tensor of `codebook`, keyed as by `build_codebook_specs(family)`."""
    codes = [codebook.codes[rate] for rate in family.cell_rates]
    parameters = np.array([(code.rate, code.window_bits, code.multiplier) for code in codes], "<i4")
    tables = [_serialize_table(codebook.codes[rates[0]].table, family.grid) for _, rates in family.tables]
    if codebook.block_scales is not None:
        tables.append(_serialize_table(codebook.block_scales, "e4m3"))
    return dict(zip(build_codebook_specs(family), [parameters.tobytes(), *tables], strict=True))


def digest_codebook(family: Family, tensors: Mapping[str, bytes | memoryview]) -> str:
    """Hash the concatenated tensors of `family`'s codebook. Other entries of `tensors` are ignored."""
    return digest_bytes(b"".join(tensors[name] for name in build_codebook_specs(family)))


def _is_valid_code(code: Code) -> bool:
    return (
        code.step_bits <= code.window_bits <= MAX_WINDOW_BITS
        and 0 < code.multiplier < 2**code.window_bits
        and code.multiplier % 2 == 1
        and bool(np.isfinite(code.table).all())
    )


def parse_codebook(family: Family, file: TensorFile) -> Codebook:
    """Read and validate the codebook of `family` in `file`.

    Raises:
        FormatError: A tensor is missing or has a wrong spec, or a value is invalid.
    """
    specs = build_codebook_specs(family)
    for name, spec in specs.items():
        if file.specs.get(name) != spec:
            raise FormatError(f"The {family.name} codebook has no {spec.dtype} tensor {name} of shape {spec.shape}.")
    parameter_data, *table_data = (file.data[name] for name in specs)
    tables_by_rate: dict[int, NDArray[np.float32]] = {}
    for (shape, rates), data in zip(family.tables, table_data, strict=False):  # block scales may follow the tables
        tables_by_rate |= dict.fromkeys(rates, _parse_table(data, family.grid).reshape(shape))

    codes = {}
    parameters = np.frombuffer(parameter_data, "<i4").reshape(-1, CODE_PARAMETER_COUNT).tolist()
    for rate, (stored_rate, window_bits, multiplier) in zip(family.cell_rates, parameters, strict=True):
        codes[rate] = Code(rate, window_bits, multiplier, tables_by_rate[rate])
        if stored_rate != rate or not _is_valid_code(codes[rate]):
            raise FormatError(f"The {family.name} codebook's code for {rate / 2:g} bits is not valid.")

    block_scales = None
    if family.grid == "e2m1":
        block_scales = _parse_table(table_data[-1], "e4m3")
        table = tables_by_rate[family.cell_rates[0]]  # this family has only one
        if not ((block_scales > 0).all() and np.isin(abs(table), E2M1_MAGNITUDES).all()):
            raise FormatError(f"The {family.name} codebook has a value or a block scale that is not valid in NVFP4.")
    return Codebook(family.grid, codes, family.rotated, block_scales)
