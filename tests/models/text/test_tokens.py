"""Storing and comparing token sequences."""

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tessera.models.text.tokens import Tokens, compute_overlap


def test_saved_tokens_keep_their_stored_keys_and_round_trip(tmp_path):
    text = Tokens(
        sequences=[torch.tensor([1, 2, 3]), torch.tensor([4, 5])],
        contexts=[torch.tensor([2, 3])],
        masks=[torch.tensor([False, True, True]), torch.tensor([True, False])],
        domains=["chat", "code"],
    )
    path = tmp_path / "tokens.safetensors"
    text.save(path)
    assert {name: tensor.tolist() for name, tensor in load_file(path).items()} == {
        "sequences": [1, 2, 3, 4, 5],
        "sequences_lengths": [3, 2],
        "contexts": [2, 3],
        "contexts_lengths": [2],
        "masks": [False, True, True, True, False],
    }
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"domains": '["chat", "code"]'}
    loaded = Tokens.load(path)
    assert loaded.compute_digest() == text.compute_digest()
    assert [context.tolist() for context in loaded.contexts] == [[2, 3]]
    assert loaded.domains == text.domains


def test_digest_is_stable_across_releases():
    sequences = [torch.tensor([1, 2, 3])]
    masked = Tokens(sequences, sequences, [torch.tensor([False, True, True])], ["text"])
    assert (
        Tokens.from_sequences(sequences).compute_digest()
        == "918c7b1214a69daef0c4287154715aa5658f9daa5691f6987ba76ed2c55bb267"
    )
    assert masked.compute_digest() == "5c94ff80f06e4584bbbc9488e005a5554a79697a623d42d435481102dfa359c1"


def test_overlap_is_detected_at_any_offset():
    text, unrelated_text = torch.randint(300, (2, 1000), generator=torch.Generator().manual_seed(0))
    assert compute_overlap([text[13:500]], [text]) == 1
    assert compute_overlap([unrelated_text], [text]) == 0
