"""What only a separate process shows: imports, kills and connections."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

import tessera
from support.local_server import serve_http
from support.tiny import build_tiny_model, save_model

# Loaded by the command and by Prefect's server. It stops, and notes, any attempt to leave loopback.
GUARD = """
import os, sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(os.environ["HOSTS_SEEN"], "a") as file:
        print(host.decode() if isinstance(host, bytes) else host, file=file)
    if host not in ("127.0.0.1", b"127.0.0.1", "::1"):
        raise OSError("only loopback is allowed")

sys.addaudithook(guard)
"""


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("main(['ledger', 'runs']); main(['--help'])", {"torch", "prefect", "pandas", "pydantic"}),
        ("main(['promote', '--help']); main(['status'])", {"torch", "prefect", "pandas"}),
        ("main(['verify', sys.argv[1]]); main(['inspect', sys.argv[1]])", {"torch", "prefect", "duckdb"}),
        ("import tessera.transformers, tessera.serving.engine", {"prefect", "duckdb"}),
    ],
)
def test_light_paths_import_nothing_heavy(encoded, code, forbidden_modules):
    script = f"import sys; from tessera.cli.main import *; {code}; print(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, encoded], text=True).splitlines()[-1]
    assert not forbidden_modules & set(imported.split())


def test_a_command_that_imported_triton_exits_in_silence():
    pytest.importorskip("triton")
    script = "import triton; from tessera.cli.main import main; main(['--version'])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


@pytest.mark.slow
def test_a_killed_promotion_leaves_no_server_resumes_and_never_leaves_loopback(home, tmp_path):
    model = save_model(build_tiny_model(num_hidden_layers=8, intermediate_size=1024), tmp_path / "model")
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PREFECT", "DO_NOT", "CI"))
    }
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment |= {"PYTHONPATH": search_path, "HOSTS_SEEN": str(tmp_path / "hosts")}
    options = ["--rung", "fp8@4", "--calibration-tokens", "1024", "--eval-tokens", "512", "--json"]
    command = [sys.executable, "-m", "tessera", "promote", model, *options]

    first = psutil.Popen(command, env=environment)
    while not (finished := list(home.glob("cache/*/model.layers.0.mlp.down_proj.json"))):
        assert first.poll() is None
        time.sleep(0.005)
    children = first.children(recursive=True)
    written_at = finished[0].stat().st_mtime_ns
    first.kill()
    first.wait()
    assert any("uvicorn" in child.cmdline() for child in children)
    _, alive = psutil.wait_procs(children, timeout=30)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert [run["status"] for run in tessera.Ledger().runs()] == ["interrupted"]
    assert tessera.Ledger().rungs() == []

    report = json.loads(subprocess.check_output(command, env=environment))
    assert finished[0].stat().st_mtime_ns == written_at
    unbroken = tessera.encode(
        model, rung="fp8@4", calibration_tokens=1024, out=tmp_path / "out", home=tmp_path / "home"
    )
    assert (report["digest"], len(tessera.Ledger().sql("FROM verdicts"))) == (unbroken["digest"], 1)
    assert set((tmp_path / "hosts").read_text().split()) <= {"127.0.0.1", "::1"}


PREFECT_RUNS = """
import sys
from tessera.flows.orchestration.server import start_server
start_server(None)
from prefect import flow, get_client
from prefect.settings import temporary_settings
from prefect.states import Running
from tessera.flows.orchestration.deployments import mark_killed_runs
with temporary_settings({}), get_client(sync_client=True) as client:
    runs = [client.create_flow_run(flow(name=name)(lambda: None), state=Running()) for name in sys.argv[1:]]
    mark_killed_runs()
    print(*(client.read_flow_run(run.id).state.type.value for run in runs))
"""


def test_the_embedded_server_touches_only_its_own_database_and_flows(home, tmp_path):
    their_database = f"sqlite+aiosqlite:///{tmp_path}/theirs.db"
    requested_paths = []
    with serve_http(lambda path: requested_paths.append(path) or (404, {}, b"")) as their_url:
        files = {
            "prefect.toml": f'api.url = "{their_url}"\nserver.database.connection_url = "{their_database}"',
            "pyproject.toml": f'tool.prefect.server.memo_store_path = "{tmp_path}/memo.toml"',
            ".env": f"PREFECT_API_URL={their_url}",
        }
        for name, content in files.items():
            (tmp_path / name).write_text(content)
        environment = os.environ | {"PREFECT_API_DATABASE_CONNECTION_URL": their_database}
        command = [sys.executable, "-c", PREFECT_RUNS, "tessera-promotion", "theirs"]
        states = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True).split()
    assert (states, requested_paths) == (["CRASHED", "RUNNING"], [])
    assert {path.name for path in tmp_path.iterdir()} == set(files)
    assert (home / "prefect/prefect.db").exists()
