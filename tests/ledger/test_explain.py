import re
import shlex

import pytest

from support.ledgers import list_rung_standings
from tessera.ledger import Ledger, identity


@pytest.mark.parametrize(
    ("function_name", "component", "checkpoint_status"),
    [("digest_encoder_code", "encoder", "attested"), ("get_runtime_identity", "runtime", "stale")],
)
def test_another_encoder_or_runtime_makes_evidence_stale(
    reports, monkeypatch, function_name, component, checkpoint_status
):
    monkeypatch.setattr(identity, function_name, lambda *_: "another")
    (rung_row,) = Ledger().why("FP8@3.0")
    assert rung_row["status"] == "stale"
    assert f"another {component}" in rung_row["because"]
    checkpoint_rows = Ledger().sql(f"FROM checkpoints WHERE checkpoint = '{reports['plan']['digest']}'")
    assert checkpoint_rows[0]["status"] == checkpoint_status


def test_why_prints_the_receipt_chain_or_a_command_that_supplies_the_missing_evidence(cli, reports):
    output = cli("ledger", "why", "fp8@3")[1]
    assert re.search("attested.*calibrate.*encode.*census.*evaluate.*verdict", output, re.DOTALL)
    assert "tessera promote MODEL --rung bf16@7" in cli("ledger", "why", "bf16@7")[1]
    (row,) = Ledger().why(reports["bad"]["arms"]["control"]["rung"])
    assert row["status"] == "unmeasured"
    assert cli(*shlex.split(row["command"])[1:])[0] == 0
    assert list_rung_standings(row["rung"]) == [("attested", "exact KL")]
