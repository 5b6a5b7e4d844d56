"""Loading checkpoints with `AutoModelForCausalLM.from_pretrained`."""

import copy
import json
import math
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import tessera.transformers  # noqa: F401
from support.architectures import save_architecture
from support.hub_server import serve_hub
from support.vllm_models import encode_model
from tessera.contracts.runtime import Target
from tessera.errors import FormatError, InputError
from tessera.gates.divergence import compute_token_kl
from tessera.serving.movable import MovableModule

PROMPT = torch.randint(300, (1, 5), generator=torch.Generator().manual_seed(0))


def test_transformers_loads_and_generates(encoded, monkeypatch):
    monkeypatch.setenv("TESSERA_SERVE_MODE", "resident")
    model = AutoModelForCausalLM.from_pretrained(encoded)
    assert model.generate(PROMPT, min_new_tokens=4, max_new_tokens=4).shape == (1, 9)
    allowed_routes = Target("torch", "resident", "cpu").get_allowed_routes("fp8")
    assert set(model.model.layers[0].mlp.up_proj.routes) <= set(allowed_routes)


@pytest.mark.parametrize(
    ("filename", "message"),
    [("model.safetensors", r"model\..*does not match its digest"), ("tessera.json", "tessera.json")],
)
def test_corrupt_checkpoint_does_not_load(copied, filename, message):
    content = bytearray((copied / filename).read_bytes())
    content[len(content) // 2] ^= 1
    (copied / filename).write_bytes(content)
    with pytest.raises(FormatError, match=message):
        AutoModelForCausalLM.from_pretrained(copied)


def test_checkpoint_with_a_missing_tensor_does_not_load(copied):
    tensors = {name: tensor.clone() for name, tensor in load_file(copied / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, copied / "model.safetensors", {"format": "pt"})
    with pytest.raises(FormatError, match=r"model\.norm\.weight is missing"):
        AutoModelForCausalLM.from_pretrained(copied)


@pytest.fixture(scope="module")
def expected_logits(encoded):
    return compute_logits(AutoModelForCausalLM.from_pretrained(encoded))


@pytest.fixture(scope="module")
def biased_checkpoint(tmp_path_factory):
    """A checkpoint with biased projections, biased experts, and an encoded head that is also the embedding."""
    directory = tmp_path_factory.mktemp("biased") / "model"
    model = save_architecture("gpt_oss", directory, num_hidden_layers=2, tie_word_embeddings=True)
    return encode_model(model, {"default": "bf16@3", "units": {"lm_head": "bf16@4"}})


@torch.no_grad()
def compute_logits(model):
    return model(PROMPT.to(model.device)).logits.float().cpu()


def test_hub_name_loads_from_a_cold_cache_with_the_callers_options(encoded, expected_logits, tmp_path):
    options = {"cache_dir": tmp_path / "cache", "token": "hf_example"}
    with serve_hub(tmp_path / "hub") as hub:
        commit = hub.add_directory("owner/checkpoint", encoded)
        hub.add_commit("owner/checkpoint", {"README.md": b"A later commit."})
        model = AutoModelForCausalLM.from_pretrained("owner/checkpoint", revision=commit, **options)
        assert torch.equal(compute_logits(model), expected_logits)
        manifest_headers = [headers for _, path, headers in hub.requests if path.endswith("/tessera.json")]
        assert {headers["authorization"] for headers in manifest_headers} == {"Bearer hf_example"}

        hub.requests.clear()
        AutoModelForCausalLM.from_pretrained("owner/checkpoint", revision=commit, local_files_only=True, **options)
        assert not hub.requests


def test_hub_repository_with_a_missing_file_is_rejected_by_name(copied, tmp_path):
    (copied / "tokenizer.json").unlink()
    with serve_hub(tmp_path / "hub") as hub:
        hub.add_directory("owner/checkpoint", copied)
        with pytest.raises(OSError, match=r"tokenizer\.json"):
            AutoModelForCausalLM.from_pretrained("owner/checkpoint")


def test_inferred_device_map_counts_the_encoded_bytes(encoded, expected_logits, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(encoded, device_map="auto", max_memory={"cpu": 2**30})
    assert torch.equal(compute_logits(model), expected_logits)
    assert not any(parameter.is_meta for parameter in model.parameters())

    held_bytes = sum(sizes["held"] for sizes in model.hf_quantizer.telemetry.get_memory_usage().values())
    max_memory = {"cpu": model.get_memory_footprint() + held_bytes // 2}
    with pytest.raises(InputError, match=r"model\.layers\.\d.* on the disk"):
        AutoModelForCausalLM.from_pretrained(encoded, device_map="auto", max_memory=max_memory, offload_folder=tmp_path)


def test_encoded_modules_work_beside_offloaded_ones(biased_checkpoint, tmp_path):
    expected = compute_logits(AutoModelForCausalLM.from_pretrained(biased_checkpoint))
    device_map = dict.fromkeys(["model.embed_tokens", "model.layers", "model.rotary_emb", "lm_head"], "cpu")
    model = AutoModelForCausalLM.from_pretrained(
        biased_checkpoint, device_map=device_map | {"model.norm": "disk"}, offload_folder=tmp_path
    )
    assert torch.equal(compute_logits(model), expected)


def test_copied_model_can_rebuild_its_modules_and_change_dtype(biased_checkpoint):
    model = AutoModelForCausalLM.from_pretrained(biased_checkpoint, dtype=torch.float32)
    expected = compute_logits(model)
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, MovableModule):
            module.rebuild(torch.device("cpu"))
    assert torch.equal(compute_logits(model.to("cpu")), expected)
    assert compute_token_kl(expected, compute_logits(model.to(torch.bfloat16))).median() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["streamed", "resident"])
def test_model_moves_to_the_gpu_and_back(biased_checkpoint, mode, monkeypatch):
    monkeypatch.setenv("TESSERA_SERVE_MODE", mode)
    model = AutoModelForCausalLM.from_pretrained(biased_checkpoint, dtype=torch.float32)
    expected = compute_logits(model)
    assert compute_token_kl(expected, compute_logits(model.to("cuda"))).median() < 1e-3
    assert {module.device.type for module in model.modules() if isinstance(module, MovableModule)} == {"cuda"}
    assert torch.equal(compute_logits(model.cpu()), expected)


@pytest.mark.gpu
def test_each_layer_runs_on_the_device_that_the_map_names(biased_checkpoint):
    expected = compute_logits(AutoModelForCausalLM.from_pretrained(biased_checkpoint, dtype=torch.float32))
    second_device = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], "cuda:0")
    device_map |= dict.fromkeys(["model.layers.1", "lm_head"], second_device)
    model = AutoModelForCausalLM.from_pretrained(biased_checkpoint, dtype=torch.float32, device_map=device_map)
    assert [str(layer.mlp.experts.down_proj.device) for layer in model.model.layers] == ["cuda:0", second_device]
    assert compute_token_kl(expected, compute_logits(model)).median() < 1e-3


