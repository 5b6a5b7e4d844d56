"""A stranger's model, checkpoint or ledger runs no code, leads nowhere else, and is refused quickly if it is huge."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import tessera
from support.tiny import add_custom_code, edit_json, generate_prose
from tessera.checkpoint.manifest import read_manifest
from tessera.errors import InputError, TesseraError
from tessera.format.digests import digest_file
from tessera.format.documents import read_json_object, read_toml
from tessera.ledger.storage.receipts import Receipt
from tessera.models.loading import load_config
from tessera.models.text import formats as text_formats
from tessera.models.text import reader as text
from tessera.models.text.windows import TokenBudget

INDEX = "model.safetensors.index.json"


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def update_manifest_digests(directory, name):
    """As a forger would."""
    manifest = read_manifest(directory)
    files = manifest.files | {name: digest_file(directory / name)}
    (directory / "tessera.json").write_bytes(replace(manifest, files=files).to_bytes())


def test_our_own_code_reads_no_pickle_and_has_prefect_write_none():
    root = Path(tessera.__file__).parent
    code = "".join(path.read_text() for directory in root.iterdir() for path in directory.rglob("*.py"))
    assert not re.findall(r"(?:import|from) \w*pickle|(?:torch|np|numpy)\.load\(|trust_remote_code(?!=False)", code)
    decorators = re.findall(r"(?:@|return )(?:flow|task)\b(?:\(\n(?: .*\n)*|.*)", code)
    assert {"persist_result=False" in call for call in decorators} == {True}


def test_a_models_own_code_and_pickles_are_never_run(model, tmp_path):
    ran, out = add_custom_code(model), tmp_path / "out"
    (tmp_path / "text.txt").write_text(generate_prose(0), encoding="utf-8")
    tessera.encode(model, rung="fp8@4", out=out, calibration=tmp_path / "text.txt", calibration_tokens=256)
    assert tessera.eval(out, teacher=model, eval_tokens=128)["kl_mean"] < 0.05
    edit_json(model / "config.json", model_type="its_own")
    with pytest.raises(InputError, match="without custom code"):
        tessera.price(model, rung="fp8@4")
    assert not ran.exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "experts_implementation"])
def test_a_config_cannot_name_a_kernel_to_fetch(model, key):
    edit_json(model / "config.json", **{key: "owner/kernel"})
    config = load_config(model)
    assert config._attn_implementation is config._experts_implementation is None


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "sets transformers_weights"),
        ("config.json", {"configuration_files": ["config.4.0.json"]}, "sets configuration_files"),
        ("adapter_config.json", {}, "Merge the adapter"),
        *(
            (INDEX, {"weight_map": {"x": name}}, "beside it")
            for name in ("../x.safetensors", "/x.safetensors", "x.bin")
        ),
    ],
)
def test_a_source_cannot_send_a_loader_to_other_files(model, file, content, message):
    edit_json(model / file, **content)
    if file == INDEX:
        (model / "model.safetensors").rename(model.parent / "x.safetensors")
    with pytest.raises(InputError, match=message):
        tessera.price(model, rung="fp8@4")


@pytest.mark.parametrize("name", ["../x.safetensors", "x.bin", "x.safetensors"])
def test_a_checkpoints_index_names_only_its_own_files(copied, name):
    manifest = read_manifest(copied)
    (copied / "model.safetensors").rename(copied / "a.safetensors")
    headers = {file.replace("model", "a"): digest for file, digest in manifest.headers.items()}
    (copied / "tessera.json").write_bytes(replace(manifest, headers=headers).to_bytes())
    edit_json(copied / INDEX, weight_map={"x": name})
    update_manifest_digests(copied, INDEX)
    with pytest.raises(TesseraError, match=re.escape(INDEX)):
        tessera.verify(copied)


def test_a_link_brings_in_no_file_from_elsewhere(model, copied, tmp_path):
    (secret := tmp_path / "secret").write_text("mine")
    (model / "LICENSE").symlink_to("tokenizer.json")
    assert tessera.price(model, rung="fp8@4")
    for directory in (model, copied):
        (directory / "README.md").symlink_to(secret)
    with pytest.raises(InputError, match=r"README\.md links to .*secret"):
        tessera.encode(model, rung="fp8@4", out=tmp_path / "out")
    with pytest.raises(InputError, match=r"README\.md links to .*secret"):
        tessera.decode(copied, out=tmp_path / "out")
    (copied / "up").symlink_to(tmp_path)
    update_manifest_digests(copied, "up/secret")
    with pytest.raises(InputError, match="outside its directory"):
        tessera.verify(copied)
    assert not (tmp_path / "out").exists()


def import_receipts(tmp_path, *receipts):
    other_ledger = tessera.Ledger(tmp_path / "theirs")
    for receipt in receipts:
        other_ledger.append(receipt)
    tessera.Ledger().merge(other_ledger.export(tmp_path / "theirs.gz")["file"])


def test_an_imported_run_that_is_extended_stays_in_this_home(llama, tmp_path):
    from tessera.flows.options.model_commands import PromoteOptions
    from tessera.flows.pipelines.extend import build_extended_request

    inputs = {
        "command": "promote",
        "model": str(llama),
        "bits": 4,
        "home": str(tmp_path),
        "sweep": "../x",
        "ray": "a:1",
    }
    request = build_extended_request(inputs, PromoteOptions(extend="run"), 128)
    assert (request.options.home, request.options.ray, request.sweep_run_id) == (None, None, None)


def test_a_release_names_no_directory_elsewhere(llama, home, encoded):
    tessera.Ledger().append(Receipt("release", {"alias": "prod", "checkpoint": str(encoded), "scope": {}}))
    with pytest.raises(TesseraError, match="no longer attested"):
        tessera.resolve("prod")
    with pytest.raises(InputError, match="no checkpoint's digest"):
        tessera.promote(llama, rung="fp8@4", against="prod")


@pytest.mark.parametrize(
    ("read", "nested"),
    [
        (read_json_object, lambda levels: '{"a":' * levels + "1" + "}" * levels),
        (read_toml, lambda levels: "a = " + "[" * (levels - 1) + "]" * (levels - 1)),
        (read_toml, lambda levels: ".".join("a" * levels) + " = 1"),
    ],
)
def test_nesting_has_a_limit(tmp_path, read, nested):
    (path := tmp_path / "file").write_text(nested(64))
    assert read(path)
    for levels in (65, 100_000):
        path.write_text(nested(levels))
        with pytest.raises(InputError, match="limit of 64 levels"):
            read(path)


@pytest.mark.parametrize(("read", "mebibytes"), [(read_json_object, 32), (read_toml, 1)])
def test_what_is_too_large_or_could_be_endless_is_refused_unread(tmp_path, read, mebibytes):
    (tmp_path / "file").touch()
    os.truncate(tmp_path / "file", 2**20 * mebibytes + 1)
    with pytest.raises(InputError, match=f"limit of {mebibytes} MiB"):
        read(tmp_path / "file")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="a pipe"):
        read(tmp_path / "pipe")


def test_parquet_is_limited_by_what_it_unpacks_to(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(text_formats, "MAX_TEXT_BYTES", 2**20)
    pyarrow.parquet.write_table(pa.table({"text": ["a" * 1000] * 2000}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="limit of 1 MiB"):
        text.TextReader(llama, 300).read(tmp_path / "a.parquet", TokenBudget(128, 64), "a")
