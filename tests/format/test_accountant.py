"""The accountant's memory figures for modules that are dequantized at load."""

import pytest

from tessera.format.accountant import compute_price
from tessera.format.inventory import LAYER, Inventory, Matrix
from tessera.format.rungs import Rung
from tessera.format.tensorfile import TensorSpec


@pytest.mark.parametrize("rung", ["fp8@2", "nvfp4@3"])
def test_latent_attention_counts_kv_b_proj_at_its_dense_size(rung):
    def price_module(name):
        matrix = Matrix(256, 100, f"{name}.weight", 0, False, name, LAYER)
        inventory = Inventory({name: matrix}, {}, {matrix.tensor: TensorSpec("BF16", (256, 100))})
        return compute_price(inventory, {name: Rung.parse(rung)})

    absorbed, called = price_module("self_attn.kv_b_proj"), price_module("self_attn.q_b_proj")
    assert absorbed.resident_bytes == absorbed.streamed_bytes - absorbed.table_bytes == 2 * 256 * 100
    assert called.resident_bytes < absorbed.resident_bytes
    assert called.encoded_bytes == absorbed.encoded_bytes
