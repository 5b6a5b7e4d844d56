"""`publish` and `pull`: what is published, what is refused, and what a pull may change in a home."""

import base64
import gzip
import json
import os
import shutil
import socket
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519
from safetensors.numpy import load_file

import tessera
from support.hub_server import serve_hub
from support.local_server import serve_http
from support.promoting import run_promotion
from support.publications import digest_tree, read_receipts, replace_receipts, update_index, write_key_pair
from support.tiny import edit_json, generate_prose
from tessera.checkpoint import output_directory
from tessera.checkpoint.manifest import read_manifest
from tessera.errors import CheckError, EngineError, FormatError, InputError
from tessera.flows.releases.directories import lock_directory
from tessera.flows.releases.publication import destinations, pull, transfer
from tessera.flows.releases.publication.privacy import remove_card_paths
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt

GOLDEN = Path(__file__).parents[1] / "golden"
WEIGHTS = "model.safetensors"
MARKER = "PLANTED"


@pytest.fixture(scope="module")
def published(llama, tmp_path_factory):
    """A signed publication of a release whose paths, texts, author and reason all contain MARKER."""
    directory = tmp_path_factory.mktemp(f"{MARKER}-directory")
    home = directory / "home"
    model = shutil.copytree(llama, directory / "model")
    edit_json(model / "config.json", _name_or_path=str(model))
    edit_json(model / "tokenizer_config.json", tokenizer_file=str(model / "tokenizer.json"))
    (model / "README.md").write_text(f"---\nbase_model: {directory}/base\n---\nSee [it]({directory}/base).\n")
    (model / "secrets.env").write_text(f"TOKEN={MARKER}")
    for seed, name in enumerate(("calibration.txt", "chats.txt")):
        text = generate_prose(seed, 300).replace("\n", f" {MARKER}\n")
        (directory / name).write_text(text, encoding="utf-8")
    policy = directory / "lenient.toml"
    policy.write_text(f"kl_ceiling = 1  # {MARKER}")
    texts = {"calibration": directory / "calibration.txt", "eval_text": directory / "chats.txt"}
    report = run_promotion(model, rung="fp8@4", policy=policy, home=home, **texts)
    tessera.release(report["checkpoint"], alias="prod", engine="torch", who=MARKER, why=MARKER, home=home)
    for is_undo in (False, True):
        tessera.revoke("prod", who=MARKER, why=MARKER, undo=is_undo, home=home)
    key, public_key = write_key_pair(directory)
    tessera.publish("prod", directory / "publication", key=key, home=home)
    return SimpleNamespace(
        path=directory / "publication", home=home, model=model, report=report, key=key, public_key=public_key
    )


@pytest.fixture
def publication(published, tmp_path):
    """A copy of the publication that a test may alter."""
    return shutil.copytree(published.path, tmp_path / "publication")


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "hub home") as server:
        yield server


def pull_unsigned(source, alias="pulled", **options):
    return tessera.pull(source, alias=alias, allow_unsigned=True, **options)


