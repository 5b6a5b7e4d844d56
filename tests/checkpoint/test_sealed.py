"""Verification detects and names any change to a checkpoint."""

import random
import re

import pytest
import torch
from safetensors.torch import load_file

import tessera
from support.checkpoint_files import edit_tensors
from tessera.errors import FormatError

DOWN_PROJ = "model.layers.1.mlp.down_proj"


def test_bit_flip_in_any_file_is_detected(copied):
    rng = random.Random(0)
    for path in sorted(copied.iterdir()):
        data = path.read_bytes()
        header_offsets = range(min(len(data), 2000))
        for offset in [*rng.sample(range(len(data)), 25), *rng.sample(header_offsets, 10), len(data) - 1]:
            corrupted = bytearray(data)
            corrupted[offset] ^= 1 << rng.randrange(8)
            path.write_bytes(corrupted)
            with pytest.raises(FormatError, match=re.escape(path.name) + r"|(tensor|unit) \S+ (is|does not)"):
                tessera.verify(copied)
        path.write_bytes(data)
    assert tessera.verify(copied)["ok"]


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda tensors: tensors.pop(f"{DOWN_PROJ}.unit"), f"{DOWN_PROJ}.unit is missing"),
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda tensors: tensors.update(extra=torch.zeros(1)), "extra is not in the manifest"),
    ],
)
def test_missing_or_extra_tensor_is_reported(copied, cli, mutate, message):
    edit_tensors(copied, mutate)
    status, _, error = cli("verify", copied)
    assert status == 1
    assert message in error


def test_substituted_unit_is_reported(copied):
    path = copied / "model.safetensors"
    stored = load_file(path)
    first, second = (stored[f"model.layers.{layer}.mlp.down_proj.unit"].numpy().tobytes() for layer in (0, 1))
    path.write_bytes(path.read_bytes().replace(second, first))
    with pytest.raises(FormatError, match=f"{DOWN_PROJ}.unit is not the unit that was exported"):
        tessera.verify(copied)


@pytest.mark.parametrize("name", ["tessera.json", "codebooks.safetensors", "model.safetensors", "tokenizer.json"])
def test_missing_file_is_reported(copied, name):
    (copied / name).unlink()
    with pytest.raises(FormatError, match=name):
        tessera.verify(copied)


def test_unlisted_notes_are_allowed_but_loadable_files_are_not(copied):
    for name in ("README.md", "notes.json", "._model.safetensors"):
        (copied / name).touch()
    assert tessera.verify(copied)["ok"]
    (copied / "added_tokens.json").write_text("{}")
    with pytest.raises(FormatError, match=r"added_tokens\.json is not part"):
        tessera.verify(copied)
