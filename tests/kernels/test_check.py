"""The load-time comparison with the reference."""

from dataclasses import replace

import pytest
import torch

from support.kernel_units import build_activations, build_matrix
from tessera.kernels import stack
from tessera.kernels.check import RouteCheckError
from tessera.kernels.cpu import backend
from tessera.kernels.linear import CodedLinear

CPU = torch.device("cpu")


@pytest.mark.parametrize("mode", ["streamed", "resident"])
def test_incorrect_decoder_is_rejected_at_load(monkeypatch, mode):
    def flatten_reversed_codebook(codebook, device):
        flat_codebook = stack.flatten_codebook(codebook, device)
        return replace(flat_codebook, values=flat_codebook.values.flip(0))

    monkeypatch.setattr(backend, "flatten_codebook", flatten_reversed_codebook)
    with pytest.raises(RouteCheckError, match="differs from the reference"):
        CodedLinear([build_matrix("bf16", 64, 128)], mode, CPU)


@pytest.mark.parametrize("mode", ["streamed", "resident"])
@pytest.mark.parametrize("row_block", [2, 4])  # the last of each member
def test_incorrect_packing_is_rejected_in_a_later_module_of_the_same_shape(monkeypatch, mode, row_block):
    first = build_matrix("e4m3", 150, 128)
    members = [first, replace(build_matrix("e4m3", 100, 128, seed=1), column_scales=first.column_scales)]
    for _ in range(2):
        CodedLinear(members, mode, CPU)

    def build_incorrect_entries(rates):
        entries = backend.build_cell_entries(rates)
        entries[row_block] = entries[0]
        return entries

    monkeypatch.setattr(stack, "build_cell_entries", build_incorrect_entries)
    with pytest.raises(RouteCheckError, match="differs from the reference"):
        CodedLinear(members, mode, CPU)


def test_all_zero_matrix_passes_the_check():
    matrix = build_matrix("e4m3", 64, 64)
    matrix = replace(matrix, row_scales=0 * matrix.row_scales, column_scales=0 * matrix.column_scales)
    assert not CodedLinear([matrix], "streamed", CPU)(build_activations(2, 64)).any()
