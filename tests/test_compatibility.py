"""Names that stored formats and the manual depend on, and that a refactoring could change unnoticed."""

import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import tessera
from tessera.gates.policy import Policy


@pytest.mark.parametrize(
    "path",
    [
        "tessera.kernels.linear.CodedLinear",
        "tessera.kernels.linear.CodedExperts",
        "tessera.kernels.synthetic.random_matrix",
        "tessera.encoder.codebook.codebook",
        "tessera.errors.TesseraError",
        "tessera.transformers.TesseraConfig",
        *(f"tessera.{name}" for name in tessera.__all__),
    ],
)
def test_documented_import_path_exists(path):
    module_name, _, name = path.rpartition(".")
    assert callable(getattr(import_module(module_name), name))


def test_code_digest_covers_subpackages_and_excludes_the_packaged_evidence(tmp_path):
    package = shutil.copytree(Path(tessera.__file__).parent, tmp_path / "tessera")
    script = "from tessera.format.digests import digest_code; print(digest_code('serving', 'contracts'))"

    def compute_digest():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    original_digest = compute_digest()
    (package / "contracts" / "evidence" / "attested.json").write_text("{}")
    assert compute_digest() == original_digest
    (package / "serving" / "vllm" / "added.py").write_text("")
    assert compute_digest() != original_digest


def test_a_recorded_policy_matches_if_it_only_lacks_settings_with_default_values():
    recorded = Policy().to_dict()
    del recorded["margin"]
    assert Policy().matches(recorded)
    assert not Policy(margin=0.5).matches(recorded)
