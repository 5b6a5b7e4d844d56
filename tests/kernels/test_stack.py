"""The validation of matrices that are packed into one module."""

from dataclasses import replace

import pytest
import torch

from support.kernel_units import build_matrix
from tessera.kernels.linear import CodedLinear


def test_incompatible_members_are_rejected():
    matrix = build_matrix("bf16", 64, 128)
    word_count = len(matrix.words)
    invalid_members = {
        "equal columns": build_matrix("bf16", 64, 64),
        "share their column scales": replace(matrix, column_scales=-matrix.column_scales),
        f"Matrix 1 has {word_count - 1} packed words.* {word_count}": replace(matrix, words=matrix.words[:-1]),
        "no code for the rates": replace(matrix, rates=torch.full_like(matrix.rates, 11)),
    }
    for message, member in invalid_members.items():
        with pytest.raises(ValueError, match=message):
            CodedLinear([matrix, member], "streamed", torch.device("cpu"))
