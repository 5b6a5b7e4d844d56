import shutil
from pathlib import Path

import pytest

import tessera
from tessera.errors import InputError
from tessera.ledger import Ledger
from tessera.ledger.digests import find_checkpoint_digest, resolve_checkpoint_argument
from tessera.ledger.storage.receipts import Receipt


def test_commands_accept_the_short_digest_of_a_checkpoint(cli, reports, home):
    digest = reports["plan"]["digest"]
    assert cli("verify", digest[:12])[0] == 0
    assert cli("admit", digest[:6].upper(), "--json")[1]["digest"] == digest
    assert tessera.release(digest[:12], alias="prod", home=home)["digest"] == digest
    kinds = {receipt["kind"] for receipt in cli("ledger", "show", digest[:12], "--json")[1]}
    assert kinds >= {"verify", "evaluate", "verdict", "release"}
    shutil.rmtree(home / "cache")
    assert Path(resolve_checkpoint_argument(Ledger(), digest)) == home / "releases" / digest
    status, _, error = cli("inspect", reports["rung"]["digest"][:12])
    assert status == 2
    assert "tessera gc" in error


def test_a_path_or_an_alias_takes_precedence_over_a_digest(reports, tmp_path, monkeypatch):
    alias, directory_name = reports["plan"]["digest"][:8], reports["plan"]["digest"][:9]
    tessera.release(reports["rung"]["checkpoint"], alias=alias)
    monkeypatch.chdir(tmp_path)
    (tmp_path / directory_name).mkdir()
    for argument in (alias, directory_name, "owner/model"):
        assert resolve_checkpoint_argument(Ledger(), argument) == argument


def test_an_unknown_or_ambiguous_prefix_is_refused(cli, home):
    for last_digit in "01":
        Ledger().append(Receipt("note", {"checkpoint": "a" * 63 + last_digit}))
    with pytest.raises(InputError, match="more digits"):
        find_checkpoint_digest(Ledger(), "a" * 12)
    assert find_checkpoint_digest(Ledger(), "a" * 63 + "1") == "a" * 63 + "1"
    status, _, error = cli("verify", "b" * 12)
    assert status == 2
    assert "no checkpoint in the ledger" in error
