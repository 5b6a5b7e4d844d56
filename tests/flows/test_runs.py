"""Campaigns, watching and cancelling, Prefect's UI, and Ray."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import httpx
import psutil
import pytest

import tessera
from support import ray_cluster
from support.browsing import open_chromium
from support.isolated import get_isolation_prefix, list_contacted_hosts
from support.waiting import wait_until
from tessera.errors import Cancelled
from tessera.flows.cache.run import start_run
from tessera.flows.cache.stage import Stage
from tessera.flows.formatting.reports import format_campaign
from tessera.flows.options.model_commands import PromoteOptions, SweepOptions
from tessera.ledger import Ledger

SMALL_OPTIONS = {"calibration_tokens": 1024, "eval_tokens": 512, "engine": "torch"}

CAMPAIGN = """\ufeff
Models = ["./absent", "my modèl"]
rungs = "FP8@3"
budgets = [4]
modes = ["streamed", "Resident"]
calibration-tokens = 1024
eval_tokens = 512
engine = "Torch"
"""


def get_environment_without_prefect():
    return {name: value for name, value in os.environ.items() if not name.startswith("PREFECT")}


@pytest.mark.slow
def test_a_sweep_shares_stages_survives_a_failed_arm_and_resumes(cli, llama, home, tmp_path):
    shutil.copytree(llama, tmp_path / "my modèl")
    (campaign := tmp_path / "campaign.toml").write_text(CAMPAIGN, encoding="utf-8", newline="\r\n")
    status, planned, _ = cli("sweep", campaign, "--dry-run", "--json")
    assert (status, Ledger().runs()) == (1, [])
    assert "minutes" in format_campaign(planned)

    status, report, _ = cli("sweep", campaign, "--json")
    assert (status, [arm["verdict"] for arm in report["arms"]]) == (1, [None] * 4 + ["pass"] * 4)
    done = {row["kind"]: row["n"] for row in Ledger().sql("SELECT kind, count(*) AS n FROM receipts GROUP BY kind")}
    assert (done["calibrate"], done["teach"], done["encode"]) == (1, 1, 3)
    assert all(done[stage["stage"]] == stage["runs"] for stage in planned["stages"] if stage["stage"] != "evaluate")
    used = sum(status.st_size / status.st_nlink for file in home.glob("cache/*/*") if (status := file.stat()))
    assert planned["disk_bytes"] == pytest.approx(used, rel=0.15)
    assert len(tessera.status(report["run"])) == 5

    campaign.write_text(CAMPAIGN.replace('"./absent", ', "").replace('"streamed", ', ""), encoding="utf-8")
    status, table, _ = cli("sweep", campaign)
    (best,) = report["best"]
    assert (status, best["kl_mean"]) == (0, min(arm["kl_mean"] for arm in report["arms"][4:]))
    assert all(part in table for part in (report["arms"][-1]["reason"], best["checkpoint"]))
    assert {row["reused"] for row in Ledger().sql(f"FROM stages WHERE run = '{Ledger().runs()[0]['id']}'")} == {True}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('rung = ["fp8@4"]', "no setting 'rung'"),
        ("rungs = [4]", "must be text"),
        ('rungs = ["fp9@4"]', "no family"),
        ("budgets = [{bytes = 4}]", "A budget is"),
        ("budgets = [true]", "bits: Input should be a valid number"),
        ('budgets = [4]\neval_tokens = "many"', "eval_tokens: Input should be a valid integer"),
        (f"budgets = {list(range(1001))}", "more than 1,000"),
        ("", "at least one of"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_campaign_is_refused_before_any_work(cli, home, tmp_path, text, message):
    (tmp_path / "campaign.toml").write_text(f'models = "./absent"\n{text}')
    status, _, error = cli("sweep", tmp_path / "campaign.toml")
    assert (status, message in error, Ledger().runs()) == (2, True, [])


@dataclass(frozen=True)
class RunUntilCancelled(Stage):
    kind = "encode"

    def describe_inputs(self):
        return {}

    def execute(self, workspace):
        (workspace.directory / "half").touch()
        wait_until(lambda: workspace.report_progress(0))


def test_a_run_is_watched_and_cancelled_with_its_sweep(cli, home):
    def run_sweep():
        options = PromoteOptions(model="m", bits=4)
        with (
            start_run(SweepOptions(campaign="campaign.toml")) as sweep,
            start_run(options, options.to_run_inputs() | {"sweep": sweep.id}) as arm,
        ):
            arm.run_stage(RunUntilCancelled(), "encode plan")

    with ThreadPoolExecutor() as pool:
        sweep_future = pool.submit(run_sweep)
        wait_until(lambda: list(home.glob("cache/*/half")))
        sweep, arm = cli("status", "--json")[1]
        assert (arm["status"], arm["doing"]) == ("running", "encode plan started")
        followed = pool.submit(tessera.logs, sweep["run"], follow=True)
        assert [row["status"] for row in tessera.cancel(sweep["run"][:12])] == ["cancelled"] * 2
        assert (type(sweep_future.exception()), followed.result()) == (Cancelled, [])
    assert re.search("encode plan +started\n.*cancelled", cli("logs", arm["run"])[1])
    assert (cli("cancel", arm["run"])[0], len(list(home.glob("cache/*/half")))) == (2, 1)


@contextmanager
def start_ui(working_directory):
    """Its address, its password and a client. Nothing of it is left afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{(port := listener.getsockname()[1])}"
    command = [sys.executable, "-m", "tessera", "ui", "--port", str(port)]
    ui = psutil.Popen(
        command, stdout=subprocess.PIPE, text=True, env=get_environment_without_prefect(), cwd=working_directory
    )
    try:
        password = ui.stdout.readline().split()[-1]
        api = httpx.Client(base_url=f"{url}/api", auth=tuple(password.split(":")), timeout=60, trust_env=False)
        yield url, password, api
    finally:
        children = ui.children(recursive=True)
        ui.terminate()
        ui.communicate()
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=30)[1])


