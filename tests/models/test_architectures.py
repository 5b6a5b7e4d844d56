"""The manual's table of architectures, and every causal decoder type in the installed Transformers.

For the counts, run `pytest -m slow -k every_decoder_type`: the types that work pass, and those that are refused xfail.
"""

import re

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tessera
import tessera.transformers
from support.architectures import OVERRIDES, build_architecture_config, read_architecture_table, save_architecture
from support.round_trip import TOKENS, compute_reference_logits, load_with_transformers
from tessera.encoder import recipe
from tessera.errors import InputError
from tessera.flows.context import load_model_context
from tessera.flows.stages.reference import LazyLogits

TABLE = read_architecture_table()
# Wrappers and expert layouts have tests of their own in CI.
CI_NAMES = {"gemma4_shared_kv", "glm_moe_dsa_shared_indexer", "zaya", "qwen3_next", "hrm_text", "rwkv"}
UNBUILDABLE_TYPES = {
    "gemma3n": "its vision tower needs timm; gemma3n_text is its decoder",
    "gemma4_assistant": "Transformers rejects its default config",
    "musicgen": "AutoModelForCausalLM cannot build it from its config",
    "musicgen_melody": "AutoModelForCausalLM cannot build it from its config",
}


@pytest.fixture(autouse=True)
def use_quick_search_with_drift_correction(monkeypatch):
    monkeypatch.setitem(recipe.EFFORTS, "best", recipe.EFFORTS["quick"]._replace(drift=True))


@torch.no_grad()
def assert_model_works(source, directory):
    """Assert that the teacher is `source`, and that its 6-bit checkpoint is close to it and generates text."""
    model = load_model_context(source, "cpu").layerwise_model
    (hidden_states,) = model.compute_final_hidden_states([TOKENS], directory / "scratch", lambda *_: None)
    teacher_logits = LazyLogits(model, TOKENS, hidden_states)[torch.ones_like(TOKENS).nonzero(as_tuple=True)]
    expected = compute_reference_logits(source)
    torch.testing.assert_close(teacher_logits.view_as(expected), expected, atol=1e-4, rtol=1e-4)

    checkpoint = directory / "checkpoint"
    tessera.encode(source, rung="bf16@6", effort="best", out=checkpoint, calibration_tokens=512, context_length=32)
    assert (
        tessera.eval(checkpoint, teacher=source, eval_tokens=128, context_length=32, mode="resident")["kl_mean"] < 0.05
    )
    student = load_with_transformers(checkpoint)
    errors = (student(input_ids=TOKENS).logits - expected).std(-1) / expected.std(-1)
    assert 0 < errors.median() < 0.3  # random models with unscaled attention amplify the rounding error to 0.2
    assert student.generate(TOKENS[:1, :4], min_new_tokens=2, max_new_tokens=2).shape == (1, 6)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in CI_NAMES)) for name in TABLE]
)
def test_the_table_of_architectures_is_true(name, tmp_path):
    source = save_architecture(name, tmp_path / "source")
    status, _, cause = TABLE[name]["Encode"].partition(": ")
    assert TABLE[name]["Transformers"].partition(": ")[0] == status
    if status == "yes":
        assert_model_works(source, tmp_path)
    else:
        with pytest.raises(InputError, match=f"{name} model .*{cause}"):
            tessera.encode(source, rung="bf16@6", out=tmp_path / "checkpoint")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_decoder_type_works_or_is_refused_by_name(model_type, tmp_path):
    if model_type in UNBUILDABLE_TYPES:
        pytest.skip(UNBUILDABLE_TYPES[model_type])
    layer_count = 4 if model_type in OVERRIDES else 2  # overrides may assume the default
    source = save_architecture(model_type, tmp_path / "source", num_hidden_layers=layer_count)
    try:
        assert_model_works(source, tmp_path)
    except InputError as error:
        config = build_architecture_config(model_type)
        # The message names the model's type, or a module in one of its layers.
        assert re.search(rf"({config.model_type}|{config.get_text_config().model_type}) model|\w\.\d+\.\w", str(error))
        pytest.xfail(f"refused: {error}")
