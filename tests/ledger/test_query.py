import csv
import io

import pandas
import pytest

from support.ledgers import query_receipt_ids
from tessera.errors import InputError
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM indexed",
        "SELECT 1; DROP VIEW runs",
        "COPY receipts TO '{file}.csv'",
        "ATTACH '{file}.db'",
        "FROM read_text('{file}')",
        "SET enable_external_access = true",
        "SELEC 1",
        "FROM nothing",
        "",
    ],
)
def test_a_query_cannot_modify_the_ledger_or_access_a_file(home, tmp_path, query):
    private_path = tmp_path / "private"
    private_path.write_text("private")
    receipt = Ledger().append(Receipt("note", {}))
    with pytest.raises(InputError):
        Ledger().sql(query.format(file=private_path))
    assert query_receipt_ids(Ledger()) == [receipt.id]
    assert list(tmp_path.iterdir()) == [private_path]


def test_csv_escapes_formulas_and_json_and_parquet_preserve_them(home, capsysbinary):
    from tessera.cli.main import main

    def capture_output(output_format, query='SELECT \'=1+1, "é"\' AS "@name", -1.5::DOUBLE AS kl'):
        assert main(["ledger", "sql", query, "--format", output_format]) == 0
        return io.BytesIO(capsysbinary.readouterr().out)

    csv_rows = list(csv.reader(io.TextIOWrapper(capture_output("csv"), "utf-8")))
    assert csv_rows == [["'@name", "kl"], ['\'=1+1, "é"', "-1.5"]]
    assert capture_output("csv", "SELECT id FROM runs").read() == b"id\r\n"
    for frame in (pandas.read_json(capture_output("json")), pandas.read_parquet(capture_output("parquet"))):
        assert frame.to_dict("records") == [{"@name": '=1+1, "é"', "kl": -1.5}]
