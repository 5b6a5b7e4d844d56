"""A container's memory limit, under cgroups v1 and v2."""

import pytest
import torch

from tessera.models import devices


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/pods/job", {"pods/memory.max": 1000, "pods/job/memory.max": "max"}),
        ("4:memory:/docker/job\n3:cpu,cpuacct:/\n0::/", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_cgroup_memory_limit_is_respected(tmp_path, monkeypatch, membership, limits):
    for name, content in {"cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(devices, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(devices, "CGROUP_ROOT", tmp_path)
    assert devices.get_memory_bytes(torch.device("cpu")) == 1000
