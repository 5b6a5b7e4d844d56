"""Decoding with a static KV cache. test_sampler.py compares its tokens with those of the other paths."""

import pytest
import torch

from tessera.models.loading import load_model
from tessera.models.sampling.static_decoding import create_static_decoder


@pytest.mark.gpu
def test_gpu_decoder_captures_a_cuda_graph(llama):
    with torch.inference_mode():
        decoder = create_static_decoder(load_model(llama, torch.device("cuda"), torch.bfloat16), 4, 32)
    assert decoder.graph is not None
