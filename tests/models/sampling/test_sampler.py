"""Seeded sampling, on each decoding path."""

import json
import shutil

import pytest
import torch

from support.model_texts import CPU, sample_text
from support.tiny import save_tiny_model
from tessera.models.loading import load_model
from tessera.models.sampling import sampler
from tessera.models.sampling.default_text import TextLayout
from tessera.models.sampling.sampler import sample_categorical
from tessera.models.sampling.static_decoding import create_static_decoder


def test_sampled_frequencies_match_the_probabilities():
    probabilities = torch.tensor([0.0, 0.7, 0.0, 0.3, 0.0]).expand(20000, 5)
    frequencies = sample_categorical(probabilities, torch.Generator().manual_seed(0)).bincount(minlength=5) / 20000
    assert frequencies.tolist() == pytest.approx([0, 0.7, 0, 0.3, 0], abs=0.01)


def test_samples_depend_on_the_seed_and_not_on_the_generation_config(llama, vocabulary, tmp_path):
    configured_model = shutil.copytree(llama, tmp_path / "configured")
    settings = {"do_sample": True, "top_k": 2, "repetition_penalty": 5.0, "eos_token_id": list(range(100))}
    (configured_model / "generation_config.json").write_text(json.dumps(settings))
    first, same, other = (
        sample_text(directory, vocabulary, TextLayout(500, 64), seed)
        for directory, seed in ((llama, 1), (configured_model, 1), (llama, 2))
    )
    assert first.token_count == 500
    assert first.compute_digest() == same.compute_digest() != other.compute_digest()


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2", "granitemoe", "lfm2"])
def test_every_decoding_path_samples_the_same_text(model_type, vocabulary, tmp_path, monkeypatch):
    directory = save_tiny_model(model_type, tmp_path)
    layout = TextLayout(9 * 48, 48)
    monkeypatch.setattr(sampler, "MAX_BATCH_SIZE", 5)  # so that the cache is reused, for a smaller batch
    expected = sample_text(directory, vocabulary, layout).compute_digest()
    monkeypatch.setattr(sampler, "SingleQueryAttentionMode", torch.no_grad)
    assert sample_text(directory, vocabulary, layout).compute_digest() == expected
    monkeypatch.setattr(sampler, "STATIC_CACHE_DEVICE_TYPES", {"cpu"})
    assert sample_text(directory, vocabulary, layout).compute_digest() == expected
    has_plain_attention = model_type not in ("mistral", "lfm2")
    assert (create_static_decoder(load_model(directory, CPU), 2, 48) is not None) == has_plain_attention