def flip_bit(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    os.truncate(path, path.stat().st_size - 9)


def assert_refused(source, home, message, **options):
    """Assert that pulling `source` raises an error with exit status 1 and `message`, and leaves `home` unchanged."""
    contents = digest_tree(home)
    with pytest.raises(CheckError, match=message):
        tessera.pull(source, alias="pulled", **options or {"allow_unsigned": True})
    assert digest_tree(home) == contents


def test_a_pulled_release_is_attested_in_an_empty_home_and_can_be_published_again(cli, published, home, tmp_path):
    status, report, _ = cli("pull", published.path, "--alias", "live", "--public-key", published.public_key, "--json")
    assert (status, report["signature_verified"], report["stale"]) == (0, True, False)
    assert tessera.resolve("live")["digest"] == published.report["digest"]
    assert cli("admit", "live", "--engine", "torch", "--require", "attested")[0] == 0
    assert Ledger().verify()["ok"]
    assert [(row["alias"], row["action"], row["policy"]) for row in Ledger().aliases()] == [("live", "pull", "lenient")]
    assert tessera.gc()["removed"] == []
    assert cli("publish", "live", tmp_path / "again")[0] == 0
    assert digest_tree(tmp_path / "again") | {"model.sig": None} == digest_tree(published.path) | {"model.sig": None}


@pytest.mark.slow
def test_a_promotion_compares_against_a_pulled_release(published, home):
    pull_unsigned(published.path)
    report = run_promotion(published.model, rung="fp8@5", against="pulled")
    assert (report["arms"]["released"]["digest"], report["verdict"]) == (published.report["digest"], "pass")


def test_a_publication_of_version_1_is_pulled(home, tmp_path):
    publication = shutil.copytree(GOLDEN / "v2/release", tmp_path / "publication")
    shutil.copytree(GOLDEN / "publication-v1/files", publication, dirs_exist_ok=True)
    report = tessera.pull(publication, alias="live", public_key=GOLDEN / "publication-v1/signer.pub")
    assert (report["stale"], tessera.resolve("live")["digest"]) == (True, read_manifest(publication).digest)


def test_no_published_byte_has_the_users_text_tokens_or_paths(published):
    contents = {path.name: path.read_bytes() for path in published.path.iterdir()}
    contents["receipts"] = gzip.decompress(contents["receipts.jsonl.gz"])
    contents["statement"] = base64.b64decode(json.loads(contents["model.sig"])["dsseEnvelope"]["payload"])
    markers = [MARKER.encode(), os.fsencode(published.home.parents[1])]
    token_paths = list(published.home.glob("cache/*/tokens.safetensors"))
    for path in token_paths:
        token_ids = load_file(path)["sequences"][:8]
        markers += [token_ids.tobytes(), json.dumps(token_ids.tolist(), separators=(",", ":"))[1:-1].encode()]
    assert len(token_paths) == 2
    assert [(name, marker) for name, data in contents.items() for marker in markers if marker in data] == []
    assert contents["README.md"].startswith(b"---\nbase_model: base\n---\n<!-- tessera -->")


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("[/home/a/base](https://huggingface.co//home/a/base)", "[base](https://huggingface.co/base)"),
        ("  - path: '/mnt/private/chats.jsonl'", "  - path: 'chats.jsonl'"),
        ("POST /v1/chat/completions, #!/usr/bin/env, https://example.org/data/x and src/data/x", None),
    ],
)
def test_a_card_loses_local_paths_and_keeps_urls(card, expected):
    assert remove_card_paths(card) == (expected or card)


@pytest.mark.slow
def test_a_release_with_private_files_is_not_published(home, tmp_path):
    ledger = Ledger()
    ledger.merge(GOLDEN / "v1-history/ledger.jsonl.gz")
    digest = tessera.verify(GOLDEN / "v1-history/release")["digest"]
    shutil.copytree(GOLDEN / "v1-history/release", home / "releases" / digest)
    release = ledger.get_receipt(ledger.sql(f"FROM releases WHERE checkpoint = '{digest}'")[0]["receipt"])
    ledger.append(replace(release, inputs=release.inputs | {"alias": "old"}))
    with pytest.raises(CheckError, match=r"secrets\.env.*tessera repack"):
        tessera.publish("old", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_checkpoint_with_a_sealed_local_path_is_published_only_after_repacking(published, home, tmp_path):
    with pytest.MonkeyPatch.context() as patch:  # as earlier versions wrote it
        patch.setattr(output_directory, "remove_local_paths_from_files", lambda *_: None)
        checkpoint = run_promotion(published.model, rung="fp8@4")["checkpoint"]
    tessera.release(checkpoint, alias="old", engine="torch")
    with pytest.raises(CheckError, match=r"local path in config\.json, tokenizer_config\.json"):
        tessera.publish("old", tmp_path / "out")
    tessera.repack(checkpoint, out=tmp_path / "clean")
    assert [path for path in (tmp_path / "clean").glob("*.json") if MARKER in path.read_text()] == []


@pytest.mark.slow
def test_a_revoked_or_modified_release_is_not_published(published, tmp_path):
    home = shutil.copytree(published.home, tmp_path / "home")
    flip_bit(home / "releases" / published.report["digest"] / WEIGHTS)
    with pytest.raises(FormatError, match=WEIGHTS):
        tessera.publish("prod", tmp_path / "out", home=home)
    tessera.revoke("prod", why="test", home=home)
    with pytest.raises(CheckError, match="no longer attested"):
        tessera.publish("prod", tmp_path / "out", home=home)
    assert not (tmp_path / "out").exists()


def test_signing_opens_no_connection_and_the_librarys_own_verifier_accepts_it(published, home, tmp_path, monkeypatch):
    from model_signing import verifying

    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: attempts.append(arguments))
    monkeypatch.setenv("TESSERA_KEY_PASSWORD", "pässword")
    key, public_key = write_key_pair(tmp_path, password="pässword".encode())
    tessera.publish("prod", tmp_path / "out", key=key, home=published.home)
    assert tessera.pull(tmp_path / "out", alias="live", public_key=public_key)["signature_verified"]
    verifier = verifying.Config().use_elliptic_key_verifier(public_key=public_key)
    verifier.verify(tmp_path / "out", tmp_path / "out/model.sig")
    flip_bit(tmp_path / "out" / WEIGHTS)
    with pytest.raises(ValueError, match=WEIGHTS):
        verifier.verify(tmp_path / "out", tmp_path / "out/model.sig")
    assert attempts == []


