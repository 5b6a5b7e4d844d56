"""An image prompt gives the same log-probabilities in vLLM as in Transformers, on a wrapper's checkpoint."""

import pytest
import torch

from support.vllm_loads import run_vllm_cases
from support.vllm_models import encode_model, save_servable_architecture
from support.vllm_tasks import score_image_prompts

pytestmark = pytest.mark.slow


def test_image_prompt_matches_transformers(tmp_path, vllm_python):
    checkpoint = encode_model(save_servable_architecture("qwen3_vl", tmp_path / "model", num_hidden_layers=2))
    (result,) = run_vllm_cases(vllm_python, tmp_path, {"checkpoint": (checkpoint, {})}, score_image_prompts).values()
    assert not isinstance(result, str), result
    actual, expected = result
    image_effect = (expected[0] - expected[1]).abs().mean()
    assert (actual - expected).abs().mean() < image_effect / (3 if torch.cuda.is_available() else 50)
