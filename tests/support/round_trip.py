"""Compare a source model with its checkpoint, as served and as decoded, through stock Transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file

import tessera
from tessera.contracts.runtime import Target
from tessera.gates.divergence import compute_token_kl
from tessera.serving.torch_engine import TorchEngine

TOKENS = torch.randint(250, (4, 64), generator=torch.Generator().manual_seed(0))


def load_with_transformers(directory):
    """Load `directory` in float32 with the class that saved it, and assert that every tensor found its parameter."""
    (class_name,) = json.loads((directory / "config.json").read_text())["architectures"]
    model, loading_info = getattr(transformers, class_name).from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading_info.values()), loading_info
    return model


@torch.no_grad()
def compute_reference_logits(directory):
    return load_with_transformers(directory)(input_ids=TOKENS).logits


@torch.no_grad()
def assert_round_trip(model, checkpoint, decoded):
    """Assert that the source, its 6-bit checkpoint as served, and that checkpoint as decoded all agree."""
    tessera.decode(checkpoint, out=decoded, dtype="float32")
    assert load_file(decoded / "model.safetensors").keys() == load_file(model / "model.safetensors").keys()
    served_logits = TorchEngine(checkpoint, Target("torch", "streamed", "cpu")).compute_logits(TOKENS)
    assert compute_token_kl(compute_reference_logits(decoded), served_logits).median() < 2e-5
    assert 1e-7 < compute_token_kl(compute_reference_logits(model), served_logits).median() < 1e-3
    assert tessera.eval(checkpoint, teacher=model, eval_tokens=256, mode="resident")["kl_mean"] < 3e-3
