"""Truncating ladders, and slicing checkpoints for tensor-parallel ranks."""

import shutil

import numpy as np
import pytest
import torch

import tessera
from support.checkpoint_files import FAST_CALIBRATION, decode_to_tensors, encode_with_plan, read_directory
from support.tiny import build_tiny_model, save_model, save_tiny_model
from tessera.checkpoint.decode import compute_priced_bytes, load_quantized_weight
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import FormatError, InputError
from tessera.kernels.weights import dequantize_weight

MIXED_PLAN = {
    "default": "fp8@3.3",
    "units": {"*.0.mlp.*": "int8@3", "*.1.mlp.*": "nvfp4@3", "*.1.self_attn.*": "bf16@5.5", "lm_head": "fp8@5"},
}


@pytest.fixture(scope="module")
def ladder(llama, tmp_path_factory):
    """The checkpoint of each terminal of one ladder, by bits per weight."""
    directories = {bits: tmp_path_factory.mktemp("ladder") for bits in (3, 4, 6)}
    tessera.encode(llama, ladder="3,4,6", out=directories[6], **FAST_CALIBRATION)
    for bits in 3, 4:
        tessera.truncate(directories[6], bits=bits, out=directories[bits])
    return directories


@pytest.fixture(scope="module")
def mixed(llama, tmp_path_factory):
    return encode_with_plan(llama, MIXED_PLAN, tmp_path_factory.mktemp("mixed"))


def test_terminal_is_prefix_at_priced_size(llama, ladder, cli, tmp_path):
    whole = Checkpoint(ladder[6])
    report = tessera.inspect(ladder[6])
    expected = tessera.price(llama, ladder="3,4,6")
    del expected["source_file_bytes"]
    assert expected.items() <= report.items()
    for (bits, directory), price in zip(ladder.items(), report["terminals"], strict=True):
        truncated = Checkpoint(directory)
        terminal_report = tessera.inspect(directory)
        assert all(whole.data[name][: len(data)] == data for name, data in truncated.data.items())
        assert {key: terminal_report.get(key, value) for key, value in price.items()} == price
        assert terminal_report["modules"][0]["rung"] == f"bf16@{bits}[3,4,6]"
        assert terminal_report["bundle_bytes"] == report["encoded_bytes"]
        assert terminal_report["resident_bytes"] == report["resident_bytes"]
    assert cli("truncate", ladder[4], "--bits", "3", "--out", tmp_path)[0] == 0
    assert read_directory(tmp_path) == read_directory(ladder[3])
    assert "cut off" in cli("inspect", tmp_path)[1]


@pytest.mark.slow
def test_each_terminal_is_served_with_lower_kl_than_previous(llama, ladder, encoded):
    kl = {bits: tessera.eval(ladder[bits], teacher=llama, eval_tokens=256)["kl_mean"] for bits in ladder}
    assert kl[3] > 2.5 * kl[4] > 25 * kl[6]
    resident_kl = tessera.eval(ladder[4], teacher=llama, eval_tokens=256, mode="resident")["kl_mean"]
    assert resident_kl == pytest.approx(kl[4], rel=0.05)


def test_truncation_to_absent_terminal_is_rejected(ladder, encoded, cli, tmp_path):
    for directory, bits, message in (
        (ladder[6], 5, "one of: 3, 4, 6"),
        (ladder[6], "nan", "one of: 3, 4, 6"),
        (ladder[4], 6, "one of: 3, 4."),
        (encoded, 4, "not a ladder"),
    ):
        status, _, error = cli("truncate", directory, "--bits", bits, "--out", tmp_path / "out")
        assert status == 2 and message in error and not (tmp_path / "out").exists()


def test_weights_of_another_terminal_fail_verification(ladder, tmp_path):
    shutil.copy(ladder[3] / "model.safetensors", shutil.copytree(ladder[4], tmp_path / "mismatched copy"))
    with pytest.raises(FormatError):
        tessera.verify(tmp_path / "mismatched copy")