@pytest.mark.slow
def test_a_run_is_launched_and_watched_in_prefects_ui(llama, home, tmp_path):
    with open_chromium(tmp_path / "profile") as browser, start_ui(tmp_path) as (url, password, api):
        assert api.post("deployments/filter", auth=None).status_code == 401
        wait_until(lambda: len(api.post("deployments/filter").json()) == 3)
        deployment = api.get("deployments/name/tessera-promote/promote").json()["id"]
        parameters = {"model": str(llama), "rung": "fp8@4", **SMALL_OPTIONS}
        api.post(f"deployments/{deployment}/create_flow_run", json={"parameters": parameters}).raise_for_status()
        (artifact,) = wait_until(lambda: api.post("artifacts/filter").json())

        browser.get(url)
        wait_until(lambda: browser.find_elements("css selector", "input[type=password]"))[0].send_keys(password + "\n")
        wait_until(lambda: "login" not in browser.current_url)
        browser.get(f"{url}/v2/artifacts/artifact/{artifact['id']}")
        wait_until(lambda: "pass: KL is" in browser.find_element("tag name", "body").text, 60)
    assert [(run["status"], run["verdict"]) for run in Ledger().runs()] == [("done", "pass")]


@pytest.mark.slow
def test_ctrl_c_at_a_terminal_interrupts_a_run(llama, home):
    command = [sys.executable, "-m", "tessera", "promote", llama, "--bits", "4"]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    run = psutil.Popen(
        command,
        env=get_environment_without_prefect(),
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=restore_sigint,
    )
    wait_until(lambda: list(home.glob("cache/*.begun")))
    children = run.children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)
    assert run.communicate()[1].endswith(b"interrupted. Run the same command again to resume.\n")
    assert (run.returncode, [row["status"] for row in Ledger().runs()]) == (130, ["interrupted"])
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=30)[1])


@pytest.mark.slow
def test_a_killed_run_ends_in_prefect_too_and_two_at_once_then_finish_it(llama, home):
    command = [sys.executable, "-m", "tessera", "promote", llama, "--rung", "fp8@4", "--eval-tokens", "512", "--json"]
    with subprocess.Popen(command, env=get_environment_without_prefect()) as killed:
        wait_until(lambda: list(home.glob("logs/*.log")))
        killed.kill()
    both = [subprocess.Popen(command, env=get_environment_without_prefect(), stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(process.communicate()[0]) for process in both)
    assert (first["digest"], first["receipt"]) == (second["digest"], second["receipt"])
    assert [run["status"] for run in Ledger().runs()] == ["done", "done", "interrupted"]
    with start_ui(home) as (_, _, api):
        states = sorted(run["state_type"] for run in api.post("flow_runs/filter").json())
    assert states == ["COMPLETED", "COMPLETED", "CRASHED"]


@pytest.mark.slow
def test_two_ray_nodes_that_lose_a_worker_give_one_machines_bytes(llama, home, tmp_path):
    pytest.importorskip("prefect_ray")
    settings = {"models": str(llama), "rungs": "fp8@3", "budgets": 4, **SMALL_OPTIONS}
    (tmp_path / "campaign.toml").write_text(
        "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
    )
    command = [*get_isolation_prefix(), sys.executable, ray_cluster.__file__, "0", "sweep", tmp_path / "campaign.toml"]
    report = json.loads(
        subprocess.check_output([*command, "--json"], env=get_environment_without_prefect(), timeout=900)
    )
    shares = re.findall(r"(encode \w+ +share \d).*process (\d+)", "\n".join(tessera.logs(report["run"])))
    assert (len(shares), len(dict(shares)), len({process for _, process in shares}) > 1) == (7, 6, True)
    for arm, (name, value) in zip(report["arms"], {"rung": "fp8@3", "bits": 4}.items(), strict=True):
        alone = tessera.encode(
            llama, calibration_tokens=1024, out=tmp_path / name, home=tmp_path / "alone", **{name: value}
        )
        assert (tessera.verify(arm["checkpoint"])["digest"], arm["verdict"]) == (alone["digest"], "pass")
    assert [run["status"] for run in Ledger().runs()] == ["done"] * 3
    assert list_contacted_hosts(home / "trace") == {"loopback"}  # of the command. The nodes are the user's own
