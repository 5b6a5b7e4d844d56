"""The commands that run a server on loopback until they are interrupted: Prefect's UI, and vLLM with a release."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.attested import POLICY_VARIABLE, UNATTESTED_VARIABLE
from tessera.contracts.runtime import Target
from tessera.contracts.scope import ServingScope
from tessera.errors import CheckError, EngineError, InputError
from tessera.flows.options.evidence_commands import ServeOptions, UiOptions
from tessera.flows.options.signatures import bind_options
from tessera.flows.orchestration.server import configure_prefect, disable_telemetry, terminate_on_exit, wait_for_server
from tessera.flows.releases.admission import build_promote_command, build_reattest_command, resolve_attestation
from tessera.flows.releases.aliases import Release, open_attested_release
from tessera.home import resolve_home
from tessera.ledger import Ledger
from tessera.ledger.explain import get_policy_options
from tessera.ledger.sql.index import format_sql_literal
from tessera.serving.identity import build_scope, build_serving_scope, get_vllm_device, select_vllm_dtype
from tessera.serving.vllm.interpreter import PRIVACY_ENVIRONMENT, get_python_command
from tessera.serving.vllm.settings import find_uncovered_options

# By default vLLM on a CPU reserves 90% of the machine's memory, and fails unless that is free. The size is in GiB.
VLLM_CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _run_server(
    command: list[str], environment: Mapping[str, str] | None = None, working_directory: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    server = subprocess.Popen(command, env=environment, cwd=working_directory, start_new_session=True)
    watchdog = terminate_on_exit(server)
    try:
        yield server
    finally:
        watchdog.communicate()
        server.wait()


@contextmanager
def _run_prefect_server(port: int) -> Iterator[None]:
    if not 0 < port < 2**16 or _is_listening(port):
        raise InputError(f"Port {port} is taken or out of range. Give another --port.")
    settings = {
        "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
        "PREFECT_UI_STATIC_DIRECTORY": str(resolve_home() / "prefect" / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    directory = configure_prefect(None, settings)
    command = [sys.executable, "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    with _run_server(command, working_directory=directory) as server:
        wait_for_server(lambda: _is_listening(port), lambda: server.poll() is not None, directory)
        if not Ledger().list_active_runs():
            from tessera.flows.orchestration.deployments import mark_killed_runs

            mark_killed_runs()
        password = os.environ["PREFECT_API_AUTH_STRING"]
        print(f"Open http://127.0.0.1:{port}/ and give the password {password}", flush=True)
        yield


@bind_options(UiOptions)
def ui(options: UiOptions) -> None:
    """Serve the Prefect deployments until interrupted, on a private server or on the one at PREFECT_API_URL."""
    has_external_server = bool(os.environ.get("PREFECT_API_URL"))
    if "prefect" in sys.modules and not has_external_server:
        raise InputError("Prefect has already read its settings in this process. Run `tessera ui` in one of its own.")
    disable_telemetry()
    os.environ["TESSERA_HOME"] = str(resolve_home(options.home))
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "WARNING")
    with nullcontext() if has_external_server else _run_prefect_server(options.port):
        from tessera.flows.orchestration.deployments import serve_deployments

        serve_deployments()


def _require_evidence(ledger: Ledger, release: Release, checkpoint: Checkpoint, target: Target) -> None:
    """Raise CheckError unless `checkpoint` is attested for the installed vLLM, under the policy of `release`."""
    scope = build_scope(checkpoint.manifest, build_serving_scope(target))
    attestation = resolve_attestation(ledger, checkpoint.digest, scope.to_dict(), release.policy_settings)
    if attestation.receipt_id is None:
        verdict_id = ledger.get_receipt(release.receipt_id).parents[0]
        verdict = ledger.sql(f"FROM verdicts WHERE receipt = {format_sql_literal(verdict_id)}")[0]
        policy_arguments = get_policy_options(ledger, verdict)
        command = build_reattest_command(release.alias, release.scope, scope) if attestation.is_stale else None
        command = command or attestation.remedy or build_promote_command(ledger, checkpoint, scope, policy_arguments)
        raise CheckError(
            f"{release.alias} is not attested for this vLLM: {attestation.reason}. --unattested serves it anyway. "
            f"To supply the evidence, run: {command}"
        )


def _build_vllm_command(alias: str, checkpoint: Checkpoint, target: Target) -> list[str]:
    command = [*get_python_command(), "-m", "vllm.entrypoints.cli.main", "serve", str(checkpoint.directory)]
    command += ["--served-model-name", alias]
    command += ["--host", "127.0.0.1", "--allowed-origins", "[]"]  # by default any page in a browser could call it
    command += ["--dtype", select_vllm_dtype(target.device, checkpoint.config)]
    command += ["--tensor-parallel-size", str(target.ranks)]
    if not target.compiled:
        command.append("--enforce-eager")
    if target.ranks > 1 and checkpoint.manifest.expert_parallel:
        command.append("--enable-expert-parallel")
    return command


@bind_options(ServeOptions)
def serve(options: ServeOptions) -> None:
    """Run `vllm serve` on a release, with the settings that its evidence was taken with.

    A runtime or an option that the evidence does not cover is refused, unless `unattested` is set.
    """
    allows_unattested = options.unattested or "--unattested" in options.options
    vllm_arguments = [argument for argument in options.options if argument != "--unattested"]
    uncovered_options = find_uncovered_options(vllm_arguments)
    if uncovered_options and not allows_unattested:
        raise CheckError(
            f"No evidence covers {', '.join(uncovered_options)}, which may change the outputs. "
            "Leave that out, or add --unattested."
        )
    ledger = Ledger(options.home)
    release, checkpoint = open_attested_release(ledger, options.alias)
    target = ServingScope.from_dict(release.scope).build_target("vllm", get_vllm_device())
    if not allows_unattested:
        _require_evidence(ledger, release, checkpoint, target)
    with suppress(OSError):  # a read-only home can still be served
        ledger.publish()  # the plugin reads the home's contract
    command = _build_vllm_command(options.alias, checkpoint, target) + vllm_arguments
    del checkpoint  # unmaps its files
    plugin_environment = {
        "TESSERA_HOME": str(ledger.home),
        "TESSERA_CONTRACT": "",
        "TESSERA_SERVE_MODE": target.mode,
        POLICY_VARIABLE: json.dumps(release.policy_settings),
        UNATTESTED_VARIABLE: " ".join(uncovered_options),
    }
    with _run_server(
        command, {**VLLM_CPU_ENVIRONMENT, **os.environ, **PRIVACY_ENVIRONMENT, **plugin_environment}
    ) as server:
        if server.wait():
            raise EngineError("vLLM stopped. Its messages are above.")
