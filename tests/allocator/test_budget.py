"""Validation of budgets."""

import pytest

from support.tiny import build_bf16_inventory
from tessera.allocator.budget import Budget, build_bits_budget, build_size_budget
from tessera.errors import InputError
from tessera.format.rungs import FP8


@pytest.mark.parametrize("bits", [0.9, 9, -1, float("nan"), float("inf")])
def test_out_of_range_bits_error_gives_valid_range(bits):
    with pytest.raises(InputError, match=r"takes 1\.0\d* to 8\.0"):
        build_bits_budget(build_bf16_inventory({"m": (1024, 1024)}), ["m"], [FP8], bits)


@pytest.mark.parametrize(
    ("size", "message"), [("4,5GB", "not a size"), ("4 parsecs", "not a size"), ("1kB", "at least 1")]
)
def test_invalid_size_error_gives_remedy(size, message):
    with pytest.raises(InputError, match=message):
        build_size_budget(build_bf16_inventory({"m": (1024, 1024)}), ["m"], [FP8], "file_bytes", size)


def test_to_dict_has_the_stored_keys():
    assert Budget("file_bytes", 1000).to_dict() == {"figure": "file_bytes", "limit": 1000}
