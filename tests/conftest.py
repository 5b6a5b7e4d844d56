import json
import os
import shutil

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

VLLM_PYTHON = os.environ.get("TESSERA_VLLM_PYTHON")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """No test touches the user's own home, or a Prefect server of theirs."""
    os.environ.pop("PREFECT_API_URL", None)
    os.environ.pop("TESSERA_VLLM_PYTHON", None)  # the default engine stays `torch`, unless a test asks for vLLM
    os.environ["TESSERA_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def vllm_python():
    """Makes vLLM the default engine."""
    if VLLM_PYTHON is None:
        pytest.skip("needs vLLM, which `make test-vllm` sets up")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_VLLM_PYTHON", VLLM_PYTHON)
        yield VLLM_PYTHON


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """An empty home."""
    directory = tmp_path_factory.mktemp("own home's")
    monkeypatch.setenv("TESSERA_HOME", str(directory))
    return directory


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from support.tiny import build_tiny_model, save_model

    return save_model(build_tiny_model(), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def encoded(llama, tmp_path_factory):
    """A checkpoint of `llama` at fp8@4, which tests leave as it is."""
    import tessera

    out = tmp_path_factory.mktemp("encoded")
    tessera.encode(llama, rung="fp8@4", out=out, calibration_tokens=1024)
    return out


@pytest.fixture
def copied(encoded, tmp_path):
    return shutil.copytree(encoded, tmp_path / "copied")


@pytest.fixture(scope="session")
def proven(llama, tmp_path_factory):
    """A directory with a model and a home, and the reports of a plan that passes, one that fails, and a rung."""
    from support.promoting import HOSTILE_MODEL_NAME, run_promotion

    directory = tmp_path_factory.mktemp("proven")
    model = shutil.copytree(llama, directory / HOSTILE_MODEL_NAME)
    (directory / "bad.json").write_text('{"default": "fp8@4", "units": {"*.v_proj": "fp8@1", "*.q_proj": "fp8@5.5"}}')
    reports = {
        "plan": run_promotion(model, bits=4, home=directory / "home"),
        "bad": run_promotion(model, "gate", plan=directory / "bad.json", home=directory / "home"),
        "rung": run_promotion(model, rung="fp8@3", home=directory / "home"),
    }
    assert [report["verdict"] for report in reports.values()] == ["pass", "fail", "pass"]
    return directory, reports


@pytest.fixture(scope="session")
def split_policy(proven, tmp_path_factory):
    """A policy that the rung of `proven` passes on one text and fails on another, and those two texts."""
    from support.promoting import HOSTILE_MODEL_NAME, write_split_policy

    return write_split_policy(
        proven[0] / HOSTILE_MODEL_NAME, proven[1]["rung"]["checkpoint"], tmp_path_factory.mktemp("policy")
    )


@pytest.fixture
def reports(proven, home):
    """The reports of `proven`, with a copy of its home as the home."""
    shutil.copytree(proven[0] / "home", home, dirs_exist_ok=True)
    return proven[1]


@pytest.fixture
def cli(capsys):
    """Runs a command in this process: its exit status, its output (parsed after --json), and its errors."""
    from tessera.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments and out else out, err

    return run
