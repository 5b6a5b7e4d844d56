"""Scales that keep outlier weights within the codebook's range."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tessera
from support.encoder_inputs import QUICK_RECIPE, build_group, compute_relative_squared_error, encode_unit
from support.tiny import SINK_TOKEN, build_attention_sink_model, save_model
from tessera.checkpoint.decode import build_quantized_weight
from tessera.encoder.codebook import codebook
from tessera.encoder.hessian import HessianAccumulator
from tessera.encoder.recipe import build_recipe
from tessera.encoder.scales import (
    LIMITED_INPUT_MAX_WEIGHT_RATIO,
    MAX_CELL_RMS,
    MAX_WEIGHT_RATIO,
    compute_int8_scales,
    compute_two_sided_scales,
    transform_to_tile,
)
from tessera.kernels.weights import dequantize_weight


def write_token_file(path, tokens):
    path.write_text("".join(json.dumps({"input_ids": sequence}) + "\n" for sequence in tokens.tolist()))
    return path


def test_model_with_massive_activations_and_an_attention_sink_has_low_kl(home, tmp_path):
    """If its outlier is clipped, as in release 0.1.0, this model has a KL of 0.3."""
    model = build_attention_sink_model()
    tokens = torch.randint(250, (48, 64)).index_fill_(1, torch.tensor(0), SINK_TOKEN)
    source = save_model(model, tmp_path / "model")
    model.set_attn_implementation("eager")
    with torch.no_grad():
        output = model.float()(tokens[:2], output_attentions=True, output_hidden_states=True)
    assert output.hidden_states[1].abs().max() > 1000 * output.hidden_states[1].abs().median()
    assert output.attentions[1][..., 8:, 0].mean() > 0.8

    calibration_path = write_token_file(tmp_path / "calibration.jsonl", tokens[:32])
    evaluation_path = write_token_file(tmp_path / "evaluation.jsonl", tokens[32:])
    plan_path = tmp_path / "plan.json"
    plan_path.write_text('{"default": "keep", "units": {"*.0.mlp.down_proj": "bf16@4"}}')
    tessera.encode(source, plan=plan_path, calibration=calibration_path, out=tmp_path / "out")
    report = tessera.eval(tmp_path / "out", teacher=source, eval_text=evaluation_path, mode="resident")
    assert report["kl_mean"] < 0.003
    (unit,) = tessera.Ledger().sql("FROM units")
    assert unit["attempts"] == 1
    assert unit["weighted_error"] == pytest.approx(unit["predicted_weighted_error"], rel=0.2)


@given(st.integers(0, 2**16), st.integers(1, 40), st.floats(1, 6), st.sampled_from([1, 8, 64]), st.booleans())
def test_every_scaled_weight_and_cell_is_within_its_limit(seed, outlier_count, log_magnitude, patch_size, limit_input):
    generator = torch.Generator().manual_seed(seed)
    W = torch.randn(256, 384, generator=generator)
    for row, column in torch.randint(256, (outlier_count, 2), generator=generator).tolist():
        W[row : row + patch_size, column : column + patch_size] *= 10**log_magnitude
    W /= W.abs().max()
    H_diagonal, G_diagonal = (torch.randn(size, generator=generator).mul(3).exp() for size in (384, 256))
    row_scales, column_scales = compute_two_sided_scales(W, H_diagonal, G_diagonal, seed, limit_input)
    scaled = transform_to_tile(W, row_scales, column_scales, rotated=False)
    assert scaled.abs().max() < 1.001 * (LIMITED_INPUT_MAX_WEIGHT_RATIO if limit_input else MAX_WEIGHT_RATIO)
    assert scaled.square().view(4, 64, 6, 64).mean((1, 3)).sqrt().max() < 1.001 * MAX_CELL_RMS


def test_outlier_weight_does_not_increase_the_int8_step_of_a_massive_activation():
    """Widening column 9 would multiply its massive input, which sets the step. The error would be 4.5e-5."""
    weight = torch.randn(128, 512)
    weight[5, 9] = 100
    x = torch.randn(2048, 512)
    x[:, 9] = 300
    accumulator = HessianAccumulator([128], 512, 1, torch.device("cpu"))
    accumulator.add_batch(x, [torch.randn(2048, 128)])
    unit = encode_unit(weight, accumulator.compute_factors(len(x)), "int8@4").unit
    matrix = build_quantized_weight(unit, {unit.rung.family: codebook("int8", QUICK_RECIPE.state_bits)})
    actual = matrix.apply_linear(x)[:, 64:]
    expected = x @ dequantize_weight(matrix)[64:].T
    assert compute_relative_squared_error(actual, expected) < 1.5e-5


def test_int8_limits_the_column_scales_only_of_the_matrices_with_a_massive_activation():
    W = torch.randn(3, 128, 512)
    W[:2, 5, 9] = 100
    W[2] = 0
    H_diagonal = torch.ones(3, 512)
    H_diagonal[0, 9] = 1e4
    H_diagonal[1, 9] = 1e-4
    arguments = W, H_diagonal, torch.ones(3, 128), 0
    row_scales, column_scales = compute_int8_scales(*arguments)
    standard_row_scales, standard_column_scales = compute_two_sided_scales(*arguments)
    assert column_scales[0, 9].abs() < standard_column_scales[0, 9].abs() / 2
    assert torch.equal(row_scales[1:], standard_row_scales[1:])
    assert torch.equal(column_scales[1:], standard_column_scales[1:])


@pytest.mark.parametrize(
    ("rung_spec", "recipe"),
    [
        ("bf16@4", QUICK_RECIPE),
        ("fp8@2", build_recipe("best")),
        ("nvfp4@3.75", QUICK_RECIPE),
        ("int8@4", QUICK_RECIPE),
        ("2,4", QUICK_RECIPE),
        ("fp8@4", build_recipe("quick", name="plain")),
        ("int8@4", build_recipe("quick", name="plain")),
        ("nvfp4@3.5", build_recipe("quick", name="plain")),
    ],
)
def test_outlier_in_a_sensitive_row_and_column_is_not_clipped(rung_spec, recipe):
    weight, hessian = build_group(outlier=300)
    unit = encode_unit(weight, hessian, rung_spec, recipe).unit
    codebooks = {unit.rung.family: codebook(unit.rung.family, recipe.state_bits)}
    dequantized = dequantize_weight(build_quantized_weight(unit, codebooks))
    assert dequantized[5, 9] == pytest.approx(300, rel=0.05)
