"""--summary and --junit, and the manual's workflow that uses them."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from markdown_it import MarkdownIt

import tessera
from support.manual import BLOCK, MODEL, ROOT, ExampleRunner
from support.promoting import HOSTILE_MODEL_NAME
from tessera.errors import InputError
from tessera.flows.formatting.reports import format_promotion
from tessera.flows.options.model_commands import GateOptions
from tessera.flows.pipelines.result_files import run_with_result_files
from tessera.ledger import Ledger

WORKFLOW = dict(BLOCK.findall((ROOT / "docs/ci.md").read_text()))["yaml"]


@pytest.fixture
def files(tmp_path):
    return {"summary": tmp_path / "results/summary.md", "junit": tmp_path / "results/junit.xml"}


def write_results(report, files):
    options = GateOptions.parse({"plan": "plans/mine\x1b.json", "model": HOSTILE_MODEL_NAME, **files})
    return run_with_result_files(options, lambda _: report)


def get_step_script(job_name):
    return next(step["run"] for step in yaml.safe_load(WORKFLOW)["jobs"][job_name]["steps"] if "run" in step)


def commit_files(directory, contents):
    """Write `contents`, in which None deletes a file, and commit them to the Git repository in `directory`."""
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).unlink() if text is None else (directory / name).write_text(text)
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Change"]):
        subprocess.run([*git, *arguments], check=True)


def test_a_failed_gate_names_its_costliest_units_everywhere_and_text_stays_text(reports, files):
    report = write_results(reports["bad"], files)
    unit = report["costliest_units"][0]["unit"]
    assert unit.endswith("v_proj")
    assert unit in format_promotion(report)
    html = MarkdownIt().enable("table").render(files["summary"].read_text())
    assert f"<td>{unit}</td>" in html
    assert "&lt;img src=x onerror=alert(1)&gt; |'é: fail</h3>" in html
    (test_case,) = ElementTree.parse(files["junit"]).iter("testcase")
    assert test_case.get("name") == rf"mine\x1b.json on {HOSTILE_MODEL_NAME}"
    assert test_case.find("failure").attrib == {"type": "fail", "message": report["reason"]}
    assert unit in test_case.find("failure").text


def test_a_later_result_replaces_the_files_and_only_a_pass_passes(reports, files):
    for verdict, expected_counts in {"inconclusive": (0, 1), "pass": (1, 0)}.items():
        write_results(reports["plan"] | {"verdict": verdict}, files)
        test_run = Ledger().record_tests(files["junit"], "cpu", "commit")
        assert (test_run["passed"], test_run["failed"]) == expected_counts
        assert files["summary"].read_text().count("### ") == 1


def test_eval_writes_its_result_and_an_error_replaces_it(cli, reports, proven, files):
    model = proven[0] / HOSTILE_MODEL_NAME
    report = tessera.eval(reports["plan"]["digest"][:12], teacher=model, eval_tokens=1024, engine="torch", **files)
    assert f"{report['kl_mean']:.5g}" in files["summary"].read_text()
    assert ElementTree.parse(files["junit"]).find(".//property[@name='run']").get("value") == report["run"]
    assert "summary" not in Ledger().get_receipt(report["run"]).inputs

    flags = ["--summary", files["summary"], "--junit", files["junit"]]
    status, _, error = cli("gate", "--extend", report["run"][:12], *flags)
    assert status == 2
    assert ElementTree.parse(files["junit"]).find(".//error").get("message") in error
    assert ": error\n" in files["summary"].read_text()


def test_other_files_are_never_overwritten(tmp_path):
    notes = tmp_path / "notes.md"
    notes.write_text("mine")
    cases = {
        "did not write it": {"summary": notes},
        "Is a directory": {"junit": tmp_path},
        "same file": {"summary": tmp_path / "new", "junit": tmp_path / "new"},
    }
    for message, files in cases.items():
        with pytest.raises(InputError, match=message):
            tessera.promote("no/model", bits=4, **files)
    assert notes.read_text() == "mine"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on the PATH")
def test_the_workflow_passes_actionlint():
    subprocess.run(["actionlint", "-"], input=WORKFLOW, text=True, check=True)


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq on the PATH")
def test_the_workflow_lists_added_and_changed_plans(tmp_path):
    commit_files(tmp_path, {f"plans/{name}.json": name for name in ("unchanged", "changed", "deleted")})
    changed_plans = ["plans/changed.json", 'plans/new/a "é" $(b).json']
    commit_files(tmp_path, dict.fromkeys([*changed_plans, "other.json"], "{}") | {"plans/deleted.json": None})
    environment = os.environ | {"GITHUB_OUTPUT": "output"}
    subprocess.run(
        ["bash", "-eo", "pipefail", "-c", get_step_script("list")], cwd=tmp_path, env=environment, check=True
    )
    assert json.loads((tmp_path / "output").read_text().removeprefix("plans=")) == changed_plans


@pytest.mark.slow
def test_the_workflow_gates_a_plan_under_the_base_branchs_policy(home, llama, tmp_path, monkeypatch):
    commit_files(tmp_path, {"policy.toml": "kl_ceiling = 0.000001"})
    plan = '{"default": "fp8@3.25", "units": {"*.v_proj": "fp8@5"}}'
    commit_files(tmp_path, {"policy.toml": "kl_ceiling = 1.0", "plans/my plan.json": plan})
    shutil.copytree(llama, tmp_path / MODEL)
    monkeypatch.chdir(tmp_path)
    for name, value in {"PLAN": "plans/my plan.json", "RUNNER_TEMP": str(home), "GITHUB_STEP_SUMMARY": "step"}.items():
        monkeypatch.setenv(name, value)
    Path("step").touch()
    ExampleRunner().run_shell(get_step_script("gate").rstrip() + " --calibration-tokens 1024 --eval-tokens 1024")
    assert "above the ceiling of 1e-06" in Path("step").read_text()
    assert ElementTree.parse(home / "junit.xml").getroot().get("failures") == "1"
