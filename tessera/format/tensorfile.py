"""Safetensors files as raw bytes. The header is built here so that shapes alone determine a file's size."""

import json
import math
import mmap
import os
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from tessera.errors import FormatError

ITEM_BYTES = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 1),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 2),
    **dict.fromkeys(["U32", "I32", "F32"], 4),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 8),
}
LENGTH_PREFIX = struct.Struct("<Q")  # the length of the header's JSON
MAX_ALIGNMENT = 16
HUGE_PAGE_BYTES = 2**21  # a page fault may map this much around the address


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's safetensors type, which is a key of `ITEM_BYTES`, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return ITEM_BYTES[self.dtype] * self.element_count

    def to_dict(self) -> dict[str, Any]:
        """Serialize for a safetensors header or a manifest. The keys and their order are part of the stored format."""
        return {"dtype": self.dtype, "shape": list(self.shape)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Parse the `dtype` and `shape` of `record`, and ignore its other keys."""
        return cls(record["dtype"], tuple(map(int, record["shape"])))


def _build_header(specs: Mapping[str, TensorSpec]) -> tuple[bytes, list[str]]:
    """Return the header for `specs`, and the tensor names in file order.

    Tensors are sorted by the alignment that their sizes preserve, largest first, so that none needs padding.
    """
    names = sorted(specs, key=lambda name: (-math.gcd(specs[name].nbytes, MAX_ALIGNMENT), name))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        end = start + specs[name].nbytes
        entries[name] = specs[name].to_dict() | {"data_offsets": (start, end)}
        start = end
    header_json = json.dumps(entries, separators=(",", ":")).encode()
    header_json += b" " * (-(LENGTH_PREFIX.size + len(header_json)) % MAX_ALIGNMENT)
    return LENGTH_PREFIX.pack(len(header_json)) + header_json, names


def compute_file_bytes(specs: Mapping[str, TensorSpec]) -> int:
    """Return the size of the file that `write_tensors` writes for `specs`."""
    header, _ = _build_header(specs)
    return len(header) + sum(spec.nbytes for spec in specs.values())


def write_tensors(path: Path, specs: Mapping[str, TensorSpec], get_data: Callable[[str], bytes | memoryview]) -> None:
    """Write a safetensors file, and sync it to disk.

    Args:
        path: The file to write.
        specs: The tensors by name.
        get_data: Returns a tensor's bytes. It is called once for each name, so only one tensor need be in memory.

    Raises:
        FormatError: The size of a tensor's data differs from that of its spec.
    """
    header, names = _build_header(specs)
    with path.open("wb") as file:
        file.write(header)
        for name in names:
            written_bytes = file.write(get_data(name))
            if written_bytes != specs[name].nbytes:
                raise FormatError(f"{name} was priced at {specs[name].nbytes} bytes, but has {written_bytes}.")
        file.flush()
        os.fsync(file.fileno())


class TensorFile:
    """A safetensors file, memory-mapped copy-on-write.

    Attributes:
        header: The header's bytes, including the length prefix.
        specs: The type and shape of each tensor.
        data: A view of each tensor's bytes.
    """

    def __init__(self, path: Path) -> None:
        """Map the file at `path`, and raise FormatError if it is not valid safetensors."""
        try:
            # safe_open checks that the tensors cover the file without gaps or overlaps.
            with safe_open(path, "numpy"), path.open("rb") as file:
                self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (SafetensorError, OSError) as error:
            raise FormatError(f"{path} cannot be read as safetensors: {error}.") from error
        view = memoryview(self._mapping)
        data_start = LENGTH_PREFIX.size + LENGTH_PREFIX.unpack_from(view)[0]
        entries = json.loads(bytes(view[LENGTH_PREFIX.size : data_start]))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            if entry["dtype"] not in ITEM_BYTES:
                raise FormatError(f"{path}: {name} has the unsupported type {entry['dtype']}.")
        self._offsets = {name: data_start + entry["data_offsets"][0] for name, entry in entries.items()}
        self.header = view[:data_start]
        self.specs = {name: TensorSpec.from_dict(entry) for name, entry in entries.items()}
        self.data = {name: view[data_start:][slice(*entry["data_offsets"])] for name, entry in entries.items()}

    def release_pages(self) -> None:
        """Drop the pages read so far from this process's resident set. Views stay valid."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def release_tensor_pages(self, name: str) -> None:
        """Like `release_pages`, but only around the tensor `name`, so the cost does not grow with the file."""
        offset = self._offsets[name]
        start = min(offset, len(self._mapping) - 1) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        self._mapping.madvise(mmap.MADV_DONTNEED, start, offset - start + len(self.data[name]) + HUGE_PAGE_BYTES)
