"""The SQL views, on copies of one home with the evidence of real promotions."""

import re
from pathlib import Path

import tessera
from support.ledgers import list_rung_standings
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def append_verdict_copy(report, verdict, **input_overrides):
    """Append a copy of the verdict's receipt in `report`, with the outcome `verdict`."""
    original = Ledger().get_receipt(report["receipt"])
    Ledger().append(Receipt("verdict", original.inputs | input_overrides, original.result | {"verdict": verdict}))


def test_a_pass_or_fail_applies_only_within_its_scope(reports):
    append_verdict_copy(reports["rung"], "inconclusive")
    assert list_rung_standings() == [("attested", "exact KL")]
    append_verdict_copy(reports["rung"], "fail")
    append_verdict_copy(reports["rung"], "pass", scope=reports["rung"]["scope"] | {"mode": "resident"})
    assert list_rung_standings() == [("attested", "exact KL"), ("failed", "exact KL")]


def test_each_grade_of_evidence_is_listed_and_only_a_verdict_attests(reports, tmp_path, monkeypatch):
    chain = Ledger().store.read_with_ancestors([reports["rung"]["receipt"]])
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path))
    standings = []
    for receipt in chain:
        Ledger().append(receipt)
        is_checkpoint_evaluation = receipt.kind == "evaluate" and "checkpoint" in receipt.inputs
        if receipt.kind in ("verify", "census", "verdict") or is_checkpoint_evaluation:
            standings += list_rung_standings()
    assert standings == [
        ("unmeasured", None),
        ("unmeasured", "route only"),
        ("unmeasured", "exact KL"),
        ("attested", "exact KL"),
    ]
    verify_id = next(receipt.id for receipt in chain if receipt.kind == "verify")
    bound_inputs = {"checkpoint": reports["rung"]["digest"], "teacher": reports["rung"]["scope"]["model"]}
    Ledger().append(Receipt("bound", bound_inputs, {"kl_lower": 0.1, "kl_upper": 0.2}, parents=[verify_id]))
    assert sorted(list_rung_standings()) == [("attested", "exact KL"), ("unmeasured", "KL bound")]
    assert sorted(bool(row["command"]) for row in Ledger().why("fp8@3")) == [False, True]


def test_the_documented_queries_return_rows_and_the_documented_columns_exist(reports):
    tessera.release(reports["plan"]["checkpoint"], alias="prod", engine="torch")
    for query in re.findall(r"```sql\n(.*?)```", (DOCS_DIRECTORY / "queries.md").read_text(), re.DOTALL):
        assert Ledger().sql(query) or "test_coverage" in query, query
    views_page = (DOCS_DIRECTORY / "views.md").read_text()
    for view, description in re.findall(r"^\| `(\w+)` \| [^:|]+: (.*) \|$", views_page, re.MULTILINE):
        assert set(re.findall(r"`(\w+)`", description)) <= set(Ledger().query(f"FROM {view}").columns), view


def test_the_frontier_excludes_a_dominated_checkpoint(reports):
    optimal_digests = {row["checkpoint"] for row in Ledger().sql("FROM frontier WHERE optimal")}
    assert {name for name, report in reports.items() if report["digest"] in optimal_digests} == {"plan", "rung"}
