"""Whole checkpoints in tessera-quant's format."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import tessera
import tessera.transformers
from support.checkpoint_files import read_config
from support.original_units import LLAMA_MODULES, VECTORS, convert_to_original_format, is_bitwise_equal
from tessera.errors import FormatError, InputError

requires_vectors = pytest.mark.skipif(not VECTORS.is_dir(), reason=f"needs tessera-quant's vectors in {VECTORS}")

QKV_PROJ = "model.layers.0.self_attn.qkv_proj"
DOWN_PROJ = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def original_checkpoint(llama, tmp_path_factory):
    return convert_to_original_format(
        shutil.copytree(llama, tmp_path_factory.mktemp("original") / "model"), LLAMA_MODULES
    )


def load_model(directory, mode):
    config = AutoConfig.from_pretrained(directory)
    config.quantization_config["mode"] = mode
    return AutoModelForCausalLM.from_pretrained(directory, config=config, dtype=torch.float32)


@requires_vectors
@pytest.mark.parametrize("name", ["tiny-llama", "tiny-moe"])
def test_reference_checkpoint_decodes_bit_for_bit_and_reproduces_logits(name, tmp_path):
    expected = load_file(VECTORS / f"{name}.expected.safetensors")
    tokens = expected.pop("input_ids")
    logits = expected.pop("logits")
    assert tessera.verify(VECTORS / name)["units"] == len(tessera.inspect(VECTORS / name)["modules"]) == len(expected)
    tessera.decode(VECTORS / name, out=tmp_path, dtype="float32")
    decoded = load_file(tmp_path / "model.safetensors")
    assert all(is_bitwise_equal(decoded[tensor], weight) for tensor, weight in expected.items())
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, logits)
    served_logits = [load_model(VECTORS / name, mode)(tokens).logits for mode in ("streamed", "resident")]
    assert torch.equal(*served_logits)
    assert 0 < (served_logits[0] - logits).norm() < 0.2 * logits.norm()  # the activations are quantized


def test_eval_serves_both_modes(original_checkpoint, tmp_path):
    tessera.decode(original_checkpoint, out=tmp_path / "teacher", dtype="float32")
    for mode, route in (("streamed", "cpu-column-decode"), ("resident", "cpu-resident")):
        result = tessera.eval(
            original_checkpoint, teacher=tmp_path / "teacher", eval_tokens=128, mode=mode, device="cpu"
        )
        assert result["routes"] == [route] and 0 < result["kl_mean"] < 0.05


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda groups, _: groups[QKV_PROJ]["scheme"].update(q256=[1088, 1088, 1024]), "disagree"),
        (lambda groups, _: groups[QKV_PROJ]["scheme"]["roles"].reverse(), "disagree"),
        (lambda groups, _: groups[QKV_PROJ]["scheme"].update(wire_bytes=1), "length"),
        (lambda groups, _: groups[QKV_PROJ]["scheme"].update(family="TESSERA_BF16"), "family, grid"),
        (lambda groups, _: groups[QKV_PROJ]["scheme"].pop("roles"), "lacks 'roles'"),
        (lambda groups, _: groups[QKV_PROJ]["targets"].append(QKV_PROJ), "listed twice"),
        (lambda groups, _: groups.pop(QKV_PROJ), f"does not declare {QKV_PROJ}"),
        (lambda _, tensors: tensors.pop(f"{QKV_PROJ}.wire_bytes"), "is missing"),
        (lambda _, tensors: tensors.pop(f"{DOWN_PROJ}.trellis_input_global_scale"), "is missing"),
        (
            lambda _, tensors: tensors[f"{DOWN_PROJ}.trellis_input_global_scale"].fill_(torch.nan),
            "not a positive number",
        ),
        (lambda _, tensors: tensors.update({f"{DOWN_PROJ}.weight": torch.ones(1)}), "stored twice"),
        (lambda _, tensors: tensors[f"{DOWN_PROJ}.wire_bytes"][-1:].add_(1), f"{DOWN_PROJ}.wire_bytes.*SCALE_REFINE"),
    ],
)
def test_mismatch_between_config_and_tensors_is_reported(original_checkpoint, tmp_path, mutate, message):
    config = read_config(original_checkpoint)
    tensors = {name: tensor.clone() for name, tensor in load_file(original_checkpoint / "model.safetensors").items()}
    mutate(config["quantization_config"]["config_groups"], tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(FormatError, match=message):
        tessera.verify(tmp_path)


def test_sharded_weights_are_read_through_index(original_checkpoint, tmp_path):
    tensors = load_file(original_checkpoint / "model.safetensors")
    weight_map = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file_name in set(weight_map.values()):
        save_file(
            {name: tensors[name].clone() for name in weight_map if weight_map[name] == file_name}, tmp_path / file_name
        )
    shutil.copy(original_checkpoint / "config.json", tmp_path)
    index_path = tmp_path / "model.safetensors.index.json"
    index_path.write_text(json.dumps({"weight_map": weight_map}))
    assert tessera.inspect(tmp_path)["modules"] == tessera.inspect(original_checkpoint)["modules"]
    for name in "absent", "\0", "\ud800", "x" * 300:
        index_path.write_text(json.dumps({"weight_map": weight_map | {"lm_head.weight": f"{name}.safetensors"}}))
        with pytest.raises(InputError if name == "\0" else FormatError):
            tessera.verify(tmp_path)


def test_checkpoint_is_priced_by_rank_but_cannot_be_sharded(original_checkpoint, tmp_path):
    report = tessera.inspect(original_checkpoint, ranks=2)
    assert report["resident_bytes"] - report["kept_bytes"] <= sum(rank["resident_bytes"] for rank in report["ranks"])
    with pytest.raises(InputError, match="Serve it as it is"):
        tessera.shard(original_checkpoint, ranks=2, out=tmp_path)


def test_checkpoint_can_be_revoked_by_path(original_checkpoint, home):
    assert tessera.revoke(original_checkpoint, why="a test")["subject"] == tessera.verify(original_checkpoint)["digest"]


def test_inspecting_either_format_does_not_import_torch(original_checkpoint, encoded):
    script = "import sys, tessera; list(map(tessera.inspect, sys.argv[1:])); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, original_checkpoint, encoded], text=True) == "False\n"
