"""Run a command that starts vLLM's API server on a free loopback port."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

STARTUP_TIMEOUT_SECONDS = 600
CHAT_TOKEN_COUNT = 8


@contextmanager
def run_api_server(command, log_path, environment):
    """Run `command` with a --port and the further variables `environment`, and yield its URL once it has started."""
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            [*command, "--port", str(port)],
            stdout=log_file,
            stderr=log_file,
            env=os.environ | environment,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while "startup complete" not in log_path.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def request_chat(url, **fields):
    """Return the response of the server at `url` to a greeting, with CHAT_TOKEN_COUNT tokens."""
    request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": CHAT_TOKEN_COUNT, "ignore_eos": True}
    return httpx.post(f"{url}/v1/chat/completions", json=request | fields, timeout=300).raise_for_status().json()
