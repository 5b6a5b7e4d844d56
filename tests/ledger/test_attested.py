"""The Python lookup in `contracts.attested` against the SQL views, on a seeded random history of decisions."""

import json
import random
from dataclasses import replace
from itertools import product

from tessera.contracts.attested import POLICY_VARIABLE, describe_attestation, select_entry
from tessera.contracts.scope import Scope, ServingScope
from tessera.format.digests import digest_json
from tessera.format.rungs import Rung
from tessera.gates.policy import Policy
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt

RUNGS = ("fp8@2", "fp8@3", "fp8@4", "fp8@5", "fp8@6")
RUNGS_BY_CHECKPOINT = {digest_json(index): RUNGS[index % len(RUNGS)] for index in range(20)}
STREAMED = ServingScope({"engine": "torch", "code": digest_json("code")}, "x86_64", "streamed", "eager", 1)
SCOPES = [
    Scope(digest_json("encoder"), digest_json("model"), "dense", serving).to_dict()
    for serving in (STREAMED, replace(STREAMED, mode="resident"))
]
POLICIES = (Policy(), Policy(name="strict", kl_ceiling=0.01), Policy(name="lax", kl_ceiling=9.0))
VERDICT_COUNT = 150
REVOKED_VERDICT_COUNT = 15


def build_random_history(rng):
    """Return verdicts, some of which supersede earlier ones, and revocations of each type of subject."""
    verdicts = []
    for _ in range(VERDICT_COUNT):
        checkpoint = rng.choice(list(RUNGS_BY_CHECKPOINT))
        policy = rng.choice(POLICIES)
        inputs = {
            "checkpoint": checkpoint,
            "rung": RUNGS_BY_CHECKPOINT[checkpoint],
            "scope": rng.choice(SCOPES),
            "policy": {"name": policy.name} | policy.settings,
            "sliced_from": [],
        }
        result = {"verdict": rng.choice(["pass", "pass", "fail", "inconclusive"]), "reason": "a test", "model": "tiny"}
        superseded_ids = [earlier.id for earlier in verdicts if earlier.inputs == inputs and rng.random() < 0.5]
        verdicts.append(Receipt("verdict", inputs, result, supersedes=superseded_ids))
    subjects = [RUNGS[0], digest_json(1), *(verdict.id for verdict in rng.sample(verdicts, REVOKED_VERDICT_COUNT))]
    return [*verdicts, *(Receipt("revoke", {"subject": subject, "who": "ci", "why": "a test"}) for subject in subjects)]


def is_attested_by_view(standings, policy):
    """Apply the rule in docs/attestation.md to the rows of `standings` for one checkpoint and scope."""
    statuses = {row["policy"]: row["status"] for row in standings if row["status"] != "unmeasured"}
    if policy:
        return statuses.get(policy.name) == "attested"
    if "default" in statuses:
        return statuses["default"] == "attested"
    return set(statuses.values()) == {"attested"}


def test_the_python_lookup_agrees_with_the_standings_view(home, monkeypatch):
    ledger = Ledger()
    for receipt in build_random_history(random.Random(0)):
        ledger.append(receipt)
    ledger.publish()
    standings = ledger.sql("FROM standings WHERE subject = checkpoint")
    all_entries = ledger.get_standings("subject = checkpoint")
    assert {row["status"] for row in standings} == {"attested", "failed", "revoked", "unmeasured"}

    for (checkpoint, rung), scope, policy in product(RUNGS_BY_CHECKPOINT.items(), SCOPES, (None, *POLICIES)):
        rows = [row for row in standings if (row["checkpoint"], row["scope"]) == (checkpoint, scope)]
        expected = is_attested_by_view(rows, policy)
        policy_settings = policy.settings if policy else None

        # `admit`, `release`, `resolve` and `serve` look up the ledger's rows.
        entries = [entry for entry in all_entries if entry["checkpoint"] == checkpoint]
        selection = select_entry(entries, scope, policy_settings)
        assert selection.is_attested == expected, (rows, policy)

        # The vLLM plugin looks up the home's contract.
        monkeypatch.setenv(POLICY_VARIABLE, json.dumps(policy_settings))
        message = describe_attestation(checkpoint, {"unit": Rung.parse(rung)}, scope)
        assert "cannot be used" not in message
        assert ("is NOT attested" not in message) == expected, (rows, policy)
        if expected:
            assert selection.entry["receipt"][:12] in message
