import shlex

import pytest

import tessera
from tessera.errors import InputError
from tessera.ledger import Ledger, identity
from tessera.ledger.storage.receipts import Receipt


def index_differences(rows):
    return {(row["section"], row["name"]): row for row in rows}


def test_why_explains_an_alias_as_it_becomes_stale_and_revoked(cli, reports, monkeypatch):
    plan = reports["plan"]
    tessera.release(plan["checkpoint"], alias="prod", why="the smallest", who="ci")
    (row,) = Ledger().why("prod")
    assert (row["status"], row["checkpoint"], row["command"]) == ("attested", plan["digest"], None)
    assert row["because"] == f"pass: {plan['reason']}"
    assert row["chain"][-1]["receipt"] == plan["receipt"]
    assert "release by ci" in cli("ledger", "why", "prod")[1]

    runtime = plan["scope"]["runtime"]
    monkeypatch.setattr(identity, "get_runtime_identity", lambda *_: runtime | {"torch": "99.0"})
    (row,) = Ledger().why("prod")
    assert (row["status"], row["command"]) == ("stale", "tessera reattest prod")
    assert row["because"].endswith(f"torch {runtime['torch']} is now 99.0")
    assert "--eval-tokens 1024" in Ledger().why(plan["digest"])[0]["command"]

    tessera.revoke("prod", why="wrong text")
    (row,) = Ledger().why("prod")
    assert row["status"] == "revoked"
    assert cli(*shlex.split(row["command"])[1:])[0] == 0


def test_why_takes_a_checkpoint_by_directory_digest_or_verdict(reports, encoded):
    plan = reports["plan"]
    (row,) = Ledger().why(plan["checkpoint"])
    assert (row["kind"], row["status"], row["costliest_units"]) == ("checkpoint", "attested", [])
    assert Ledger().why(plan["digest"][:12]) == Ledger().why(plan["receipt"][:12].upper()) == [row]
    (row,) = Ledger().why(encoded)
    assert row["status"] == "unmeasured"
    assert "--checkpoint" in row["command"]


def test_why_names_the_units_that_made_a_run_fail(cli, reports):
    failed = reports["bad"]
    (row,) = Ledger().why(failed["run"][:12])
    assert row["because"] == f"fail: {failed['reason']}"
    assert row["costliest_units"] == Ledger().why(failed["digest"])[0]["costliest_units"]
    units = row["costliest_units"]
    assert {(unit["unit"].rpartition(".")[2], unit["rung"]) for unit in units[:2]} == {("v_proj", "fp8@1")}
    assert units[0]["excess_kl"] >= units[1]["excess_kl"] > 0
    assert units[0]["unit"] in cli("ledger", "why", failed["run"][:12])[1]


def test_why_explains_a_sweep_and_its_unfinished_arms(cli, home):
    ledger = Ledger()
    sweep = ledger.append(Receipt("run", {"command": "sweep"}))
    for result in ({"status": "failed", "error": "no memory"}, {"status": "cancelled"}):
        arm = ledger.append(Receipt("run", {"command": "promote", "sweep": sweep.id}))
        ledger.append(Receipt("run_end", {}, result, arm.id))
    rows = ledger.why(sweep.id)
    assert [row["status"] for row in rows] == ["running", "failed", "cancelled"]
    assert (rows[1]["because"], rows[2]["command"]) == ("no memory", f"tessera logs {arm.id[:12]}")
    assert cli("ledger", "why", sweep.id[:12])[0] == cli("ledger", "diff", sweep.id[:12], arm.id[:12])[0] == 0


@pytest.mark.parametrize(
    ("subject", "message"), [("nothing", "is not a rung"), ("' OR 1=1 --", "is not a rung"), ("fp8@99", "out of range")]
)
def test_an_unknown_subject_is_refused(home, subject, message):
    with pytest.raises(InputError, match=message):
        Ledger().why(subject)


def test_diff_lists_settings_rates_and_results_with_a_paired_ratio(cli, reports):
    plan, failed = reports["plan"], reports["bad"]
    rows = index_differences(Ledger().diff(plan["run"][:12], failed["run"][:12]))
    assert (rows["settings", "bits"]["a"], rows["settings", "bits"]["b"]) == (4, None)
    assert rows["rates", "model.layers.*.self_attn.v_proj"]["b"] == 1
    assert rows["units", "model.layers.0.self_attn.v_proj"]["change"] > 0
    assert (rows["results", "verdict"]["a"], rows["results", "verdict"]["b"]) == ("pass", "fail")
    assert rows["results", "kl_mean"]["note"].startswith(f"{failed['kl_mean'] / plan['kl_mean']:.3f} times")
    assert not {("settings", "seed"), ("versions", "torch")} & rows.keys()

    tessera.release(plan["checkpoint"], alias="prod")
    assert index_differences(Ledger().diff("prod", failed["checkpoint"])) == rows
    assert Ledger().diff("prod", plan["run"]) == []
    assert "mean rates" in cli("ledger", "diff", "prod", failed["digest"][:12])[1]
    assert cli("ledger", "diff", "prod", "fp8@3")[0] == 2


def test_diff_lists_library_versions(reports):
    ledger = Ledger()
    recorded = ledger.get_receipt(reports["plan"]["run"])
    versions = recorded.result["versions"]
    upgraded = ledger.append(Receipt("run", recorded.inputs, {"versions": versions | {"torch": "99.0"}}))
    rows = index_differences(ledger.diff(recorded.id, upgraded.id))
    assert (rows["versions", "torch"]["a"], rows["versions", "torch"]["b"]) == (versions["torch"], "99.0")
    assert ("versions", "numpy") not in rows


def test_a_query_that_compares_with_a_short_digest_gets_a_hint(cli, reports):
    query = f"SELECT unit FROM units WHERE checkpoint = '{reports['plan']['digest'][:12]}'"
    assert "^@" in cli("ledger", "sql", query)[2]
    assert len(Ledger().sql(query.replace("=", "^@"))) == 14
