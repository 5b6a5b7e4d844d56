"""Experts that are biased, transposed, interleaved or ungated, and weights that Transformers rearranges on loading."""

import json
import re
from dataclasses import replace

import pytest
import torch

import tessera
from support.architectures import save_architecture
from support.checkpoint_files import edit_tensors
from support.model_texts import CPU
from support.round_trip import TOKENS, assert_round_trip, load_with_transformers
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import InputError
from tessera.format.inventory import Matrix, find_uncovered_tensors
from tessera.format.tensorfile import TensorSpec
from tessera.models.experts import UnrolledExperts, is_stacked_experts
from tessera.models.loading import compute_logits, load_model
from tessera.models.source import SourceModel
from tessera.models.structure import VISION_REASON, build_inventory, get_weight_matrix
from tessera.models.weights import read_tensor

HIDDEN_SIZE = 128
GATED = {"gate_proj", "up_proj", "down_proj"}
# The matrices of one expert.
LAYOUTS = {
    "gpt_oss": {"gate_up_proj", "down_proj"},  # biased, transposed and interleaved
    "llama4": GATED,  # transposed, and called with routed copies of the tokens
    "nemotron_h": {"up_proj", "down_proj"},
    "qwen3_vl_moe": GATED,  # transposed in the files only
    "inkling_mm_model": GATED,  # interleaved in the files only
    "step3p7": GATED,  # gate and up are two stacked tensors
    "ergo": {"up_proj", "down_proj"},  # transposed, with a norm for each expert
    "longcat_flash": GATED,  # the router also selects experts that have no weights
    "ernie4_5_vl_moe": GATED,  # the files number the text experts and the vision experts in one sequence
}


KEPT_PATTERNS = {
    "ergo": ["*.o_proj", "*.gate.linear"],  # the model reads their attributes
    "inkling_mm_model": ["*.shared_experts"],  # they cannot be encoded, and are a third of a tiny model
}
CONFIG_OVERRIDES = {
    "gpt_oss": {"num_hidden_layers": 2},
    "inkling_mm_model": {"logits_mup_width_multiplier": 1.0},
    "llama4": {"num_hidden_layers": 2},
    "longcat_flash": {"head_dim": 16, "num_layers": 2},
    "step3p7": {"sliding_window": 16, "initializer_range": 0.03},
}


def transpose_experts(tensors):
    for name in tensors:
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            is_gate_up = name.endswith("gate_up_proj")
            if tensors[name].shape[2 if is_gate_up else 1] == HIDDEN_SIZE:
                tensors[name] = tensors[name].mT.contiguous()


def save_layout(model_type, directory):
    save_architecture(model_type, directory, **CONFIG_OVERRIDES.get(model_type, {}))
    if model_type == "qwen3_vl_moe":  # as on the hub
        edit_tensors(directory, transpose_experts)
    return directory


@pytest.mark.parametrize("model_type", LAYOUTS)
@torch.no_grad()
def test_unrolled_experts_compute_the_same_logits_from_the_located_matrices(tmp_path, model_type):
    source = SourceModel(str(save_layout(model_type, tmp_path)))
    matrices = build_inventory(source).matrices
    assert {name.rpartition(".")[2] for name, matrix in matrices.items() if matrix.role == "expert"} == LAYOUTS[
        model_type
    ]

    model = load_model(tmp_path, CPU)
    expected = compute_logits(model, TOKENS[:1])
    for name, module in list(model.named_modules()):
        if is_stacked_experts(module):
            model.set_submodule(name, UnrolledExperts(module))
    torch.testing.assert_close(compute_logits(model, TOKENS[:1]), expected, atol=1e-4, rtol=0)
    for name, matrix in matrices.items():
        weight = get_weight_matrix(model.get_submodule(name))
        assert torch.equal(read_tensor(source, matrix.tensor, CPU, matrix), weight), name


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[pytest.mark.slow] * (name != "gpt_oss")) for name in LAYOUTS]
)
def test_each_layout_round_trips(tmp_path, model_type):
    model = save_layout(model_type, tmp_path / "model")
    plan = tmp_path / "plan.json"
    plan.write_text(
        json.dumps({"default": "bf16@6", "units": dict.fromkeys(KEPT_PATTERNS.get(model_type, []), "keep")})
    )
    report = tessera.encode(model, plan=plan, out=tmp_path / "out", calibration_tokens=512)
    assert all(sum(token_counts) for token_counts in report["expert_tokens"].values())
    assert_round_trip(model, tmp_path / "out", tmp_path / "decoded")
    source_weights = load_with_transformers(model).state_dict()
    for name, weight in load_with_transformers(tmp_path / "out").named_parameters():
        assert name not in source_weights or torch.equal(weight, source_weights[name]), name  # biases are renamed


