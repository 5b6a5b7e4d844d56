import pytest

from tessera.contracts.scope import ServingScope
from tessera.ledger.explain import format_promote_command


def build_serving_scope(engine, architecture, execution):
    return ServingScope({"engine": engine}, architecture, "streamed", execution, 1)


@pytest.mark.parametrize(
    ("recorded", "engine", "device_type", "expected"),
    [
        (("vllm", "sm_90", "eager"), "vllm", "cuda", False),
        (("vllm", "x86_64", "compiled"), "vllm", "cpu", True),
        (("vllm", "x86_64", "eager"), "vllm", "cuda", True),
        (("vllm", "sm_90", "compiled"), "vllm", "cpu", False),
        (("torch", "sm_90", "eager"), "vllm", "cuda", True),
        (("vllm", "sm_90", "compiled"), "torch", "cuda", False),
    ],
)
def test_execution_carries_over_only_within_an_engine_and_device_type(recorded, engine, device_type, expected):
    assert build_serving_scope(*recorded).build_target(engine, device_type).compiled is expected


@pytest.mark.parametrize(
    ("recorded", "expected_suffix"),
    [
        (("vllm", "sm_90", "eager"), "--device cuda --eager"),
        (("vllm", "x86_64", "compiled"), "--device cpu --compiled"),
        (("vllm", "x86_64", "eager"), "--device cpu"),
        (("torch", "sm_90", "eager"), "--device cuda"),
    ],
)
def test_suggested_command_reproduces_the_execution(recorded, expected_suffix):
    assert format_promote_command("model", [], build_serving_scope(*recorded).to_dict()).endswith(expected_suffix)