def test_pipeline_generates_what_the_model_does(encoded):
    generator = pipeline("text-generation", model=str(encoded))
    (output,) = generator("abc", do_sample=False, max_new_tokens=4, return_tensors=True)
    prompt = generator.tokenizer("abc", return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(encoded).to(generator.device)
    expected = model.generate(prompt.to(model.device), do_sample=False, max_new_tokens=4)
    assert output["generated_token_ids"] == expected[0].tolist()


@pytest.mark.slow
def test_lm_eval_scores_a_checkpoint_with_its_hugging_face_backend(biased_checkpoint, tmp_path):
    pytest.importorskip("lm_eval")
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": "abc", "target": "def"}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "text",
        "doc_to_target": "target",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "tessera.transformers", "lm_eval", "--model", "hf", "--device", "cpu"]
    command += ["--model_args", f"pretrained={biased_checkpoint},dtype=float32"]
    command += ["--tasks", tmp_path / "local.yaml", "--output_path", tmp_path / "results"]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    (results_path,) = (tmp_path / "results").rglob("results*.json")
    perplexity = json.loads(results_path.read_text())["results"]["local"]["perplexity,none"]

    tokens = AutoTokenizer.from_pretrained(biased_checkpoint)("abcdef", return_tensors="pt").input_ids
    logits = AutoModelForCausalLM.from_pretrained(biased_checkpoint, dtype=torch.float32)(tokens).logits
    expected_loss = torch.nn.functional.cross_entropy(logits[0, -4:-1], tokens[0, -3:], reduction="sum")
    assert math.log(perplexity) == pytest.approx(expected_loss.item(), abs=0.01)