def test_bad_arguments_exit_with_2_and_write_nothing(cli, published, tmp_path, monkeypatch):
    monkeypatch.setenv("TESSERA_HOME", str(published.home))
    encrypted_key, _ = write_key_pair(tmp_path, "encrypted", password=b"secret")
    other_key, _ = write_key_pair(tmp_path, "other", private_key=ed25519.Ed25519PrivateKey.generate())
    publish = ("publish", "prod", tmp_path / "out")
    pull_arguments = ("pull", published.path, "--alias", "live")
    contents = digest_tree(published.home.parent)
    for arguments, message in [
        ((*publish, "--key", published.public_key), "must be a private key"),
        ((*publish, "--key", other_key), "P-256"),
        ((*publish, "--key", encrypted_key), "TESSERA_KEY_PASSWORD"),
        ((*publish, "--key", tmp_path / "absent"), "Cannot read"),
        (("publish", "absent", tmp_path / "out"), "no alias"),
        (("publish", "prod", published.path), "not empty"),
        (("publish", "prod", published.key), "Choose another destination"),
        (("publish", "prod", "unknown://user:secret@name"), "Cannot open unknown://name"),
        (("publish", "prod", "hf://name"), "hf://OWNER/NAME"),
        (pull_arguments, "exactly one of"),
        ((*pull_arguments, "--allow-unsigned", "--public-key", published.public_key), "exactly one of"),
        ((*pull_arguments, "--public-key", published.key), "must be a public key"),
        (("pull", published.path, "--alias", "fp8@4", "--allow-unsigned"), "cannot be an alias"),
        (("pull", tmp_path / "absent", "--alias", "live", "--allow-unsigned"), "No publication"),
    ]:
        status, _, error = cli(*arguments)
        assert (status, message in error, "secret" in error) == (2, True, False), error
    assert digest_tree(published.home.parent) == contents and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "damage",
    [pytest.param(flip_bit, marks=pytest.mark.slow), truncate_file, pytest.param(Path.unlink, marks=pytest.mark.slow)],
)
def test_damage_to_any_file_is_refused(damage, published, publication, home):
    for path in sorted(publication.iterdir()):
        damage(path)
        assert_refused(publication, home, "nothing was changed", public_key=published.public_key)
        shutil.copy(published.path / path.name, path)


def test_a_refused_pull_exits_with_1_and_creates_no_home(cli, publication, tmp_path, monkeypatch):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path / "new" / "home"))
    flip_bit(publication / WEIGHTS)
    status, _, error = cli("pull", publication, "--alias", "live", "--allow-unsigned")
    assert (status, f"{WEIGHTS} does not match" in error, (tmp_path / "new").exists()) == (1, True, False)


def test_an_altered_or_re_signed_publication_is_refused(published, publication, home, tmp_path):
    (publication / "README.md").write_text("Another card")
    update_index(publication, "README.md")
    assert_refused(publication, home, "not a signature of these files", public_key=published.public_key)
    tessera.publish("prod", tmp_path / "re-signed", key=write_key_pair(tmp_path)[0], home=published.home)
    assert_refused(tmp_path / "re-signed", home, "Key mismatch", public_key=published.public_key)


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_files_that_match_the_index_but_not_the_checkpoint_are_refused(name, publication, home):
    flip_bit(publication / name)
    update_index(publication, name)
    assert_refused(publication, home, "does not match its digest")


@pytest.mark.parametrize(
    "name",
    [
        "../outside.safetensors",
        "{tmp_path}/a.safetensors",
        "run.sh",
        ".bashrc",
        "modeling_x.py",
        "x.safetensors",
    ],
)
def test_an_unexpected_file_name_is_refused(name, publication, home, tmp_path):
    name = name.format(tmp_path=tmp_path)
    (publication / name).write_text("unexpected")
    if (publication / name).parent == publication:
        assert_refused(publication, home, "is not listed")
    update_index(publication, name)
    assert_refused(publication, home, "unexpected name|disagree about the file")


