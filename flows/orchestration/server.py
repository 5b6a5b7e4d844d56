"""Starting Prefect's server on loopback, isolated from the user's own Prefect settings and with telemetry off."""

import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock

from tessera.errors import EngineError
from tessera.flows.type_aliases import StrPath
from tessera.home import create_home, resolve_home
from tessera.watchdog import start_watchdog

STARTUP_TIMEOUT_SECONDS = 600  # a first start migrates the database, which takes minutes on a busy machine
UVICORN_STARTUP_FAILURE = 3  # its exit status if the port is in use, and also if the application fails to start
MAX_START_ATTEMPTS = 3
STARTUP_LOCK_FILENAME = "start.lock"  # two first starts would race on those migrations


def disable_telemetry() -> None:
    """Stop Prefect's client and server from reporting usage. Call it before Prefect is imported."""
    os.environ |= {
        "DO_NOT_TRACK": "1",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    }


def _import_isolated_prefect(directory: Path) -> None:
    """Import Prefect so that it takes its settings from the environment alone.

    It reads prefect.toml, pyproject.toml and .env in the working directory: at import, and whenever it copies its
    settings. `directory` has none of them.
    """
    with chdir(directory):
        settings_class = import_module("prefect.settings.base").PrefectBaseSettings
    list_sources = settings_class.settings_customise_sources.__func__

    def select_sources(*args: Any, **kwargs: Any) -> Any:
        return list_sources(*args, **kwargs)[:2]  # the constructor's arguments, and the environment

    settings_class.settings_customise_sources = classmethod(select_sources)


def configure_prefect(home: StrPath | None, settings: Mapping[str, str]) -> Path:
    """Configure Prefect for a private server in `home`, with the additional `settings`. Return its directory."""
    directory = resolve_home(home) / "prefect"
    create_home(resolve_home(home), directory)
    for name in list(os.environ):  # these are for the user's own Prefect, and may name its database
        if name.upper().startswith("PREFECT_") and not name.upper().startswith("PREFECT_LOGGING_"):
            del os.environ[name]
    disable_telemetry()
    password = f"tessera:{secrets.token_hex(16)}"  # excludes this machine's other users, and pages in a browser
    os.environ |= {
        "PREFECT_HOME": str(directory),
        "PREFECT_PROFILES_PATH": str(directory / "profiles.toml"),
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_API_AUTH_STRING": password,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": "http://127.0.0.1",
        "NO_PROXY": ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"])),
        **settings,
    }
    _import_isolated_prefect(directory)
    return directory


def terminate_on_exit(server: subprocess.Popen[Any]) -> subprocess.Popen[bytes]:
    """Start a watchdog that terminates `server` when this process ends. The caller must keep the result."""
    return start_watchdog('kill "$0"', server.pid)


def wait_for_server(is_ready: Callable[[], bool], has_exited: Callable[[], bool], directory: Path) -> None:
    """Poll `is_ready` for up to STARTUP_TIMEOUT_SECONDS, while holding the startup lock in `directory`.

    Raises:
        EngineError: `has_exited` returned True, or the timeout passed.
    """
    with FileLock(directory / STARTUP_LOCK_FILENAME):
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not is_ready():
            if has_exited():
                raise EngineError(
                    "Prefect's server exited at startup. The usual cause is a damaged database: "
                    f"remove {directory}, which holds no evidence, and run the command again."
                )
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Prefect's server did not start within {STARTUP_TIMEOUT_SECONDS} seconds. Run the command again "
                    "when the machine is less busy, or set PREFECT_API_URL to a server that is already running."
                )
            time.sleep(0.1)


def _start_embedded_server(directory: Path) -> None:
    import httpx
    from prefect.server.api.server import SubprocessASGIServer

    class WatchedServer(SubprocessASGIServer):
        """Prefect's client finds this singleton by itself."""

        attempt_count = 0

        def _run_uvicorn_command(self) -> subprocess.Popen[Any]:
            # After a startup failure Prefect calls this again with another port, without a limit.
            if self.server_process and self.server_process.poll() != UVICORN_STARTUP_FAILURE:
                return self.server_process
            self.attempt_count += 1
            if self.attempt_count > MAX_START_ATTEMPTS:
                raise RuntimeError("Every attempt to start uvicorn failed.")
            # Ctrl-C reaches the whole process group, and the flow would then wait for a server that has exited.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                with chdir(directory):  # the server also reads settings in its working directory
                    process = super()._run_uvicorn_command()
                self.watchdog = terminate_on_exit(process)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return process

        def try_start(self) -> bool:
            try:
                self.start(timeout=1)
            except (RuntimeError, httpx.HTTPError):  # Prefect's timeout, or a slow answer to its health check
                return False
            return True

        def has_exited(self) -> bool:
            process = self.server_process
            has_crashed = process is None or process.poll() not in (None, UVICORN_STARTUP_FAILURE)
            return has_crashed or self.attempt_count > MAX_START_ATTEMPTS

    server = WatchedServer()
    wait_for_server(server.try_start, server.has_exited, directory)


def start_server(home: StrPath | None) -> None:
    """Start the embedded server in `home`, unless PREFECT_API_URL names another or Prefect is already imported.

    A program that has imported Prefect itself keeps its own settings and server.
    """
    disable_telemetry()
    if "prefect" not in sys.modules:
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # Tessera reports each error once
        if not os.environ.get("PREFECT_API_URL"):
            _start_embedded_server(configure_prefect(home, {"PREFECT_SERVER_EPHEMERAL_ENABLED": "true"}))
