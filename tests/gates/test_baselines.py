import pytest
import torch

from support.tiny import build_bf16_inventory
from tessera.gates.baselines import Nvfp4Quantizer, RtnQuantizer, select_rtn_quantizer


@pytest.mark.parametrize("bits", [1.1, 3.05, 4, 4.2, 7.9, 16.1])
def test_rounding_is_no_smaller_and_not_much_larger(bits):
    matrices = build_bf16_inventory({"m": (1536, 576)}).matrices.values()
    min_bytes = int(bits * 1536 * 576 / 8)
    assert min_bytes <= select_rtn_quantizer(matrices, min_bytes).count_bytes(matrices) <= min_bytes * 1.15


def test_rounding_keeps_to_its_levels():
    weight = torch.randn(4, 80, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    rounded = RtnQuantizer(2, 32).round_to_nearest(weight)
    assert [len(rounded[1, start : start + 32].unique()) for start in (0, 32, 64)] == [4, 4, 4]
    assert (rounded - weight).abs().max() < 1
    assert not rounded[0].any()


@pytest.mark.parametrize("quantizer", [RtnQuantizer(4, 64), RtnQuantizer(3, 0), Nvfp4Quantizer()], ids=str)
def test_gptq_is_rounding_on_white_inputs_and_beats_it_on_others(quantizer):
    torch.manual_seed(0)
    weight = torch.randn(32, 150)
    x = torch.randn(999, 20) @ torch.randn(20, 150) + 0.3 * torch.randn(999, 150)
    torch.testing.assert_close(quantizer.apply_gptq(weight, torch.eye(150)), quantizer.round_to_nearest(weight))
    errors = [
        (x @ (weight - quantized).T).square().sum()
        for quantized in (quantizer.apply_gptq(weight, x.T @ x), quantizer.round_to_nearest(weight))
    ]
    assert errors[0] < 0.3 * errors[1]


def test_stock_nvfp4_takes_4_and_a_half_bits_and_has_its_known_error():
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    assert (
        Nvfp4Quantizer().count_bytes(build_bf16_inventory({"m": (256, 256)}).matrices.values())
        == 256 * 256 * 9 // 16 + 4
    )
    assert (Nvfp4Quantizer().round_to_nearest(weight) - weight).square().mean().item() == pytest.approx(0.009, rel=0.03)
