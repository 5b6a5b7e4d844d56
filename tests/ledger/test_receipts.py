import json

import pytest

from tessera.errors import FormatError
from tessera.format.digests import digest_bytes, serialize_canonical_json
from tessera.ledger.storage.receipts import Receipt, parse_receipt

VERSION_1_FIELDS = {
    "kind": "encode",
    "inputs": {"seed": 0},
    "result": {"units": {}},
    "run": "1" * 64,
    "key": "2" * 64,
    "parents": ["3" * 64],
    "files": {"model.safetensors": "4" * 64},
    "seconds": 1.5,
    "created_at": "2026-01-02T03:04:05.000006+00:00",
    "version": 1,
}
VERSION_2_FIELDS = VERSION_1_FIELDS | {"supersedes": ["5" * 64], "version": 2}


def serialize_fields(fields):
    return serialize_canonical_json({"schema": "tessera.receipt"} | fields)


@pytest.mark.parametrize("fields", [VERSION_1_FIELDS, VERSION_2_FIELDS], ids=["version 1", "version 2"])
def test_each_version_round_trips_with_exactly_its_stored_keys(fields):
    data = serialize_fields(fields)
    receipt = parse_receipt(data, "The receipt")
    assert receipt == Receipt.from_dict(fields) == Receipt(**fields)
    assert receipt.to_dict() == fields
    assert (receipt.data, receipt.id) == (data, digest_bytes(data))


def test_a_new_receipt_has_the_keys_of_version_2():
    stored = json.loads(Receipt("note", {}).data)
    assert stored.keys() == {"schema", *VERSION_2_FIELDS}
    assert stored["version"] == 2


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param(VERSION_1_FIELDS | {"supersedes": []}, id="version 1 with supersedes"),
        pytest.param(VERSION_1_FIELDS | {"version": 2}, id="version 2 without supersedes"),
        pytest.param(VERSION_2_FIELDS | {"comment": ""}, id="unknown key"),
    ],
)
def test_a_missing_or_extra_key_is_rejected(fields):
    with pytest.raises(FormatError, match="not a receipt"):
        parse_receipt(serialize_fields(fields), "The receipt")


def test_a_later_version_is_rejected_with_the_remedy():
    with pytest.raises(FormatError, match="upgrade Tessera"):
        parse_receipt(serialize_fields(VERSION_2_FIELDS | {"version": 3}), "The receipt")
