"""Decoders of each structure: analyzed, run layer by layer, encoded, decoded and served."""

import pytest
import torch

import tessera
from support.model_texts import CPU
from support.round_trip import TOKENS, assert_round_trip, compute_reference_logits
from support.tiny import MODEL_TYPES, save_tiny_model
from tessera.models.layerwise import LayerwiseModel
from tessera.models.source import SourceModel

SLOW_MODEL_TYPES = {
    "qwen2",
    "qwen3",
    "mistral",
    "gemma2",
    "gptj",
    "qwen2_moe",
    "qwen3_moe",
    "mixtral",
    "falcon",
}  # CI runs a similar type


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(model_type, marks=[pytest.mark.slow] * (model_type in SLOW_MODEL_TYPES))
        for model_type in MODEL_TYPES
    ],
)
def test_each_model_type_runs_layerwise_and_round_trips(tmp_path, model_type):
    model = save_tiny_model(model_type, tmp_path / "model")
    layerwise_model = LayerwiseModel(SourceModel(str(model)), CPU)
    (hidden_states,) = layerwise_model.compute_final_hidden_states([TOKENS], tmp_path / "scratch", lambda *_: None)
    torch.testing.assert_close(
        layerwise_model.compute_logits(TOKENS, hidden_states), compute_reference_logits(model), atol=1e-4, rtol=0
    )

    result = tessera.encode(model, rung="bf16@6", effort="best", out=tmp_path / "out", calibration_tokens=512)
    assert result["units"] == MODEL_TYPES[model_type].unit_count
    assert all(result["left"].values())
    assert_round_trip(model, tmp_path / "out", tmp_path / "decoded")


@pytest.mark.parametrize(
    ("model_type", "is_tied", "unit_count"),
    [("llama", False, 16), ("llama", True, 15), ("gemma2", True, 15), ("gpt2", True, 9)],
)
def test_head_and_embedding_are_encoded_on_request(tmp_path, model_type, is_tied, unit_count):
    model = save_tiny_model(model_type, tmp_path / "model", tie_word_embeddings=is_tied)
    result = tessera.encode(
        model, rung="bf16@6", include="head,embeddings", out=tmp_path / "out", calibration_tokens=2048
    )
    assert result["units"] == unit_count
    assert result["file_bytes"] == tessera.price(model, rung="bf16@6", include="Head, embeddings")["file_bytes"]
    assert result["kept_bytes"] < 0.15 * result["encoded_bytes"]
    assert_round_trip(model, tmp_path / "out", tmp_path / "decoded")
