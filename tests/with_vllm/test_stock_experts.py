"""Stock vLLM loads the experts that `expand` has unstacked."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

import tessera
from support.vllm_models import save_servable_architecture
from tessera.checkpoint.decode import load_quantized_weight
from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.runtime import Target
from tessera.format.inventory import group_by_launch
from tessera.kernels.weights import dequantize_weight
from tessera.serving.vllm.client import build_engine_environment, build_engine_options

MODELS = {
    "granitemoe": {},
    "llama4": {},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128},
}
# vLLM's CPU build has no kernel for these experts, so the script selects none, and stops when the weights are loaded.
LOAD_SCRIPT = """
import contextlib, importlib, json, sys, vllm
from safetensors.torch import save_file
package = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
module = importlib.import_module(f"{package}.compressed_tensors_moe_w8a8_fp8")
module.select_fp8_moe_backend = lambda **_: (None, None)

def save_weights(method, layer):
    weights = {"gate_up_proj": layer.w13_weight.float() * layer.w13_weight_scale}
    weights["down_proj"] = layer.w2_weight.float() * layer.w2_weight_scale
    save_file(weights, options["model"] + ".safetensors")
    raise SystemExit

module.CompressedTensorsW8A8Fp8MoEMethod.process_weights_after_loading = save_weights
for options in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit):
        vllm.LLM(**options)
"""


@pytest.mark.slow
def test_stock_vllm_loads_the_decoded_weights_of_unstacked_experts(tmp_path, vllm_python):
    target = Target("vllm", "resident", "cuda" if torch.cuda.is_available() else "cpu")
    for name, overrides in MODELS.items():
        model = save_servable_architecture(name, tmp_path / name, num_hidden_layers=1, **overrides)
        tessera.encode(model, rung="fp8@4", recipe="plain", out=model / "plain", calibration_tokens=256, device="cpu")
        tessera.expand(model / "plain", out=model / "stock")
    options = [build_engine_options(tmp_path / name / "stock", target, 64) for name in MODELS]
    environment = build_engine_environment(target) | {"VLLM_PLUGINS": ""}
    subprocess.run([vllm_python, "-P", "-c", LOAD_SCRIPT, json.dumps(options)], env=environment, check=True)

    for name in MODELS:
        checkpoint = Checkpoint(tmp_path / name / "plain")
        expected = {}
        for launch, experts in group_by_launch(checkpoint.manifest.matrices).items():
            if len(experts) > 1:
                weights = [load_quantized_weight(checkpoint, member) for members in experts for member in members]
                rows = torch.cat([dequantize_weight(weight) for weight in weights])
                expected[launch.rpartition(".")[2]] = rows.unflatten(0, (len(experts), -1))
        torch.testing.assert_close(load_file(tmp_path / name / "stock.safetensors"), expected, rtol=0, atol=0)
