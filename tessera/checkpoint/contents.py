"""The verified contents of a checkpoint directory, in either Tessera's or tessera-quant's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tessera.checkpoint.manifest import Manifest
from tessera.errors import FormatError
from tessera.format.column_unit import ColumnUnit
from tessera.format.rungs import Family
from tessera.format.tensorfile import TensorFile
from tessera.format.unit import Unit
from tessera.kernels.code import Codebook

type StoredUnit = Unit | ColumnUnit


@dataclass(frozen=True)
class Contents:
    """What a format's reader returns to `Checkpoint`.

    Attributes:
        manifest: The stored manifest, or one derived from a tessera-quant checkpoint.
        config: The model's config.json, without the import guard.
        files: The safetensors files that were read, by file name.
        units: By module name and then by tensor name: the module's whole unit, or the slices that were read.
        codebooks: The codebook of each family in use. Empty for tessera-quant, whose units contain their tables.
    """

    manifest: Manifest
    config: dict[str, Any]
    files: dict[str, TensorFile]
    units: dict[str, dict[str, StoredUnit]]
    codebooks: dict[Family, Codebook]


def require_intact(condition: object, message: str) -> None:
    """Raise FormatError with `message` and the remedy for a damaged checkpoint, unless `condition` is true."""
    if not condition:
        raise FormatError(f"{message}. The checkpoint is damaged: fetch or export it again.")


def merge_tensor_data(files: Mapping[str, TensorFile]) -> dict[str, memoryview]:
    """Return the bytes of all tensors in `files` by name, and raise FormatError if two files share a name."""
    data: dict[str, memoryview] = {}
    for file_name, file in files.items():
        require_intact(data.keys().isdisjoint(file.data), f"{file_name} repeats a tensor of another file")
        data |= file.data
    return data
