"""MTP drafters and LoRA adapters give what they give on the dequantized checkpoint."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import tessera
from support.tiny import edit_json
from support.vllm_loads import TOKENS, list_selected_cases, run_vllm_cases
from support.vllm_models import encode_model, save_servable_architecture
from support.vllm_tasks import ADAPTER_SUFFIX, PREFIX_LENGTHS, generate_with_drafter, predict_with_adapter
from tessera.gates.divergence import compute_token_kl
from tessera.models.loading import compute_logits, load_model

pytestmark = pytest.mark.slow

LAYER_COUNT = 2
HIDDEN_SIZE = 128
LORA_RANK = 8
CPU = torch.device("cpu")
PLAN = {"default": "bf16@3", "units": {"lm_head": "bf16@4"}}
SPECULATIVE_OPTIONS = {
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    "enable_prefix_caching": False,  # of recurrent state, it needs a Triton kernel that the CPU build lacks
}
# The model type, the modules that the adapter targets, and options for vLLM.
LORA_CASES = {
    "dense": ("llama", r"_proj$|lm_head", {}),
    "experts": ("qwen3_moe", r"experts.*_proj$|q_proj", {}),
    "stacked_experts": ("gpt_oss", r"experts.*_proj$", {}),
}
if torch.cuda.device_count() != 1:
    LORA_CASES["two_ranks"] = ("qwen3_moe", r"experts.*_proj$", {"tensor_parallel_size": 2})


def encode_and_decode(model):
    """Return a checkpoint of `model`, and the ordinary model that it dequantizes to."""
    checkpoint = encode_model(model, PLAN)
    tessera.decode(checkpoint, out=model.with_name("decoded"), dtype="float32")
    return checkpoint, model.with_name("decoded")


def read_tensors(model):
    return {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}


def add_mtp_layer(model, model_type):
    """Store a copy of the last layer as an MTP layer, under the names that `model_type` uses on the hub."""
    tensors = read_tensors(model)
    torch.manual_seed(0)
    projection = (0.05 * torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE)).bfloat16()
    if model_type == "qwen3_next":
        layer_prefix = "mtp.layers.0."  # its index is also that of an encoded layer
        norm_names = ["mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"]
        tensors["mtp.fc.weight"] = projection
    else:
        layer_prefix = f"model.layers.{LAYER_COUNT}."
        norm_names = [layer_prefix + name for name in ("enorm", "hnorm", "shared_head.norm")]
        tensors[f"{layer_prefix}eh_proj.weight"] = projection
        tensors[f"{layer_prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{layer_prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    tensors |= {f"{name}.weight": torch.ones(HIDDEN_SIZE, dtype=torch.bfloat16) for name in norm_names}
    last_prefix = f"model.layers.{LAYER_COUNT - 1}."
    tensors |= {
        name.replace(last_prefix, layer_prefix): tensor.clone()
        for name, tensor in tensors.items()
        if name.startswith(last_prefix)
    }
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    edit_json(model / "config.json", num_nextn_predict_layers=1)


@pytest.fixture(scope="module")
def mtp_results(request, tmp_path_factory, vllm_python):
    """By model type and directory name, the result of the checkpoint and that of the dequantized model."""
    cases = {}
    for name in list_selected_cases(request):
        model = save_servable_architecture(
            name, tmp_path_factory.mktemp("mtp") / "model", num_hidden_layers=LAYER_COUNT
        )
        add_mtp_layer(model, name)
        cases |= {(name, path.name): (path, SPECULATIVE_OPTIONS) for path in encode_and_decode(model)}
    return run_vllm_cases(vllm_python, tmp_path_factory.mktemp("results"), cases, generate_with_drafter)


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_next"])
def test_mtp_drafts_and_generates_as_the_dequantized_model_does(mtp_results, name):
    actual = mtp_results[name, "checkpoint"]
    expected = mtp_results[name, "decoded"]
    assert not isinstance(actual, str), actual
    assert not isinstance(expected, str), expected
    assert compute_token_kl(expected["draft_logits"], actual["draft_logits"]).max() < 1e-3
    assert actual["tokens"][:4] == expected["tokens"][:4]  # later tokens may differ after a near tie


def save_adapter(checkpoint, decoded, module_pattern):
    """Save a random adapter of the matching modules beside `checkpoint`, in PEFT's format. Merge it into `decoded`."""
    torch.manual_seed(0)
    tensors = read_tensors(decoded)
    factors = {}
    for name, weight in tensors.items():
        module_name = name.removesuffix(".weight")
        if not re.search(module_pattern, module_name):
            continue
        if weight.dim() == 2:
            factor_a = 0.1 * torch.randn(LORA_RANK, weight.shape[1])
            factor_b = 0.1 * torch.randn(len(weight), LORA_RANK)
            weight += factor_b @ factor_a
        else:  # gpt-oss stacks transposed experts, and PEFT nests the wrappers of one module's two parameters
            expert_count, column_count, row_count = weight.shape
            factor_a = 0.1 * torch.randn(expert_count, LORA_RANK, column_count)
            factor_b = 0.1 * torch.randn(row_count, LORA_RANK, expert_count)
            weight += torch.einsum("erc,ore->eco", factor_a, factor_b)
            factor_a, factor_b = factor_a.flatten(0, 1), factor_b.flatten(1)
            module_name = module_name.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
        factors[f"base_model.model.{module_name}.lora_A.weight"] = factor_a
        factors[f"base_model.model.{module_name}.lora_B.weight"] = factor_b
    save_file(tensors, decoded / "model.safetensors", {"format": "pt"})
    adapter = checkpoint.with_suffix(ADAPTER_SUFFIX)
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    target_modules = sorted({name.split(".")[-3] for name in factors})
    edit_json(adapter / "adapter_config.json", r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=target_modules)


@torch.inference_mode()
def predict_next_tokens(model):
    return compute_logits(load_model(model, CPU), TOKENS)[0, [length - 1 for length in PREFIX_LENGTHS]]


@pytest.fixture(scope="module")
def lora_results(request, tmp_path_factory, vllm_python):
    """By case, vLLM's predictions without and with the adapter, and those of the dequantized and merged models."""
    cases = {}
    expected = {}
    for name in list_selected_cases(request):
        model_type, module_pattern, vllm_options = LORA_CASES[name]
        directory = tmp_path_factory.mktemp("lora") / "model"
        model = save_servable_architecture(model_type, directory, num_hidden_layers=LAYER_COUNT)
        checkpoint, decoded = encode_and_decode(model)
        base_logits = predict_next_tokens(decoded)
        save_adapter(checkpoint, decoded, module_pattern)
        expected[name] = torch.stack([base_logits, predict_next_tokens(decoded)])
        cases[name] = (checkpoint, vllm_options)
    results = run_vllm_cases(vllm_python, tmp_path_factory.mktemp("results"), cases, predict_with_adapter)
    return {name: (results[name], expected[name]) for name in cases}


@pytest.mark.parametrize("name", LORA_CASES)
def test_lora_matches_the_merged_model_in_a_mixed_batch(lora_results, name):
    actual, expected = lora_results[name]
    assert not isinstance(actual, str), actual
    adapter_effect = compute_token_kl(*expected).median()
    for actual_logits, expected_logits in zip(actual, expected, strict=True):
        assert compute_token_kl(expected_logits, actual_logits).median() < adapter_effect / 30
