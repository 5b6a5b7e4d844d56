import gzip

import pytest

from support.ledgers import SAMPLE_DIGEST, append_notes, query_receipt_ids, read_indexed_ids
from tessera.errors import FormatError, InputError
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt


def test_ledgers_merge_idempotently_and_in_any_order(tmp_path):
    ledgers = [Ledger(tmp_path / name) for name in "ab"]
    receipt_ids = [receipt_id for ledger in ledgers for receipt_id in append_notes(ledger)]
    export_paths = [ledger.export(tmp_path / f"{ledger.home.name}.gz")["file"] for ledger in ledgers]
    assert [row["added"] for row in ledgers[0].merge(*export_paths, *export_paths)] == [0, 3, 0, 0]
    ledgers[1].merge(export_paths[0])
    assert read_indexed_ids(ledgers[0]) == read_indexed_ids(ledgers[1]) == sorted(receipt_ids)
    for index, ledger in enumerate(ledgers):
        ledger.export(tmp_path / f"{index}.gz")
    assert (tmp_path / "0.gz").read_bytes() == (tmp_path / "1.gz").read_bytes()
    with pytest.raises(InputError, match="File exists"):
        ledgers[0].export(export_paths[0])


@pytest.mark.parametrize(
    ("corrupt_export", "message"),
    [
        (lambda data: gzip.compress(data)[:-9], "Cannot read"),
        (lambda data: data, "Not a gzipped file"),
        (lambda data: gzip.compress(data.replace(b'"number":2', b'"number":7')), "altered, added or removed"),
        (lambda data: gzip.compress(data.replace(b'"version":1', b'"version":2', 1)), "upgrade"),
        (lambda data: gzip.compress(data + Receipt("text", {}, key="../..").data), "not a receipt"),
        (lambda data: gzip.compress(data + Receipt("text", {}, files={"../x": SAMPLE_DIGEST}).data), "not a receipt"),
        (lambda data: gzip.compress(data + Receipt("revoke", {}).data), "not a receipt"),
        (lambda data: gzip.compress(data + Receipt("text", {}, created_at="today").data), "not a receipt"),
    ],
)
def test_an_invalid_export_adds_nothing(home, tmp_path, corrupt_export, message):
    source_ledger = Ledger(tmp_path / "source")
    append_notes(source_ledger)
    path = tmp_path / "export.gz"
    source_ledger.export(path)
    path.write_bytes(corrupt_export(gzip.decompress(path.read_bytes())))
    with pytest.raises((InputError, FormatError), match=message):
        Ledger().merge(path)
    assert query_receipt_ids(Ledger()) == []
