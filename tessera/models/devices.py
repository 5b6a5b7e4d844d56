"""Device selection, memory limits and transfers. It does not import Transformers, which takes seconds."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from tessera.errors import InputError

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: cgroup v2, then v1
MAX_PINNED_BYTES = 2**26  # for one transfer. torch caches pinned buffers, and never frees them


def choose_device(name: str | None) -> torch.device:
    """Return the device called `name`. For None, return CUDA if it is available and otherwise the CPU.

    Raises:
        InputError: `name` is neither "cpu" nor "cuda", or CUDA is unavailable.
    """
    if name not in (None, "cpu", "cuda"):
        raise InputError(f"There is no device {name!r}. Use cpu or cuda; CUDA_VISIBLE_DEVICES selects the GPU.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("torch detects no CUDA device. Use --device cpu, or install a CUDA build of torch.")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def _read_cgroup_limits() -> list[int]:
    """Read the memory limits of this process's cgroups and of their ancestors, in bytes."""
    if not CGROUP_MEMBERSHIP.exists():
        return []
    limits = []
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_LIMIT_FILES:
            continue
        cgroup = Path(name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            path = CGROUP_ROOT / controller / ancestor / CGROUP_LIMIT_FILES[controller]
            with suppress(OSError, ValueError):  # a container mounts only its own cgroup, and "max" means no limit
                limits.append(int(path.read_text()))
    return limits


def get_memory_bytes(device: torch.device) -> int:
    """Return the total memory of `device`. For the CPU, that is the physical memory or a lower cgroup limit."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_bytes, *_read_cgroup_limits()])


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy of the host `tensor` on `device`. A memory-mapped `tensor` has been read when this returns.

    Through a pinned buffer, all of torch's threads read the pages, and the transfer overlaps the next read.
    """
    if device.type == "cuda" and 0 < tensor.nbytes <= MAX_PINNED_BYTES:
        buffer = torch.empty_like(tensor, pin_memory=True)
        return buffer.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device, copy=True)
