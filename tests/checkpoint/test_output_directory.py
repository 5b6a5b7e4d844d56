"""Output directories are locked, checked early, and never overwritten."""

import pytest

import tessera
from support.checkpoint_files import read_directory
from tessera.checkpoint.output_directory import STAGING_DIRECTORY, stage_output_directory
from tessera.errors import InputError


def test_unusable_output_is_rejected_before_any_run(llama, home, tmp_path):
    (tmp_path / "existing.txt").write_text("existing")
    for output_directory, message in (
        (tmp_path, "is not empty"),
        (tmp_path / "existing.txt", "Cannot create"),
        (tmp_path / "existing.txt/x", "Cannot create"),
    ):
        with pytest.raises(InputError, match=message):
            tessera.encode(llama, rung="fp8@4", out=output_directory)
    with pytest.raises(InputError, match="already exists"):
        tessera.plan(llama, bits=4, out=tmp_path / "existing.txt")
    assert read_directory(tmp_path) == {"existing.txt": b"existing"}
    assert tessera.Ledger().runs() == []


def test_output_directory_requires_disk_space_and_exclusive_lock(tmp_path):
    with pytest.raises(InputError, match="bytes free"), stage_output_directory(tmp_path / "out", 2**60):
        pass
    (tmp_path / "out" / STAGING_DIRECTORY).mkdir(parents=True)
    (tmp_path / "out" / STAGING_DIRECTORY / "left by a killed run").touch()
    with stage_output_directory(tmp_path / "out", 0) as staging_directory:
        (staging_directory / "file").touch()
        with pytest.raises(InputError, match="Another run"), stage_output_directory(tmp_path / "out", 0):
            pass
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["file"]


def test_file_created_during_run_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match="was created while"), stage_output_directory(tmp_path, 0) as staging_directory:
        (staging_directory / "README.md").write_text("staged")
        (tmp_path / "README.md").write_text("user")
    assert list(read_directory(tmp_path).values()) == [b"user"]