@pytest.mark.parametrize("rank_count", [2, 4])
def test_each_rank_has_exactly_its_region_at_priced_size(mixed, cli, tmp_path, rank_count):
    sliced = tmp_path / "sliced"
    status, report, _ = cli("shard", mixed, "--ranks", rank_count, "--out", sliced, "--json")
    assert status == 0
    assert report["ranks"] == tessera.inspect(mixed, ranks=rank_count)["ranks"]
    whole_tensors = decode_to_tensors(mixed, tmp_path / "whole")
    torch.testing.assert_close(decode_to_tensors(sliced, tmp_path / "reassembled"), whole_tensors, rtol=0, atol=0)

    rank = rank_count - 1
    for other_rank in range(rank):
        (sliced / f"rank-{other_rank}-of-{rank_count}.safetensors").unlink()
    assert tessera.verify(sliced, rank=rank)["digest"] == report["digest"]
    with pytest.raises(FormatError, match="rank-0"):
        tessera.verify(sliced)
    rank_tensors = decode_to_tensors(sliced, tmp_path / "rank", rank=rank)
    feature_count = 256 // rank_count
    expected_regions = {
        "model.layers.0.self_attn.k_proj": np.s_[:],  # its two heads share a cell
        "model.layers.1.self_attn.q_proj": np.s_[64:],
        "model.layers.1.self_attn.o_proj": np.s_[:, 64:],
        **{f"model.layers.{layer}.mlp.up_proj": np.s_[-feature_count:] for layer in (0, 1)},
        **{f"model.layers.{layer}.mlp.down_proj": np.s_[:, -feature_count:] for layer in (0, 1)},
        "lm_head": np.s_[128 if rank_count == 2 else 192 :],
    }
    for name, region in expected_regions.items():
        assert torch.equal(rank_tensors[f"{name}.weight"], whole_tensors[f"{name}.weight"][region]), name

    checkpoint = Checkpoint(sliced, (rank, rank_count))
    price = report["ranks"][rank]
    assert sum(len(data) for name, data in checkpoint.data.items() if name.endswith(".unit")) == price["encoded_bytes"]
    weights = {
        name: load_quantized_weight(checkpoint, name, *unit.region)
        for name, units in checkpoint.units.items()
        for unit in units.values()
    }
    groups = checkpoint.inventory.partition_by_group(weights).values()
    modules = [[[weights[name] for name in members]] for members in groups]
    for mode in "streamed", "resident":
        assert sum(compute_priced_bytes(module, mode) for module in modules) == price[f"{mode}_bytes"]
    with pytest.raises(InputError, match="slices of lm_head lack"):
        load_quantized_weight(checkpoint, "lm_head")


def test_sliced_ladder_is_served_on_one_rank_but_cannot_be_truncated(llama, ladder, tmp_path):
    tessera.shard(ladder[4], ranks=2, out=tmp_path / "sliced")
    with pytest.raises(InputError, match="Truncate the whole"):
        tessera.truncate(tmp_path / "sliced", bits=3, out=tmp_path / "truncated")
    directories = (ladder[4], tmp_path / "sliced")
    whole, sliced = map(Checkpoint, directories)
    for name in whole.units:
        expected = dequantize_weight(load_quantized_weight(whole, name))
        assert torch.equal(dequantize_weight(load_quantized_weight(sliced, name)), expected)
    assert len({tessera.eval(directory, teacher=llama, eval_tokens=256)["kl_mean"] for directory in directories}) == 1


def test_expert_parallel_ranks_take_whole_experts(tmp_path):
    model = build_tiny_model(
        "qwen3_moe", num_hidden_layers=1, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=64
    )
    tessera.encode(save_model(model, tmp_path / "model"), rung="fp8@2", out=tmp_path / "whole", **FAST_CALIBRATION)
    tessera.shard(tmp_path / "whole", ranks=2, expert_parallel=True, out=tmp_path / "sliced")
    for rank, expert_ids in enumerate(["01", "2"]):
        units = Checkpoint(tmp_path / "sliced", (rank, 2)).units
        assert {name.split(".")[-2] for name in units if "experts" in name and units[name]} == set(expert_ids)


def test_rank_takes_its_rows_from_each_segment_of_fused_matrix(tmp_path):
    model = save_tiny_model("phi3", tmp_path / "model", num_hidden_layers=1, head_dim=64, num_key_value_heads=1)
    tessera.encode(model, rung="bf16@2", recipe="plain", out=tmp_path / "whole", **FAST_CALIBRATION)
    tessera.shard(tmp_path / "whole", ranks=2, out=tmp_path / "sliced")
    whole_tensors = decode_to_tensors(tmp_path / "whole", tmp_path / "a")
    rank_tensors = decode_to_tensors(tmp_path / "sliced", tmp_path / "b", rank=1)
    for name, row_blocks in ("self_attn.qkv_proj", [2, 3, 4, 5]), ("mlp.gate_up_proj", [2, 3, 6, 7]):
        tensor = f"model.layers.0.{name}.weight"
        assert torch.equal(rank_tensors[tensor], whole_tensors[tensor].view(-1, 64, 128)[row_blocks].flatten(0, 1))


def test_invalid_rank_count_or_region_is_rejected(mixed, tmp_path):
    for rank_count in 0, 1, 3, 8:
        with pytest.raises(InputError, match="one of: 2, 4" if rank_count > 1 else "from 2 to"):
            tessera.shard(mixed, ranks=rank_count, out=tmp_path / "out")
    tessera.shard(mixed, ranks=2, out=tmp_path / "out")
    with pytest.raises(InputError, match="sliced for 2 ranks, not 4"):
        Checkpoint(tmp_path / "out", (0, 4))
    with pytest.raises(InputError, match="already in rank slices"):
        tessera.shard(tmp_path / "out", ranks=2, out=tmp_path / "again")
    with pytest.raises(InputError, match="cannot be sliced to rows 0 to 32"):
        load_quantized_weight(Checkpoint(mixed), "lm_head", range(32))
