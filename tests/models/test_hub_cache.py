"""Locating a source model in the Hugging Face Hub's cache."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tessera
from support.local_server import serve_http
from support.tiny import add_to_hub_cache
from tessera.errors import InputError
from tessera.models.source import locate_model

COMMIT = "0" * 40  # the commit that `add_to_hub_cache` uses


@pytest.fixture
def snapshot(llama, tmp_path, monkeypatch):
    """The snapshot directory of `owner/tiny` in a hub cache, in offline mode."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return add_to_hub_cache(llama, tmp_path / "hub")


def test_cached_model_is_used_offline(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    snapshot = add_to_hub_cache(llama, tmp_path)
    assert tessera.price("owner/tiny", rung="fp8@4") == tessera.price(llama, rung="fp8@4")
    (snapshot / "chat_template.jinja").unlink()  # as after an interrupted download
    with pytest.raises(InputError, match="the hub did not provide them"):
        tessera.price("owner/tiny", rung="fp8@4")


def test_missing_tokenizer_is_downloaded_at_cached_commit(llama, snapshot):
    shutil.rmtree(snapshot.parents[1] / "trees")  # only a download of a whole snapshot records the hub's listing
    for path in snapshot.glob("token*"):
        path.unlink()
    with pytest.raises(InputError, match="lacks its tokenizer"):
        locate_model("owner/tiny")

    files = {path.name: path.read_bytes() for path in llama.iterdir()} | {"train.log": b"step 1"}
    digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}

    def handle_request(path):
        if path.startswith(f"/api/models/owner/tiny/tree/{COMMIT}"):
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            return 200, {}, entries
        if path.startswith(f"/api/models/owner/tiny/revision/{COMMIT}"):
            return 200, {}, {"id": "owner/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        name = path.removeprefix(f"/owner/tiny/resolve/{COMMIT}/")
        return (200, {"ETag": digests[name], "X-Repo-Commit": COMMIT}, files[name]) if name in files else (404, {}, b"")

    script = "from tessera.models.source import locate_model; print(locate_model('owner/tiny'))"
    with serve_http(handle_request) as url:  # the hub's client reads its endpoint when it is imported
        settings = {"HF_ENDPOINT": url, "HF_HOME": str(snapshot.parents[3]), "HF_HUB_CACHE": str(snapshot.parents[2])}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | settings
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert Path(output.strip()) == snapshot
    assert {path.name for path in snapshot.iterdir()} == {path.name for path in llama.iterdir()}


def test_revision_selects_snapshot_and_is_recorded(snapshot, home, tmp_path):
    other_snapshot = shutil.copytree(snapshot, snapshot.with_name("1" * 40), symlinks=True)
    (snapshot.parents[1] / "refs/pr").mkdir()
    (snapshot.parents[1] / "refs/pr/7").write_text(other_snapshot.name)
    directories = [locate_model(f"owner/tiny{suffix}") for suffix in ("", f"@{other_snapshot.name}", "@pr/7")]
    assert directories == [snapshot, other_snapshot, other_snapshot]
    tessera.encode("owner/tiny@pr/7", rung="fp8@4", out=tmp_path / "out", calibration_tokens=256)
    assert tessera.Ledger().sql("SELECT revision FROM builds") == [{"revision": other_snapshot.name}]
