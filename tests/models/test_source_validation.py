"""An unusable source model is rejected before any work, with the cause."""

import shutil

import pytest
import torch

import tessera
from support.checkpoint_files import FAST_CALIBRATION, edit_tensors
from tessera.errors import InputError

DOWN_PROJ = "model.layers.1.mlp.down_proj"


def test_config_with_byte_order_mark_is_reported(llama, tmp_path):
    config = shutil.copytree(llama, tmp_path / "model") / "config.json"
    config.write_bytes(config.read_text().encode("utf-8-sig"))
    with pytest.raises(InputError, match=r"config\.json.*BOM"):
        tessera.price(tmp_path / "model", rung="fp8@4")


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda tensors: tensors[f"{DOWN_PROJ}.weight"][3].fill_(torch.nan), f"{DOWN_PROJ}.weight.*NaN"),
        (lambda tensors: tensors["model.norm.weight"][:1].fill_(-torch.inf), "model.norm.weight.*infinity"),
        (lambda tensors: tensors.pop(f"{DOWN_PROJ}.weight"), f"no tensor for {DOWN_PROJ}"),
        (
            lambda tensors: tensors.update({f"{DOWN_PROJ}.weight": tensors[f"{DOWN_PROJ}.weight"].char()}),
            "already quantized",
        ),
    ],
)
def test_invalid_source_tensor_is_reported_by_name(llama, home, tmp_path, mutate, message):
    model = shutil.copytree(llama, tmp_path / "model")
    edit_tensors(model, mutate)
    with pytest.raises(InputError, match=message):
        tessera.encode(model, rung="fp8@4", out=tmp_path / "out", **FAST_CALIBRATION)
    assert not (tmp_path / "out").exists()
    assert not tessera.Ledger().sql("FROM receipts WHERE kind IN ('text', 'calibrate')")


def test_pickled_and_quantized_sources_are_rejected(llama, encoded, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(InputError, match="never pickles"):
        tessera.price(model, rung="fp8@4")
    with pytest.raises(InputError, match="already quantized"):
        tessera.price(encoded, rung="fp8@4")
