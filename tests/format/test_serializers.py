"""The keys of serialized dataclasses are stored formats: renaming a field must not change them."""

import json
from dataclasses import fields

import pytest

from tessera.checkpoint.manifest import Provenance, Slicing
from tessera.format.accountant import Price
from tessera.format.inventory import Matrix
from tessera.format.tensorfile import TensorSpec

STRICTLY_TYPED_RECORDS = [
    (
        Matrix(2, 3, "a.weight", 6, True, "a", "layer"),
        '{"rows": 2, "columns": 3, "tensor": "a.weight", "offset": 6, "transposed": true, "group": "a", '
        '"role": "layer"}',
    ),
    (
        Provenance("aa", "bb", True, "cc", "plain", "quick", 7),
        '{"source": "aa", "calibration": "bb", "calibration_sampled": true, "encoder": "cc", "recipe": "plain", '
        '"effort": "quick", "seed": 7}',
    ),
    (
        Slicing(2, False, "dd", "fp8@4", 100),
        '{"ranks": 2, "expert_parallel": false, "whole": "dd", "whole_rung": "fp8@4", "whole_encoded_bytes": 100}',
    ),
]
RECORDS = [
    *STRICTLY_TYPED_RECORDS,
    (TensorSpec("BF16", (2, 3)), '{"dtype": "BF16", "shape": [2, 3]}'),
    (
        Matrix(2, 3, "a.weight", 2, True, "a", "expert", stride=4),
        '{"rows": 2, "columns": 3, "tensor": "a.weight", "offset": 2, "transposed": true, "group": "a", '
        '"role": "expert", "stride": 4}',
    ),
]


def get_case_id(value):
    return "json" if isinstance(value, str) else type(value).__name__


@pytest.mark.parametrize(("instance", "expected_json"), RECORDS, ids=get_case_id)
def test_record_round_trips_with_pinned_keys(instance, expected_json):
    assert json.dumps(instance.to_dict()) == expected_json
    assert type(instance).from_dict(json.loads(expected_json)) == instance
    assert len(instance.to_dict()) == sum(getattr(instance, field.name) != field.default for field in fields(instance))


@pytest.mark.parametrize(("instance", "stored_json"), STRICTLY_TYPED_RECORDS, ids=get_case_id)
def test_missing_key_or_wrong_type_is_rejected(instance, stored_json):
    record = json.loads(stored_json)
    for key, value in record.items():
        wrong_value = True if type(value) is int else 1  # bool is a subclass of int
        with pytest.raises(TypeError, match=key):
            type(instance).from_dict(record | {key: wrong_value})
        with pytest.raises(KeyError, match=key):
            type(instance).from_dict({other: record[other] for other in record if other != key})


def test_price_has_pinned_keys():
    assert list(Price(1, 2, 3, 4, 5, 6, 7, 8, 9).to_dict().items()) == [
        ("units", 1),
        ("weights", 2),
        ("encoded_bytes", 3),
        ("bundle_bytes", 4),
        ("table_bytes", 5),
        ("kept_bytes", 6),
        ("file_bytes", 7),
        ("streamed_bytes", 8),
        ("resident_bytes", 9),
        ("bits_per_weight", 12.0),
    ]
