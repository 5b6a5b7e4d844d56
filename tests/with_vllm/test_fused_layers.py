"""The fused ops engage in the vLLM that pip installs, in its own models and its Transformers backend."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.tiny import save_tiny_model
from support.vllm_models import encode_model
from tessera.serving.vllm.interpreter import PRIVACY_ENVIRONMENT

WHEEL_DIRECTORY = os.environ.get("TESSERA_VLLM_WHEEL_DIRECTORY")
SCRIPT = Path(__file__).parents[1] / "support" / "vllm_fused_layers.py"


@pytest.mark.slow
@pytest.mark.skipif(not WHEEL_DIRECTORY, reason="needs vLLM's wheel from PyPI, which `make test-slow` unpacks")
@pytest.mark.parametrize(
    ("model_type", "class_name"), [("llama", "TransformersForCausalLM"), ("qwen3", "Qwen3ForCausalLM")]
)
def test_compiled_model_runs_each_layer_as_one_chain(model_type, class_name, tmp_path, vllm_python):
    checkpoint = encode_model(save_tiny_model(model_type, tmp_path / "model"))
    search_path = os.pathsep.join(filter(None, [WHEEL_DIRECTORY, os.environ.get("PYTHONPATH")]))
    overrides = {"PYTHONPATH": search_path, "VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
    overrides["CUDA_VISIBLE_DEVICES"] = ""  # otherwise vLLM disables Triton, for lack of a driver
    overrides["VLLM_CACHE_ROOT"] = str(tmp_path / "cache")
    command = [vllm_python, "-P", SCRIPT, checkpoint, tmp_path]
    output = subprocess.check_output(command, env=os.environ | PRIVACY_ENVIRONMENT | overrides, text=True)
    result = json.loads(output.splitlines()[-1])
    assert result["model"] == class_name
    # Each of the two layers has a chain. Only the first and the last norm, and the first qkv_proj, are outside them.
    counts = [result["calls"].get(f"tessera::{name}", 0) for name in ("chain", "norm", "add_norm", "part", "gate")]
    assert counts == [2, 1, 1, 1, 0]
    assert result["error"] < 1e-3
