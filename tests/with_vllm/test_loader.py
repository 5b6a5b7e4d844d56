"""For each architecture, the plugin installs each unit where vLLM would have loaded the source's weight."""

import json
import shutil
from dataclasses import dataclass, field

import pytest
import torch

import tessera
from support.tiny import save_tiny_model
from support.vllm_loads import TOKENS, compute_vllm_logits
from tessera.contracts.runtime import Target
from tessera.gates.divergence import compute_token_kl
from tessera.serving.torch_engine import TorchEngine


@dataclass(frozen=True)
class Case:
    model_type: str
    plan: dict
    config_overrides: dict = field(default_factory=dict)
    vllm_options: dict = field(default_factory=dict)


# The plans use `bf16`, the family in which engines differ least.
UNIFORM_PLAN = {"default": "bf16@3"}
MIXED_PLAN = {"default": "bf16@3", "units": {"*.k_proj": "bf16@5", "*.1.mlp.*": "keep", "lm_head": "bf16@4"}}
CASES = {
    model_type: Case(model_type, UNIFORM_PLAN) for model_type in ("gemma3_text", "phi3", "gpt2", "qwen3_moe", "falcon")
} | {
    "kept modules and encoded head": Case("qwen2", MIXED_PLAN, {"tie_word_embeddings": False}),
    "tied head": Case("llama", MIXED_PLAN, {"tie_word_embeddings": True, "attention_bias": True}),
    "encoded embedding": Case("llama", {"default": "keep", "units": {"model.embed_tokens": "bf16@4"}}),
    "unaligned sizes": Case("llama", UNIFORM_PLAN, {"hidden_size": 288, "head_dim": 32, "intermediate_size": 172}),
    "kept experts": Case("granitemoe", {"default": "bf16@3", "units": {"*.0.*.experts.*": "keep"}}),
    "experts sharded inside cells": Case("qwen2_moe", UNIFORM_PLAN, vllm_options={"tensor_parallel_size": 2}),
    "expert parallelism": Case(
        "mixtral",
        {"default": "bf16@3", "units": {"lm_head": "bf16@4"}},
        {"num_key_value_heads": 1},
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    ),
}
if torch.cuda.is_available():  # vLLM's CPU build gives wrong logits for LFM2, even unencoded
    CASES["lfm2"] = Case("lfm2", UNIFORM_PLAN)
TWO_RANK_CASES = [name for name, case in CASES.items() if "tensor_parallel_size" in case.vllm_options]
ONE_RANK_CASES = [name for name in CASES if name not in TWO_RANK_CASES]
ENCODE_OPTIONS = {"calibration_tokens": 512, "device": "cpu"}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, vllm_python):
    """The checkpoint directory of each case."""
    directories = {}
    for name, case in CASES.items():
        directory = tmp_path_factory.mktemp("case")
        (directory / "plan.json").write_text(json.dumps(case.plan))
        model = save_tiny_model(case.model_type, directory / "model", **case.config_overrides)
        directories[name] = directory / "out"
        tessera.encode(model, plan=directory / "plan.json", out=directories[name], **ENCODE_OPTIONS)
    return directories


@pytest.fixture(scope="module")
def load_results(checkpoints, tmp_path_factory, vllm_python):
    """The logits of each one-rank case, and the traceback of each load that must fail."""
    corrupt_checkpoint = shutil.copytree(checkpoints["unaligned sizes"], tmp_path_factory.mktemp("corrupt") / "out")
    content = bytearray((corrupt_checkpoint / "model.safetensors").read_bytes())
    content[-1000] ^= 1
    (corrupt_checkpoint / "model.safetensors").write_bytes(content)

    cases = {name: (checkpoints[name], CASES[name].vllm_options) for name in ONE_RANK_CASES} | {
        "corrupt file": (corrupt_checkpoint, {}),
        "extra layer": (checkpoints["unaligned sizes"], {"hf_overrides": {"num_hidden_layers": 3}}),
        "unused biases": (checkpoints["tied head"], {"hf_overrides": {"attention_bias": False}}),
        "other load format": (checkpoints["unaligned sizes"], {"load_format": "dummy"}),
    }
    return compute_vllm_logits(vllm_python, tmp_path_factory.mktemp("results"), cases)


@torch.inference_mode()
def assert_logits_match_transformers(checkpoint, logits):
    assert not isinstance(logits, str), logits
    expected = TorchEngine(checkpoint, Target("torch", "streamed", "cpu")).compute_logits(TOKENS)[0]
    assert compute_token_kl(expected, logits).median() < (3e-4 if torch.cuda.is_available() else 2e-5)


@pytest.mark.parametrize("name", ONE_RANK_CASES)
def test_logits_match_transformers(checkpoints, load_results, name):
    assert_logits_match_transformers(checkpoints[name], load_results[name])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("corrupt file", "does not match its digest"),
        ("extra layer", "does not fill model.layers.2."),
        ("unused biases", "no parameter for the checkpoint's model.layers.0.self_attn.k_proj.bias"),
        ("other load format", "--load-format"),
    ],
)
def test_load_error_names_the_cause(load_results, name, message):
    assert message in load_results[name]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
@pytest.mark.parametrize("name", TWO_RANK_CASES)
def test_two_rank_logits_match_transformers(checkpoints, tmp_path, vllm_python, name):
    results = compute_vllm_logits(vllm_python, tmp_path, {name: (checkpoints[name], CASES[name].vllm_options)})
    assert_logits_match_transformers(checkpoints[name], results[name])


@pytest.mark.slow
@pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs four GPUs")
def test_four_ranks_serve_shards_whose_boundaries_fall_inside_cells(checkpoints, tmp_path, vllm_python):
    checkpoint = checkpoints["unaligned sizes"]
    tessera.shard(checkpoint, ranks=4, out=tmp_path / "sharded")
    cases = {"sharded": (tmp_path / "sharded", {"tensor_parallel_size": 4})}
    assert_logits_match_transformers(checkpoint, compute_vllm_logits(vllm_python, tmp_path, cases)["sharded"])