@pytest.mark.slow
def test_interleaved_experts_are_sliced_into_one_range_for_each_rank(tmp_path):
    model = save_layout("gpt_oss", tmp_path / "model")
    tessera.encode(model, rung="fp8@4", out=tmp_path / "out", calibration_tokens=256)
    tessera.shard(tmp_path / "out", ranks=2, out=tmp_path / "sliced")
    slices = Checkpoint(tmp_path / "sliced").units["model.layers.0.mlp.experts.0.gate_up_proj"]
    assert [unit.region[0] for unit in slices.values()] == [range(256), range(256, 512)]


def test_strided_matrices_must_cover_their_tensor_exactly_once():
    specs = {"w": TensorSpec("BF16", (2, 4, 6))}
    matrices = [Matrix(3, 4, "w", offset, True, "g", "expert", stride=6) for offset in (0, 3, 24, 27)]
    assert not find_uncovered_tensors(matrices, specs)
    for changes in ({"offset": 2}, {"offset": 12}, {"stride": 0}, {"stride": -6}, {"rows": 4}, {"transposed": False}):
        assert find_uncovered_tensors([matrices[0], replace(matrices[1], **changes), *matrices[2:]], specs) == {"w"}
    assert find_uncovered_tensors(matrices[:3], specs) == {"w"}


def test_unencodable_experts_are_refused_unless_a_plan_keeps_them(home, tmp_path):
    model = save_architecture("jetmoe", tmp_path / "model", num_hidden_layers=2)
    with pytest.raises(
        InputError, match=r"\d\d\.\d% of the decoder layers' weights cannot be encoded.*layers\.\*\.mlp"
    ):
        tessera.encode(model, bits=4, out=tmp_path / "out")
    assert not tessera.Ledger().sql("FROM receipts")

    plan = tmp_path / "plan.json"
    for document in ({"default": "fp8@4"}, {"units": {"*": "fp8@4"}}):
        plan.write_text(json.dumps(document))
        with pytest.raises(InputError, match=r"jetmoe.*the limit is 5%.*interface for stacked experts") as refusal:
            tessera.price(model, plan=plan)
    plan.write_text(re.search(r"\{.*\}", str(refusal.value))[0])  # the example in the message
    assert tessera.price(model, plan=plan)["units"] == 2


def test_vision_experts_are_kept_without_a_plan(tmp_path):
    inventory = build_inventory(SourceModel(str(save_layout("ernie4_5_vl_moe", tmp_path))))
    assert inventory.skipped_modules["model.language_model.layers.1.mlp.vision_moe.experts"] == VISION_REASON
    assert not any("vision" in name for name in inventory.skipped_weight_counts)


def test_shared_experts_beside_a_router_count_as_unencodable(tmp_path):
    inventory = build_inventory(SourceModel(str(save_layout("inkling_mm_model", tmp_path))))
    names = {name.rpartition(".")[2] for name in inventory.skipped_weight_counts}
    assert "shared_experts" in names
    assert "gate" not in names


def test_matrices_of_one_source_tensor_are_encoded_or_kept_together(tmp_path):
    model = save_architecture("hrm_text", tmp_path / "model", num_hidden_layers=2)
    (tmp_path / "plan.json").write_text('{"default": "fp8@4", "units": {"*attn.gate_proj": "keep"}}')
    with pytest.raises(InputError, match="holds several matrices"):
        tessera.price(model, plan=tmp_path / "plan.json")
