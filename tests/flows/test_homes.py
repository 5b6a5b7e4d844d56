"""A seeded stateful property test: homes with skewed clocks record decisions and exchange ledgers in random order."""

import random
import shutil
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest

import tessera
from support.promoting import HOSTILE_MODEL_NAME, SPLIT_TEXT_TOKEN_COUNT, run_promotion, skew_clock
from tessera.errors import CheckError
from tessera.ledger import Ledger

SKEW_MINUTES = (0, 600, -600)
ALIASES = ("prod", "staging")
ACTION_WEIGHTS = {  # by method of `Simulation`
    "promote_checkpoint": 2,
    "release_checkpoint": 5,
    "rollback_alias": 1,
    "revoke_checkpoint": 2,
    "undo_revocations": 2,
    "import_ledger": 4,
    "collect_garbage": 2,
}
ORDER_INDEPENDENT_QUERIES = (
    "SELECT subject, policy, status, receipt FROM standings ORDER BY ALL",
    "FROM revocations ORDER BY ALL",
    "FROM conflicts ORDER BY ALL",
    "SELECT receipt FROM imported_aliases ORDER BY ALL",
)


@dataclass
class Home:
    """A home directory, and its expected state."""

    path: Path
    skew_minutes: int
    digests_by_alias: dict = field(default_factory=dict)
    revocations: set = field(default_factory=set)  # (checkpoint digest, receipt id) of each revocation in the ledger
    undone_revocations: set = field(default_factory=set)  # those that an undo supersedes
    has_strict_fail: bool = False  # the ledger has the fail under the strict policy, which no action revokes or covers

    def get_revoked_digests(self):
        return {digest for digest, _ in self.revocations - self.undone_revocations}


class Simulation:
    def __init__(self, seed, proven, split_policy, directory):
        proven_directory, reports = proven
        self.random = random.Random(seed)
        self.directory = directory
        self.export_counter = count()
        self.model = proven_directory / HOSTILE_MODEL_NAME
        self.policy, *self.texts = split_policy
        self.checkpoints_by_digest = {reports[name]["digest"]: reports[name]["checkpoint"] for name in ("plan", "rung")}
        self.rung_checkpoint = reports["rung"]["checkpoint"]
        self.homes = [Home(directory / f"home {minutes}", minutes) for minutes in SKEW_MINUTES]
        export_path = self.export_ledger(proven_directory / "home")
        for home in self.homes:
            Ledger(home.path).merge(export_path)

    def export_ledger(self, home_path):
        return Ledger(home_path).export(self.directory / f"{next(self.export_counter)}.gz")["file"]

    def choose_digest(self):
        return self.random.choice(list(self.checkpoints_by_digest))

    def promote_checkpoint(self, home):
        report = run_promotion(
            self.model,
            checkpoint=self.rung_checkpoint,
            eval_text=self.random.choice(self.texts),
            eval_tokens=SPLIT_TEXT_TOKEN_COUNT,
            policy=self.policy,
            home=home.path,
        )
        home.has_strict_fail |= report["verdict"] == "fail"
        is_rejected = home.has_strict_fail or report["digest"] in home.get_revoked_digests()
        assert report["attested"]["checkpoints"] == ([] if is_rejected else [report["digest"]])

    def release_checkpoint(self, home):
        digest = self.choose_digest()
        checkpoint = self.checkpoints_by_digest[digest]
        alias = self.random.choice(ALIASES)
        policy = self.random.choice([None, None, self.policy])
        try:
            tessera.release(checkpoint, alias=alias, engine="torch", policy=policy, home=home.path)
        except CheckError:
            assert policy or digest in home.get_revoked_digests()
        else:
            assert digest not in home.get_revoked_digests()
            home.digests_by_alias[alias] = digest

    def rollback_alias(self, home):
        if alias := next(iter(home.digests_by_alias), None):
            with suppress(CheckError):
                home.digests_by_alias[alias] = tessera.rollback(alias, home=home.path)["digest"]

    def revoke_checkpoint(self, home):
        digest = self.choose_digest()
        home.revocations.add((digest, tessera.revoke(digest, why="a test", home=home.path)["receipt"]))

    def undo_revocations(self, home):
        for digest in self.checkpoints_by_digest:
            if digest in home.get_revoked_digests():
                tessera.revoke(digest, why="a test", undo=True, home=home.path)
        home.undone_revocations |= home.revocations

    def import_ledger(self, home):
        source = self.random.choice([other for other in self.homes if other is not home])
        Ledger(home.path).merge(self.export_ledger(source.path))
        home.revocations |= source.revocations
        home.undone_revocations |= source.undone_revocations
        home.has_strict_fail |= source.has_strict_fail

    def collect_garbage(self, home):
        tessera.gc(attested=self.random.random() < 0.7, home=home.path)

    def check_invariants(self, home):
        ledger = Ledger(home.path)
        revoked_digests = home.get_revoked_digests()
        aliases = ledger.sql("FROM aliases")
        assert {row["alias"]: row["checkpoint"] for row in aliases} == home.digests_by_alias
        assert {row["subject"] for row in ledger.sql("FROM revocations")} == revoked_digests
        for row in aliases:
            assert tessera.verify(home.path / "releases" / row["checkpoint"])["digest"] == row["checkpoint"]
            is_rejected = row["checkpoint"] in revoked_digests or (row["policy"] == "strict" and home.has_strict_fail)
            with pytest.raises(CheckError) if is_rejected else nullcontext():
                assert tessera.resolve(row["alias"], home=home.path)["digest"] == row["checkpoint"]

    def run_step(self):
        home = self.random.choice(self.homes)
        (action,) = self.random.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()))
        print(home.path.name, action)  # pytest prints the steps if the test fails
        with skew_clock(home.skew_minutes):
            getattr(self, action)(home)
        self.check_invariants(home)

    def check_import_order_independence(self):
        home = self.homes[0]
        export_paths = [self.export_ledger(source.path) for source in self.homes]
        states = []
        for name, ordered_paths in (("forward", export_paths), ("backward", export_paths[::-1])):
            shutil.copytree(home.path / "ledger", self.directory / name / "ledger")
            ledger = Ledger(self.directory / name)
            ledger.merge(*ordered_paths)
            assert {row["alias"]: row["checkpoint"] for row in ledger.sql("FROM aliases")} == home.digests_by_alias
            export_bytes = Path(self.export_ledger(ledger.home)).read_bytes()
            states.append([*map(ledger.sql, ORDER_INDEPENDENT_QUERIES), export_bytes])
        assert states[0] == states[1]


@pytest.mark.parametrize(
    ("seed", "step_count"), [(0, 10), *(pytest.param(seed, 40, marks=pytest.mark.slow) for seed in range(6))]
)
def test_homes_keep_their_aliases_files_and_revocations_in_any_order_of_steps(
    seed, step_count, proven, split_policy, tmp_path
):
    simulation = Simulation(seed, proven, split_policy, tmp_path)
    for _ in range(step_count):
        simulation.run_step()
    simulation.check_import_order_independence()
