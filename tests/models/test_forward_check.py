"""Layer-wise execution must reproduce the model's own forward pass, or the model is refused."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import tessera
from support.architectures import save_architecture
from support.tiny import MODEL_TYPES, save_tiny_model
from tessera.errors import InputError
from tessera.models.experts import UnrolledExperts
from tessera.models.forward_check import validate_layerwise_execution
from tessera.models.layerwise import LayerwiseModel
from tessera.models.source import SourceModel


def load_validated_model(directory):
    model = LayerwiseModel(SourceModel(str(directory)), torch.device("cpu"))
    validate_layerwise_execution(model)
    return model


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_sequential_model_is_accepted_and_keeps_no_layer_loaded(model_type, tmp_path):
    model = load_validated_model(save_tiny_model(model_type, tmp_path))
    layers = [model.model.get_submodule(name) for name in model.layer_names]
    assert all(parameter.is_meta for layer in layers for parameter in layer.parameters())
    assert not any("forward" in vars(layer) for layer in layers)


def test_state_in_an_attribute_that_layers_share_is_refused_before_any_stage(llama, home, tmp_path, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward

    def add_previous_output(self, x):
        self.config.previous_output = forward(self, x) + getattr(self.config, "previous_output", 0)
        return self.config.previous_output

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", add_previous_output)
    with pytest.raises(InputError, match=r"this llama model .* layer-wise logits differ from its own by \d"):
        tessera.encode(llama, rung="fp8@4", out=tmp_path / "out")
    assert not tessera.Ledger().sql("FROM receipts WHERE kind NOT IN ('run', 'run_end')")


def test_control_flow_that_depends_on_a_layer_output_is_refused(llama, monkeypatch):
    call = torch.nn.Module.__call__

    def clip_large_output(self, *args, **kwargs):
        output = call(self, *args, **kwargs)
        return output / 2 if output.abs().max() > 1000 else output  # never true of the probe tokens

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "__call__", clip_large_output)
    with pytest.raises(InputError, match="control flow depends on the values that a layer returns"):
        load_validated_model(llama)


def test_a_model_that_cannot_generate_is_refused_by_name(tmp_path):
    source = save_architecture("bamba", tmp_path / "model", num_hidden_layers=2, attn_layer_indices=None)
    with pytest.raises(InputError, match="cannot generate text with this bamba model"):
        tessera.encode(source, rung="fp8@4", out=tmp_path / "out")


def test_a_module_that_text_never_reaches_must_be_kept(tmp_path):
    model = load_validated_model(save_architecture("bart", tmp_path, num_hidden_layers=2))
    model.validate_replaceable(["model.decoder.layers.0.fc1"])
    with pytest.raises(InputError, match=r"bart model does not call \S+encoder_attn.k_proj on text"):
        model.validate_replaceable(["model.decoder.layers.0.encoder_attn.k_proj"])


def test_wrongly_unrolled_experts_are_refused(tmp_path, monkeypatch):
    forward = UnrolledExperts.forward
    monkeypatch.setattr(UnrolledExperts, "forward", lambda *arguments: 1.01 * forward(*arguments))
    with pytest.raises(InputError, match=r"this mixtral model .* unrolled experts differ from its own by 1\.00%"):
        load_validated_model(save_tiny_model("mixtral", tmp_path))


@pytest.mark.parametrize(
    ("model_type", "overrides", "cause"),
    [
        ("bert", {"is_decoder": False}, "is not causal"),
        ("rwkv", {}, "modifies the weights of its layers"),
        ("hrm_text", {}, "does not call each of its layers once"),
    ],
)
def test_an_unsupported_architecture_is_refused_by_name(model_type, overrides, cause, tmp_path):
    with pytest.raises(InputError, match=f"this {model_type} model .*{cause}"):
        load_validated_model(save_architecture(model_type, tmp_path, **overrides))