def test_a_pipe_and_a_later_version_are_refused(publication, home):
    (publication / WEIGHTS).unlink()
    os.mkfifo(publication / WEIGHTS)
    assert_refused(publication, home, f"{WEIGHTS} is missing")
    update_index(publication, version=2)
    assert_refused(publication, home, "upgrade Tessera")


@pytest.mark.parametrize("case", ["release", "undo", "fail", "other checkpoint", "missing parent"])
def test_receipts_other_than_the_checkpoints_evidence_are_refused(case, published, publication, home):
    receipts = read_receipts(publication)
    (verdict,) = (receipt for receipt in receipts if receipt.kind == "verdict")
    additions = {
        "release": Receipt("release", {"alias": "other", "checkpoint": published.report["digest"], "number": 9}),
        "undo": Receipt("revoke", {"subject": "fp8@4", "undo": True}),
        "fail": replace(verdict, result=verdict.result | {"verdict": "fail"}),
        "other checkpoint": replace(verdict, inputs=verdict.inputs | {"checkpoint": "ab" * 32}),
        "missing parent": Receipt("note", {}, parents=["ab" * 32]),
    }
    replace_receipts(publication, [*receipts, additions[case]])
    assert_refused(publication, home, "is not evidence for this checkpoint|lacks the receipt")


