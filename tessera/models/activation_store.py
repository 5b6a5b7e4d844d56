"""Storage for activations between layers: in device memory up to a capacity, and on disk beyond it."""

import shutil
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

DEVICE_CAPACITY_BYTES = {"cpu": 2**26, "cuda": 2**32}


class _SpilledTensor(NamedTuple):
    path: Path
    dtype: torch.dtype
    shape: torch.Size


class ActivationStore:
    """A mapping from keys to detached tensors on `device`. Use it as a context manager.

    Args:
        directory: Holds the tensors that exceed the capacity. Emptied on entry and deleted on exit.
        device: The device of the stored and the returned tensors.
        capacity_bytes: The limit on the tensors that stay on `device`. The default is DEVICE_CAPACITY_BYTES.
    """

    def __init__(self, directory: Path, device: torch.device, *, capacity_bytes: int | None = None) -> None:
        self.directory = directory
        self.device = device
        self._free_bytes = DEVICE_CAPACITY_BYTES[device.type] if capacity_bytes is None else capacity_bytes
        self._device_tensors: dict[Hashable, Tensor] = {}
        self._spilled_tensors: dict[Hashable, _SpilledTensor] = {}
        self._file_count = 0

    def __enter__(self) -> Self:
        shutil.rmtree(self.directory, ignore_errors=True)  # a killed run may have left files
        self.directory.mkdir(parents=True)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._device_tensors.clear()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _allocate_buffer(self, size_bytes: int) -> Tensor:
        """Allocate a host buffer. Pinning it makes transfers to and from a GPU several times as fast."""
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        del self[key]
        if tensor.nbytes <= self._free_bytes:
            self._device_tensors[key] = tensor.detach()
            self._free_bytes -= tensor.nbytes
            return
        self._file_count += 1
        path = self.directory / str(self._file_count)
        buffer = self._allocate_buffer(tensor.nbytes)
        buffer.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        path.write_bytes(buffer.numpy().data)
        self._spilled_tensors[key] = _SpilledTensor(path, tensor.dtype, tensor.shape)

    def __getitem__(self, key: Hashable) -> Tensor:
        if key in self._device_tensors:
            return self._device_tensors[key]
        path, dtype, shape = self._spilled_tensors[key]
        buffer = self._allocate_buffer(shape.numel() * dtype.itemsize)
        with path.open("rb") as file:
            if file.readinto(buffer.numpy().data) != len(buffer):
                raise OSError(f"{path} is shorter than the {len(buffer)} bytes that were written to it")
        return buffer.to(self.device, non_blocking=True).view(dtype).view(shape)

    def gather_rows(self, key: Hashable, row_indices: Tensor) -> Tensor:
        """Return `self[key][row_indices]`. From a tensor on disk, only those rows are read."""
        if key in self._device_tensors:
            return self._device_tensors[key].index_select(0, row_indices)
        path, dtype, shape = self._spilled_tensors[key]
        mapped_tensor = torch.from_file(str(path), size=shape.numel(), dtype=dtype).view(shape)
        return mapped_tensor.index_select(0, row_indices.cpu()).to(self.device)

    def __delitem__(self, key: Hashable) -> None:
        """Remove the tensor of `key`. A missing key is ignored."""
        if key in self._device_tensors:
            self._free_bytes += self._device_tensors.pop(key).nbytes
        elif key in self._spilled_tensors:
            self._spilled_tensors.pop(key).path.unlink()
