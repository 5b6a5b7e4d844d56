"""Limits on a manifest."""

import os
from dataclasses import replace

import pytest

import tessera
from tessera.checkpoint.manifest import read_manifest
from tessera.errors import FormatError


def test_oversized_manifest_is_rejected_before_reading(copied):
    os.truncate(copied / "tessera.json", 2**29 + 1)
    with pytest.raises(FormatError, match="at most 512 MiB"):
        tessera.verify(copied)


@pytest.mark.parametrize(("name", "message"), [("../x", "not a path inside"), ("x" * 300, "cannot be read|is missing")])
def test_file_name_must_be_valid_path_inside_checkpoint(copied, name, message):
    manifest = read_manifest(copied)
    (copied / "tessera.json").write_bytes(replace(manifest, files=manifest.files | {name: "00"}).to_bytes())
    with pytest.raises(FormatError, match=message):
        tessera.verify(copied)