@pytest.mark.parametrize(
    "subject", ["copy", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rung", "checkpoint", "verdict"))]
)
def test_a_local_revocation_stands(subject, published, home, tmp_path):
    if subject == "verdict":
        pull_unsigned(published.path, "earlier")
    if subject == "copy":  # the same tensors under another digest
        source = shutil.copytree(published.report["checkpoint"], tmp_path / "source")
        manifest = read_manifest(source)
        (source / "tessera.json").write_bytes(replace(manifest, files={}).to_bytes())
    subjects = {"rung": "fp8@4", "checkpoint": published.path, "verdict": published.report["receipt"]}
    tessera.revoke(subjects.get(subject, tmp_path / "source"), why="not here")
    assert_refused(published.path, home, "revoked in this home.*not here")


def test_a_local_fail_stands_even_if_the_publication_supersedes_it(published, publication, home):
    receipts = read_receipts(publication)
    (verdict,) = (receipt for receipt in receipts if receipt.kind == "verdict")
    fail = Ledger().append(replace(verdict, result=verdict.result | {"verdict": "fail"}, parents=[]))
    Ledger().publish()
    assert_refused(publication, home, f"failed in this home, by the verdict {fail.id[:12]}")
    later_pass = replace(verdict, supersedes=[fail.id])
    replace_receipts(publication, [*receipts, later_pass])
    assert_refused(publication, home, "would change the status failed")


@pytest.mark.slow
def test_a_revocation_during_the_download_stands(published, home, monkeypatch):
    download_checkpoint = pull._download_checkpoint

    def download_and_revoke(*arguments):
        download_checkpoint(*arguments)
        tessera.revoke("fp8@4", why="meanwhile")

    monkeypatch.setattr(pull, "_download_checkpoint", download_and_revoke)
    with pytest.raises(CheckError, match="meanwhile"):
        pull_unsigned(published.path)
    assert (len(Ledger().store.list_ids()), (home / "releases").exists()) == (1, False)


def test_a_pull_moves_only_its_alias_and_can_be_rolled_back(published, reports, tmp_path):
    for alias in ("prod", "live"):
        tessera.release(reports["plan"]["checkpoint"], alias=alias, engine="torch")
    for _ in range(2):
        report = pull_unsigned(published.path, "live")
    assert report["receipts_added"] == 0
    expected = {"prod": reports["plan"]["digest"], "live": published.report["digest"]}
    assert {row["alias"]: row["checkpoint"] for row in Ledger().aliases()} == expected
    assert tessera.rollback("live")["digest"] == reports["plan"]["digest"]


@pytest.mark.slow
def test_a_pull_repairs_a_damaged_release(published, home):
    flip_bit(Path(pull_unsigned(published.path)["checkpoint"]) / WEIGHTS)
    pull_unsigned(published.path)
    assert tessera.resolve("pulled")["digest"] == published.report["digest"]


def test_a_hub_repository_is_private_keeps_earlier_publications_and_loses_no_other_file(published, hub, home):
    tessera.publish("prod", "hf://owner/name", key=published.key, home=published.home)
    signed_commit, files = hub.get_commit("owner/name")
    assert (hub.visibility, files[WEIGHTS]) == ({"owner/name": "private"}, (published.path / WEIGHTS).read_bytes())
    tessera.publish("prod", "hf://owner/name", home=published.home)
    assert_refused("hf://owner/name", home, "model.sig is missing", public_key=published.public_key)
    report = tessera.pull(f"hf://owner/name@{signed_commit}", alias="live", public_key=published.public_key)
    assert report["digest"] == published.report["digest"]
    hub.add_commit("owner/source", {WEIGHTS: b"another model"})
    with pytest.raises(InputError, match="not part of a publication"):
        tessera.publish("prod", "hf://owner/source", home=published.home)
    hub.validate_card = lambda _: (400, {}, b'{"errors": [{"message": "base_model is not valid"}]}')
    with pytest.raises(InputError, match=r"refused the card.*base_model is not valid"):
        tessera.publish("prod", "hf://owner/name", home=published.home)
    with pytest.raises(InputError, match="Cannot access hf://owner/absent"):
        pull_unsigned("hf://owner/absent")


@pytest.mark.parametrize("is_partial_file_damaged", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_interrupted_pull_resumes_within_a_file(is_partial_file_damaged, published, hub, home, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 4096)
    hub.add_directory("owner/name", published.path)
    hub.max_download_bytes = 60_000
    download_file = hub.download_file

    def refuse_retries(request, **arguments):
        return (400, {}, b"") if "Range" in request.headers else download_file(request, **arguments)

    with monkeypatch.context() as patch, pytest.raises(EngineError, match="again to resume"):
        patch.setattr(hub, "download_file", refuse_retries)
        pull_unsigned("hf://owner/name")
    (partial_path,) = home.glob(f"releases/*.partial/{WEIGHTS}")
    offset = partial_path.stat().st_size
    assert 0 < offset < (published.path / WEIGHTS).stat().st_size and Ledger().aliases() == []
    with lock_directory(partial_path.parent):
        assert tessera.gc()["removed"] == []
        with pytest.raises(InputError, match="Another process is pulling"):
            pull_unsigned("hf://owner/name")
    assert tessera.gc(dry_run=True)["removed"] == [str(partial_path.parent)]
    if is_partial_file_damaged:
        flip_bit(partial_path)
    hub.max_download_bytes = None
    hub.requests.clear()
    pull_unsigned("hf://owner/name")
    ranges = [headers.get("Range", "bytes=0-") for _, path, headers in hub.requests if path.endswith(f"/{WEIGHTS}")]
    expected_starts = [f"bytes={offset}", "bytes=0"] if is_partial_file_damaged else [f"bytes={offset}"]
    assert [value.partition("-")[0] for value in ranges] == expected_starts
    assert tessera.resolve("pulled")["digest"] == published.report["digest"]


@pytest.mark.slow
def test_a_static_http_server_is_a_source(published, publication, home):
    def respond(path):
        file = publication / path.removeprefix("/models/")
        return (200, {}, file.read_bytes()) if file.is_file() else (404, {}, b"")

    with serve_http(respond) as url:
        (publication / "tokenizer.json").rename(publication / "moved")
        assert_refused(f"{url}/models/", home, "tokenizer.json is missing")
        (publication / "moved").rename(publication / "tokenizer.json")
        assert pull_unsigned(f"{url}/models/")["digest"] == published.report["digest"]
        with pytest.raises(InputError, match="read-only"):
            tessera.publish("pulled", url)


@pytest.mark.slow
def test_an_interrupted_publication_at_a_url_is_refused_and_then_replaced(published, home, tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/publication"
    copy_file = destinations._copy_file

    def copy_all_but_index(file_system, root, name, *arguments):
        if name == "publication.json":
            raise KeyboardInterrupt
        return copy_file(file_system, root, name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(destinations, "_copy_file", copy_all_but_index)
        tessera.publish("prod", url, key=published.key, home=published.home)
    assert_refused(url, home, "publication.json is missing")
    tessera.publish("prod", url, home=published.home)
    assert pull_unsigned(url)["digest"] == published.report["digest"]
    with pytest.raises(InputError, match="not empty"):
        tessera.publish("prod", url, home=published.home)
    fsspec.filesystem("memory").rm(url, recursive=True)
