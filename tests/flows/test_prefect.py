"""What Prefect's real embedded server records of a run."""

import errno
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

import tessera
from support.promoting import SMALL_RUN_OPTIONS
from support.waiting import wait_until
from tessera.errors import EngineError
from tessera.flows.cache.run import start_run
from tessera.flows.cache.stage import Stage
from tessera.flows.options.model_commands import PromoteOptions
from tessera.flows.orchestration import server
from tessera.gates.results import Record


@pytest.fixture
def client():
    server.start_server(None)
    from prefect import get_client

    with get_client(sync_client=True) as prefect_client:
        yield prefect_client


def read_records(client, kind, flow_run_id):
    """Return the `task_runs` or the `logs` of a flow run, as JSON."""
    records = client.request("POST", f"/{kind}/filter", json={kind: {"flow_run_id": {"any_": [str(flow_run_id)]}}})
    return records.json()


def test_a_run_has_a_task_for_each_stage_with_its_dependencies_and_logs(llama, home, client):
    report = tessera.promote(llama, rung="fp8@2.5", **SMALL_RUN_OPTIONS)
    flow_runs = [run for run in client.read_flow_runs() if "request" in run.parameters]
    (flow_run,) = (run for run in flow_runs if run.parameters["request"]["options"].get("rung") == "fp8@2.5")
    (artifact,) = (artifact for artifact in client.read_artifacts() if artifact.flow_run_id == flow_run.id)
    assert flow_run.state.is_completed()
    assert (artifact.key, "round-to-nearest" in artifact.data) == ("verdict", True)

    wait_until(lambda: len(read_records(client, "task_runs", flow_run.id)) == len(report["stages"]), 60)
    task_runs = {task_run["name"]: task_run for task_run in read_records(client, "task_runs", flow_run.id)}
    parent_ids = {parent["id"] for parent in task_runs["encode rung"]["task_inputs"]["parents"]}
    assert parent_ids == {task_runs["calibrate"]["id"], task_runs["admit rung"]["id"]}

    def list_messages():
        logs = read_records(client, "logs", flow_run.id)
        return [log["message"].split() for log in logs if log["task_run_id"] == task_runs["calibrate"]["id"]]

    wait_until(lambda: ["calibrate", "started"] in list_messages(), 60)


@dataclass(frozen=True)
class FailOnce(Stage[Record]):
    kind = "example"
    output_type = Record

    error_number: int

    def describe_inputs(self):
        return {}

    def execute(self, workspace):
        if not (marker := workspace.directory / "attempted").exists():
            marker.touch()
            raise OSError(self.error_number, "first attempt")
        return Record()


def test_only_a_transient_error_is_retried(home, client):
    from prefect import flow

    from tessera.flows.orchestration.tasks import execute_stage_as_task

    @flow
    def run_stage(error_number):
        with start_run(PromoteOptions(model="m", bits=4), executor=execute_stage_as_task) as run:
            return list(run.run_stage(FailOnce(error_number), "example").receipt.files)

    assert run_stage(errno.ESTALE) == ["attempted"]
    with pytest.raises(PermissionError, match="first attempt"):
        run_stage(errno.EACCES)


def test_a_deployments_form_has_a_field_for_each_option(client):
    from tessera.flows.orchestration.deployments import DEPLOYED_FLOWS

    fields = DEPLOYED_FLOWS["promote"].parameters.properties
    assert fields.keys() == PromoteOptions.model_fields.keys() - {"home", "progress"}
    assert (fields["mode"]["enum"], fields["eval_text"]["type"]) == (["streamed", "resident"], "array")
    assert fields["bits"]["description"] == PromoteOptions.model_fields["bits"].description
    assert DEPLOYED_FLOWS["sweep"].parameters.required == ["campaign"]


def test_a_server_that_exits_or_times_out_is_reported_with_a_remedy(tmp_path, monkeypatch):
    with (
        subprocess.Popen([sys.executable, "-c", "raise SystemExit(1)"]) as process,
        pytest.raises(EngineError, match=r"exited at startup.*remove"),
    ):
        server.wait_for_server(lambda: False, lambda: process.poll() is not None, tmp_path)
    monkeypatch.setattr(server, "STARTUP_TIMEOUT_SECONDS", 0)
    with pytest.raises(EngineError, match=r"did not start.*PREFECT_API_URL"):
        server.wait_for_server(lambda: False, lambda: False, tmp_path)


@pytest.mark.slow
def test_a_damaged_database_is_reported_with_its_remedy(llama, home):
    (home / "prefect").mkdir()
    (home / "prefect" / "prefect.db").write_bytes(b"not a database" * 100)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT")}
    command = [sys.executable, "-m", "tessera", "promote", llama, "--bits", "4"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, f"remove {home / 'prefect'}" in result.stderr) == (4, True)
