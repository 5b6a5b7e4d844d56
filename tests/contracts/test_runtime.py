import pytest

from tessera.contracts.runtime import Target, load_runtime_contract, validate_servable
from tessera.errors import CheckError, InputError
from tessera.format.rungs import FAMILIES, FP8, Rung


def test_target_serializes_with_the_stored_keys():
    target = Target("vllm", "resident", "cuda", compiled=True, ranks=2)
    assert target.to_dict() == {"engine": "vllm", "mode": "resident", "device": "cuda", "compiled": True, "ranks": 2}
    assert Target(**target.to_dict()) == target


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"engine": "other"}, "no engine 'other'. Use one of: torch, vllm"),
        ({"mode": "other"}, "no mode 'other'. Use one of: streamed, resident"),
        ({"device": "mps"}, "no device 'mps'. Use one of: cpu, cuda"),
        ({"compiled": True}, "--compiled requires --engine vllm"),
        ({"ranks": 2}, "--ranks requires --engine vllm"),
        ({"engine": "vllm", "ranks": 0}, "Use --ranks 1 to 64"),
    ],
)
def test_unsupported_target_is_rejected_with_a_remedy(overrides, message):
    with pytest.raises(InputError, match=message):
        Target(**{"engine": "torch", "mode": "streamed", "device": "cpu"} | overrides)


def test_admission_follows_the_contract(monkeypatch):
    target = Target("torch", "resident", "cpu")
    validate_servable(
        {str(q): Rung(f, q) for f in FAMILIES.values() for q in (f.q256_range[0], f.q256_range[-1])}, target
    )
    monkeypatch.setitem(load_runtime_contract()["engines"]["torch"]["q256"], "fp8", [512, 1024])
    with pytest.raises(CheckError, match="m at fp8@5 is readable but not servable"):
        validate_servable({"m": Rung(FP8, 1280)}, target)
