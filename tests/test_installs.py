"""From a wheel and from a git URL, into a new environment with the newest libraries. It installs what is committed."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv on the PATH")]

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    excluded_prefixes = ("PYTHONPATH", "VIRTUAL_ENV", "PREFECT", "TRITON")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return subprocess.check_output(command, cwd=cwd, env=environment)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("build")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=directory)
    run("uv", "build", "--quiet", "--out-dir", directory, "clone", cwd=directory)  # an sdist, and the wheel from that
    return {"wheel": next(directory.glob("*.whl")), "git": f"git+{(directory / 'clone').as_uri()}"}


@pytest.mark.parametrize("package", ["wheel", "git"])
@pytest.mark.parametrize("python", ["3.12", "3.15"])
def test_an_installed_copy_promotes_and_reports(llama, home, packages, tmp_path, python, package):
    if subprocess.run(["uv", "python", "find", "--no-project", python], capture_output=True, cwd=tmp_path).returncode:
        pytest.skip(f"needs Python {python}")
    run("uv", "venv", "--quiet", "--python", python, cwd=tmp_path)
    run("uv", "pip", "install", "--quiet", packages[package], cwd=tmp_path)
    tessera = tmp_path / ".venv/bin/tessera"
    small_options = ["--calibration-tokens", "1024", "--eval-tokens", "1024"]
    report = json.loads(run(tessera, "promote", llama, "--bits", "4", *small_options, "--json", cwd=tmp_path))
    assert report["attested"]["checkpoints"] == [report["digest"]]
    run(tessera, "release", report["checkpoint"], "--alias", "prod", cwd=tmp_path)  # these read the packaged data
    run(tessera, "report", "--out", "report.html", cwd=tmp_path)
    run(tessera, "contract", "check", cwd=tmp_path)
    shutil.rmtree(tmp_path / ".venv")
