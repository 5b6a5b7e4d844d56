"""tessera-quant's checkpoints, truncated ladders, sharded checkpoints and compressed-tensors exports in vLLM."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import tessera
from support.original_units import LLAMA_MODULES, VECTORS, convert_to_original_format
from support.tiny import save_tiny_model
from support.vllm_loads import TOKENS, compute_vllm_logits
from tessera.contracts.runtime import Target
from tessera.gates.divergence import compute_token_kl
from tessera.serving.torch_engine import TorchEngine
from tessera.serving.vllm.client import build_engine_environment, build_engine_options

ENCODE_OPTIONS = {"calibration_tokens": 512, "device": "cpu"}
# vLLM serves the W8A8 export. It has no NVFP4 kernel for the CPU, so compressed-tensors dequantizes the NVFP4 export.
EXPORT_SCRIPT = """
import json, sys, torch, transformers, vllm
from safetensors.torch import save_file
options, tokens, nvfp4_directory, output_path = json.loads(sys.argv[1])
sampling_params = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0)
(output,) = vllm.LLM(**options).generate({"prompt_token_ids": tokens}, sampling_params)
logprobs = torch.tensor([step[token].logprob for step, token in zip(output.prompt_logprobs[1:], tokens[1:])])
assert "tessera" not in sys.modules
config = transformers.CompressedTensorsConfig(run_compressed=False)
model = transformers.AutoModelForCausalLM.from_pretrained(nvfp4_directory, quantization_config=config)
weights = {name: weight for name, weight in model.state_dict().items() if name.endswith("proj.weight")}
save_file({"logprobs": logprobs} | weights, output_path)
"""


@torch.inference_mode()
def compute_expected_logits(checkpoint):
    return TorchEngine(checkpoint, Target("torch", "resident", "cpu")).compute_logits(TOKENS)[0]


def copy_with_larger_vocabulary(checkpoint, output_directory):
    """Copy the units of `checkpoint`, and triple its vocabulary so that every id in TOKENS is valid."""
    tensors = load_file(checkpoint / "model.safetensors")
    tensors |= {name: tensors[name].repeat(3, 1) for name in ("lm_head.weight", "model.embed_tokens.weight")}
    config = json.loads((checkpoint / "config.json").read_text())
    output_directory.mkdir()
    save_file(tensors, output_directory / "model.safetensors", {"format": "pt"})
    (output_directory / "config.json").write_text(json.dumps(config | {"vocab_size": 3 * config["vocab_size"]}))
    return output_directory


@pytest.mark.slow
def test_original_checkpoints_and_a_sharded_truncated_ladder_match_transformers(tmp_path, vllm_python):
    mixtral = save_tiny_model("mixtral", tmp_path / "mixtral")
    tessera.encode(mixtral, ladder="2,3,4", include="head,embeddings", out=tmp_path / "ladder", **ENCODE_OPTIONS)
    tessera.truncate(tmp_path / "ladder", bits=3, out=tmp_path / "truncated")
    tessera.shard(tmp_path / "truncated", ranks=2, expert_parallel=True, out=tmp_path / "sharded")
    checkpoints = {
        "sharded": tmp_path / "sharded",
        "original": convert_to_original_format(save_tiny_model("llama", tmp_path / "original"), LLAMA_MODULES),
    }
    if VECTORS.is_dir():
        checkpoints["original experts"] = copy_with_larger_vocabulary(VECTORS / "tiny-moe", tmp_path / "experts")

    max_kl = 3e-3 if torch.cuda.is_available() else 1e-4
    cases = {name: (checkpoint, {}) for name, checkpoint in checkpoints.items()}
    for name, logits in compute_vllm_logits(vllm_python, tmp_path, cases).items():
        assert not isinstance(logits, str), logits
        assert compute_token_kl(compute_expected_logits(checkpoints[name]), logits).median() < max_kl, name


@pytest.mark.slow
@pytest.mark.parametrize("w8a8_family", ["fp8", "int8"])
def test_compressed_tensors_exports_load_without_the_plugin(llama, tmp_path, vllm_python, w8a8_family):
    for family in w8a8_family, "nvfp4":
        tessera.encode(llama, rung=f"{family}@3", recipe="plain", out=tmp_path / family, **ENCODE_OPTIONS)
        tessera.expand(tmp_path / family, out=tmp_path / f"export-{family}")
    target = Target("vllm", "resident", "cuda" if torch.cuda.is_available() else "cpu")
    options = build_engine_options(tmp_path / f"export-{w8a8_family}", target, TOKENS.shape[1])
    options["dtype"] = "bfloat16"
    output_path = tmp_path / "output.safetensors"
    arguments = json.dumps([options, TOKENS[0].tolist(), str(tmp_path / "export-nvfp4"), str(output_path)])
    environment = build_engine_environment(target) | {"VLLM_PLUGINS": ""}
    subprocess.run([vllm_python, "-P", "-c", EXPORT_SCRIPT, arguments], env=environment, check=True)
    nvfp4_weights = load_file(output_path)
    logprobs = nvfp4_weights.pop("logprobs")

    expected_logits = compute_expected_logits(tmp_path / w8a8_family)
    expected_logprobs = expected_logits.log_softmax(-1)[:-1].gather(1, TOKENS[0, 1:, None])
    assert (logprobs - expected_logprobs[:, 0]).abs().mean() < 0.06

    tessera.decode(tmp_path / "nvfp4", out=tmp_path / "decoded")
    decoded_tensors = load_file(tmp_path / "decoded/model.safetensors")
    expected_weights = {name: decoded_tensors[name] for name in nvfp4_weights}
    assert len(nvfp4_weights) == 14
    torch.testing.assert_close(nvfp4_weights, expected_weights, rtol=0.02, atol=0, check_dtype=False)
