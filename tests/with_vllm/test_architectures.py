"""The vLLM column of the manual's table of architectures, and `promote --engine vllm` for one model of each kind."""

import pytest
import torch

from support.architectures import read_architecture_table
from support.promoting import run_promotion
from support.tiny import generate_prose
from support.vllm_loads import TARGET, TOKENS, list_selected_cases, run_vllm_cases
from support.vllm_models import encode_model, save_servable_architecture
from support.vllm_tasks import PREFILL_LENGTH, prefill_and_decode
from tessera.checkpoint.manifest import read_manifest
from tessera.contracts.census import find_census_errors
from tessera.contracts.runtime import Target
from tessera.format.inventory import group_by_launch
from tessera.gates.divergence import compute_token_kl
from tessera.serving.torch_engine import TorchEngine
from tessera.serving.vllm.client import build_engine_options

pytestmark = pytest.mark.slow

ARCHITECTURES = [name for name, row in read_architecture_table().items() if row["vLLM"] == "yes"]
ARCHITECTURES += ["nemotron_h"]  # on a CPU, `prefill_and_decode` lifts vLLM's restriction
ARCHITECTURES += ["lfm2_moe", "deepseek_v32"] if torch.cuda.is_available() else []
MAX_KL_BY_DTYPE = {"float32": 2e-5, "bfloat16": 1e-3}


@pytest.fixture(scope="module")
def results(request, tmp_path_factory, vllm_python):
    """The checkpoint and the result in vLLM of each architecture whose test is selected."""
    checkpoints = {
        name: encode_model(save_servable_architecture(name, tmp_path_factory.mktemp(name) / "model"))
        for name in list_selected_cases(request)
    }
    cases = {name: (checkpoint, {}) for name, checkpoint in checkpoints.items()}
    outputs = run_vllm_cases(vllm_python, tmp_path_factory.mktemp("results"), cases, prefill_and_decode)
    return {name: (checkpoints[name], output) for name, output in outputs.items()}


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.inference_mode()
def test_architecture_matches_transformers_and_passes_the_census(results, name):
    checkpoint, output = results[name]
    assert not isinstance(output, str), output
    expected = TorchEngine(checkpoint, Target("torch", "streamed", "cpu")).compute_logits(TOKENS)[0]
    max_kl = MAX_KL_BY_DTYPE[build_engine_options(checkpoint, TARGET, 1)["dtype"]]
    assert compute_token_kl(expected, output["prefill"]).median() < max_kl
    assert compute_token_kl(expected[PREFILL_LENGTH:], output["decode"]).median() < max_kl
    manifest = read_manifest(checkpoint)
    declared = {name: manifest.rungs[experts[0][0]] for name, experts in group_by_launch(manifest.matrices).items()}
    assert find_census_errors(declared, output["routes"], TARGET) == []


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe"])  # latent attention; a wrapper of hybrid attention
def test_promote_attests_a_checkpoint_in_vllm(name, tmp_path, home, vllm_python):
    model = save_servable_architecture(name, tmp_path / "model", num_hidden_layers=2)
    for seed, text_name in enumerate(["calibration.txt", "evaluation.txt"]):
        (tmp_path / text_name).write_text(generate_prose(seed), encoding="utf-8")
    texts = {"calibration": tmp_path / "calibration.txt", "eval_text": tmp_path / "evaluation.txt"}
    report = run_promotion(model, rung="fp8@4", engine="vllm", **texts)
    assert report["verdict"] == "pass"
