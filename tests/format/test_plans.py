"""Reading plan files, and resolving them against a model."""

import json

import pytest

from tessera.errors import InputError
from tessera.format.plans import Plan, serialize_assignment
from tessera.models.source import SourceModel
from tessera.models.structure import build_inventory

Q_PROJ = "model.layers.0.self_attn.q_proj"
V_PROJ = "model.layers.0.self_attn.v_proj"


@pytest.fixture
def resolve_plan(llama, tmp_path):
    """A function from a plan, as JSON data or raw bytes, to the rung spec of each of `llama`'s units."""
    inventory = build_inventory(SourceModel(str(llama)))

    def read_and_resolve(plan):
        (tmp_path / "plan.json").write_bytes(plan if isinstance(plan, bytes) else json.dumps(plan).encode())
        return serialize_assignment(Plan.read(tmp_path / "plan.json").resolve(inventory))

    return read_and_resolve


def test_patterns_defaults_and_keep(resolve_plan):
    rungs = resolve_plan({"default": "fp8@4", "units": {"*.v_proj": "fp8@5", "lm_head": "keep", "*.o_proj": "keep"}})
    assert (len(rungs), rungs[Q_PROJ], rungs[V_PROJ]) == (12, "fp8@4", "fp8@5")


def test_exact_name_overrides_pattern_and_later_pattern_overrides_earlier(resolve_plan):
    rungs = resolve_plan({"units": {V_PROJ: "fp8@6", "*": "fp8@3", "*.self_attn.*": "fp8@5"}})
    assert (rungs[V_PROJ], rungs[Q_PROJ], rungs["model.layers.0.mlp.up_proj"]) == ("fp8@6", "fp8@5", "fp8@3")


def test_pattern_encodes_head_only_if_it_matches_no_layer(resolve_plan):
    assert "lm_head" not in resolve_plan({"default": "fp8@4", "units": {"*": "fp8@5"}})
    assert resolve_plan({"units": {"*head": "fp8@6"}}) == {"lm_head": "fp8@6"}


def test_plan_with_bom_crlf_and_mixed_case_is_accepted(resolve_plan):
    saved = '{\r\n "Default": "FP8@4 ",\r\n\r\n "units": {"*.v_proj.weight": "Fp8@5", "lm_head": "Keep"}\r\n}\r\n'
    assert resolve_plan(saved.encode("utf-8-sig")) == resolve_plan({"default": "fp8@4", "units": {"*.v_proj": "fp8@5"}})


def test_prismaquant_layer_config_is_accepted(resolve_plan):
    config = {
        "__prismaquant__": {"version": 3},
        f"{Q_PROJ}.weight": "TESSERA_E4M3_K1_R1024",
        Q_PROJ.replace("q_", "k_"): {"tessera_format": "TESSERA_E4M3_K1_R901", "data_type": "tessera"},
        V_PROJ: "tessera_e4m3_k1_r1280 ",
        "model.layers.0.self_attn.o_proj": "TESSERA_BF16_K1_R1792",
        "model.layers.0.mlp.down_proj": {"tessera_format": "TESSERA_E2M1_K2_R896"},
        "model.layers.1.mlp.down_proj": "BF16",
        "lm_head.weight": "BF16",
    }
    assert sorted(resolve_plan(config).values()) == ["bf16@7", "fp8@3.51953125", "fp8@4", "fp8@5", "nvfp4@3.5"]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({Q_PROJ: "FP8"}, "q_proj.*stock FP8"),
        ({Q_PROJ: {"tessera_format": "NVFP4"}}, "q_proj.*stock NVFP4"),
        ({Q_PROJ: "TESSERA_E2M1_K1_R896"}, "unknown format.*E2M1_K2"),
        ({Q_PROJ: "TESSERA_E4M3_K1_R4096"}, "q_proj.*1 to 8"),
        ({Q_PROJ: {"bits": 4}}, "tessera_format"),
        ({Q_PROJ: "BF16", f"{Q_PROJ}.weight": "BF16"}, "given twice"),
        ({"default": "fp8@4", "units": {"*.v_prj": "fp8@5"}}, r"nearest is '\*.v_proj'"),
        ({"default": "fp8@4", "units": {Q_PROJ: "fp8@12"}}, "q_proj.*1 to 8"),
        (b'{"units": {"*": "fp8@4", "*": "fp8@5"}}', "given twice"),
        ({"units": {Q_PROJ: "fp8@4", f"{Q_PROJ}.weight": "fp8@4"}}, "given twice"),
        ({"default": "fp8@4", "units": {"*.k_proj": "bf16@4"}}, "layers.0.self_attn.qkv_proj"),
        ({"default": "fp8@4", "units": {"*.v_proj": "keep"}}, "layers.0.self_attn.qkv_proj"),
        ({"default": "fp8@4", "units": {"model.norm": "fp8@4"}}, "outside the decoder"),
        ({"default": 4}, "must be a string"),
        ({"defualt": "fp8@4"}, "unknown key"),
        ({"default": "fp8@4", "version": 2}, "version 1"),
        ({}, "encodes nothing"),
        ([], "one JSON object"),
        (b"", "it is empty"),
        (b"[" * 100000, "nested deeper"),
        ({"default": "fp8@4", "DEFAULT": "fp8@5"}, "given twice"),
        ('{"default":\xa0"fp8@4"}'.encode(), r"near .*\\xa0"),
        ('{"default": "fp8@4"}'.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_plan_error_names_cause(resolve_plan, plan, message):
    with pytest.raises(InputError, match=message):
        resolve_plan(plan)
