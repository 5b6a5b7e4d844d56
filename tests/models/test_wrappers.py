"""Multimodal wrappers: the decoder is encoded, the towers are copied, and image prompts still work."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration, T5Config

import tessera
import tessera.transformers
from support.architectures import build_architecture_config, save_architecture
from support.round_trip import TOKENS, assert_round_trip, load_with_transformers
from support.tiny import edit_json, save_model
from tessera.errors import InputError
from tessera.gates.divergence import compute_token_kl
from tessera.models.loading import load_config, select_auto_class

SLOW_WRAPPERS = ["mistral3", "llava", "gemma3", "qwen3_5", "llama4", "kimi_k25", "qwen2_5_vl"]


def build_image_prompt(model, seed):
    """Return the inputs of `model` for one random image of 4 x 4 patches, followed by text."""
    config = model.config
    patch_size = config.vision_config.patch_size
    generator = torch.Generator().manual_seed(seed)
    if config.model_type.startswith("qwen"):
        pixel_values = torch.randn(
            16, 3 * config.vision_config.temporal_patch_size * patch_size**2, generator=generator
        )
        inputs = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
    elif config.model_type == "kimi_k25":
        pixel_values = torch.randn(16, 3, patch_size, patch_size, generator=generator)
        inputs = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
    else:
        pixel_values = torch.randn(1, 3, 4 * patch_size, 4 * patch_size, generator=generator)
        inputs = {"image_sizes": torch.tensor([pixel_values.shape[2:]])} if config.model_type == "mistral3" else {}
    image_token_count = 16 if config.model_type in ("llava", "gemma3") else 4
    input_ids = TOKENS[:1].clone()
    input_ids[0, 1 : 1 + image_token_count] = config.image_token_id
    if config.model_type.startswith("qwen"):
        inputs["mm_token_type_ids"] = (input_ids == config.image_token_id).int()
    return inputs | {"input_ids": input_ids, "pixel_values": pixel_values}


@pytest.mark.parametrize(
    "model_type", ["qwen3_vl", *(pytest.param(model_type, marks=pytest.mark.slow) for model_type in SLOW_WRAPPERS)]
)
def test_wrapper_has_its_decoder_encoded_and_answers_an_image_prompt(tmp_path, model_type):
    model = save_architecture(model_type, tmp_path / "model", num_hidden_layers=2)
    checkpoint = tmp_path / "out"
    tessera.encode(model, rung="bf16@6", out=checkpoint, calibration_tokens=512)
    source_tensors = load_file(model / "model.safetensors")
    checkpoint_tensors = load_file(checkpoint / "model.safetensors")
    tower_names = [name for name in source_tensors if "vision" in name or "visual" in name]
    assert tower_names
    assert all(torch.equal(source_tensors[name], checkpoint_tensors[name]) for name in tower_names)
    assert_round_trip(model, checkpoint, tmp_path / "decoded")

    source_model = load_with_transformers(model)
    prompt = build_image_prompt(source_model, seed=0)
    with torch.no_grad():
        expected = source_model(**prompt).logits
        other_image_logits = source_model(**build_image_prompt(source_model, seed=1)).logits
        served_logits = load_with_transformers(checkpoint)(**prompt).logits
    assert compute_token_kl(expected, served_logits).median() < 1e-3
    assert (
        compute_token_kl(expected, served_logits).mean() < 0.2 * compute_token_kl(expected, other_image_logits).mean()
    )


@pytest.mark.slow
def test_decoder_without_its_wrapper_loads_only_with_tessera(tmp_path):
    model = save_architecture("qwen3_5", tmp_path / "model", num_hidden_layers=2)
    tessera.encode(model, rung="fp8@4", out=tmp_path / "out", calibration_tokens=256)
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "out")).__name__ == "Qwen3_5ForCausalLM"
    script = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    result = subprocess.run([sys.executable, "-P", "-c", script, tmp_path / "out"], capture_output=True, text=True)
    assert result.returncode
    assert "import tessera.transformers" in result.stderr


@pytest.mark.slow
def test_expanded_wrappers_load_completely_in_transformers(tmp_path, vllm_python):
    directories = []
    for model_type in ("qwen3_vl", "qwen3_5", "mistral3"):
        model = save_architecture(model_type, tmp_path / model_type, num_hidden_layers=2)
        tessera.encode(model, rung="fp8@4", recipe="plain", out=model / "plain", calibration_tokens=256)
        directories.append(tessera.expand(model / "plain", out=model / "stock")["checkpoint"])
    script = """
import sys, transformers
for directory in sys.argv[1:]:
    _, report = transformers.AutoModelForImageTextToText.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values()), (directory, report)
"""
    subprocess.run([vllm_python, "-P", "-c", script, *directories], check=True)  # it has compressed-tensors


def test_sub_config_cannot_name_other_weight_files(tmp_path):
    config = build_architecture_config("qwen3_5").to_dict()
    config["text_config"]["transformers_weights"] = "other.safetensors"
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(InputError, match="sets transformers_weights"):
        load_config(tmp_path)


@pytest.mark.slow
def test_cross_attention_layers_are_copied(tmp_path):
    model = save_architecture("mllama", tmp_path / "model", cross_attention_layers=[1])
    report = tessera.encode(model, rung="bf16@6", out=tmp_path / "out", calibration_tokens=512)
    assert report["units"] == 3 * 7
    assert "model.layers.1.mlp.down_proj" in report["left"]
    assert_round_trip(model, tmp_path / "out", tmp_path / "decoded")


@torch.no_grad()
def assert_same_language_model(model, checkpoint):
    expected, served = (load_with_transformers(path).thinker(input_ids=TOKENS).logits for path in (model, checkpoint))
    assert 0 < compute_token_kl(expected, served).median() < 1e-3


@pytest.mark.slow
def test_pipeline_of_models_has_its_language_model_encoded(tmp_path):
    thinker_config = build_architecture_config("qwen3_omni_moe_thinker", num_hidden_layers=2).to_dict()
    config = Qwen3OmniMoeConfig(
        thinker_config=thinker_config | {"vision_start_token_id": 299}, enable_audio_output=False
    )
    torch.manual_seed(0)
    model = save_model(Qwen3OmniMoeForConditionalGeneration(config).bfloat16(), tmp_path / "model")
    tessera.encode(model, rung="bf16@6", out=tmp_path / "out", calibration_tokens=512)
    assert tessera.eval(tmp_path / "out", teacher=model, eval_tokens=256)["kl_mean"] < 3e-3
    assert_same_language_model(model, tmp_path / "out")


def test_encoder_decoder_is_refused_by_its_type():
    with pytest.raises(InputError, match="A t5 model is neither a causal language model nor a multimodal wrapper"):
        select_auto_class(T5Config())
