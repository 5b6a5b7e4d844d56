"""The registry of engine providers."""

import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tessera.contracts.runtime import Target, load_runtime_contract
from tessera.errors import InputError
from tessera.serving.engine import ENGINES, start_engine
from tessera.serving.identity import build_serving_scope, get_runtime_identity
from tessera.serving.vllm.interpreter import is_vllm_installed

IDENTITY_SCRIPT = """
import sys
from contextlib import suppress
from tessera.errors import InputError
from tessera.serving.engine import ENGINES
from tessera.serving.identity import get_runtime_identity
for name in ENGINES:
    with suppress(InputError):  # the engine is not installed
        get_runtime_identity(name, "cpu")
print(*sys.modules)
"""


@pytest.fixture
def custom_target(monkeypatch):
    """A target whose engine is in the runtime contract, but has no provider."""
    engines = load_runtime_contract()["engines"]
    monkeypatch.setitem(engines, "custom", engines["torch"])
    return Target("custom", "streamed", "cpu")


def test_every_engine_in_the_contract_has_a_provider():
    assert ENGINES.keys() == load_runtime_contract()["engines"].keys()


def test_engine_without_a_provider_is_rejected(custom_target, tmp_path):
    message = "'custom' has no implementation. Use one of: torch, vllm"
    with pytest.raises(InputError, match=message):
        get_runtime_identity("custom", "cpu")
    with pytest.raises(InputError, match=message):
        start_engine(tmp_path, custom_target, 8, tmp_path / "log", lambda: None)


def test_registered_provider_identifies_and_starts_its_engine(custom_target, tmp_path, monkeypatch):
    provider = SimpleNamespace(
        get_identity=lambda device: {"engine": "custom", "device": device},
        start_engine=lambda *arguments: nullcontext(arguments),
    )
    monkeypatch.setitem(ENGINES, "custom", provider)
    assert build_serving_scope(custom_target).runtime == {"engine": "custom", "device": "cpu"}
    arguments = (tmp_path, custom_target, 8, tmp_path / "log", lambda: None, 4)
    with start_engine(*arguments) as received_arguments:
        assert received_arguments == arguments


def test_identity_lookup_imports_no_heavy_library():
    imported_modules = set(subprocess.check_output([sys.executable, "-c", IDENTITY_SCRIPT], text=True).split())
    assert "tessera.serving.torch_provider" in imported_modules
    assert not imported_modules & {"torch", "transformers", "numba", "triton", "vllm"}


def test_directory_named_vllm_is_not_an_installation(tmp_path, monkeypatch):
    expected = is_vllm_installed()
    (tmp_path / "vllm").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert is_vllm_installed() == expected
