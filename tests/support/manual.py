"""Run the examples on a page of the manual. docs/contributing.md says how each kind of block is handled.

Shell blocks run in Bash, which hands the commands that SHELL names back to this process, where the imports are done.
"""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

import torch

import tessera
from support import ray_cluster
from support.isolated import get_isolation_prefix
from tessera.cli.main import main, parse_arguments
from tessera.errors import Cancelled
from tessera.flows.cache.run import start_run
from tessera.flows.options.model_commands import PromoteOptions
from tessera.serving.vllm.interpreter import PRIVACY_ENVIRONMENT, VLLM_PYTHON_VARIABLE

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS_SERVER = re.compile(r"(vllm serve|tessera serve|tessera bench|tessera ui|curl)\b|tessera .* --(endpoint|ray) ")
SHELL = r"""
set -euo pipefail
ask() { env -0 > .environment; printf '%s\0' "$@" > .words; echo >&$SOCKET; read -r <&$SOCKET; cat .printed; }
for name in tessera vllm curl make pip; do eval "$name() { ask $name \"\$@\"; }"; done
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def stop_server(server):
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(30)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)


def run_until_cancelled(started):
    with suppress(Cancelled), start_run(PromoteOptions(model=MODEL, bits=4)) as run:
        started.set()
        while True:
            run.progress.raise_if_cancelled()
            time.sleep(0.05)


class ExampleRunner:
    """Works in the current directory. Without `vllm_python`, commands that start or need a server are only parsed."""

    def __init__(self, vllm_python=None):
        self.vllm_python = vllm_python
        self.port = None
        self.server = ExitStack()
        self.printed = {}

    def run_page(self, page):
        text = page.read_text()
        namespace = {}
        with self.server:
            for block in BLOCK.finditer(text):
                language, code = block.groups()
                if language == "python":
                    exec(code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"'), namespace)
                elif language == "sql":
                    tessera.Ledger().sql(code)
                elif language in ("json", "toml"):
                    Path(re.findall(rf"`(\w+\.{language})`", text[: block.start()])[-1]).write_text(code)
                elif language != "yaml":  # tests/flows/test_result_files.py runs the workflow's steps
                    assert language == "sh", code
                    self.run_shell(code)
        return self.printed

    def run_shell(self, script):
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, child_socket:
            environment = os.environ | {"SOCKET": str(child_socket.fileno()), "MODEL": MODEL}
            bash = subprocess.Popen(["bash", "-c", SHELL + script], env=environment, pass_fds=[child_socket.fileno()])
            child_socket.close()
            while parent_socket.recv(1):
                words = Path(".words").read_text().split("\0")[:-1]
                with Path(".printed").open("w") as printed, redirect_stdout(printed):
                    self.run_command(words)
                self.printed[shlex.join(words)] = Path(".printed").read_text()
                parent_socket.sendall(b"\n")
        assert bash.wait() == 0, script

    def run_command(self, words):
        program, *arguments = words
        if program == "tessera":
            parse_arguments(arguments)
        assert program != "vllm" or "--host 127.0.0.1" in shlex.join(words)
        if not NEEDS_SERVER.match(shlex.join(words)):
            getattr(self, f"run_{program}")(arguments)
        elif self.vllm_python:
            self.run_server_command(words)

    def run_make(self, arguments):
        recipe = subprocess.check_output(["make", "--dry-run", "--directory", ROOT, *arguments], text=True)
        for command in re.findall(r"^\.venv/bin/(tessera .*)", recipe, re.MULTILINE):
            self.run_command(shlex.split(command))

    def run_pip(self, arguments):
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert arguments in [["install", f".[{extra}]"] for extra in extras]

    def run_tessera(self, arguments):
        if arguments[0] == "cancel":
            threading.Thread(target=run_until_cancelled, args=[started := threading.Event()], daemon=True).start()
            assert started.wait(60)
        if "RUN" in arguments:
            condition = "verdict = 'inconclusive'" if "--extend" in arguments else "true"
            latest, *_ = tessera.Ledger().sql(f"FROM runs WHERE {condition} ORDER BY started_at DESC")
            arguments[arguments.index("RUN")] = latest["id"]
        status = main(arguments)
        has_verdict = arguments[0] in ("promote", "gate", "eval") and status in (1, 3) and sys.stdout.tell()
        assert status == 0 or has_verdict, arguments  # a random model need not pass, but it must get a verdict

    def run_server_command(self, words):
        """A server gets a free port, and runs until the next one starts or the page ends."""
        words = [word.replace(":8000", f":{self.port}") for word in words]
        shell_environment = dict(entry.split("=", 1) for entry in Path(".environment").read_text().split("\0")[:-1])
        environment = {name: value for name, value in shell_environment.items() if not name.startswith("PREFECT")}
        environment |= PRIVACY_ENVIRONMENT | {VLLM_PYTHON_VARIABLE: self.vllm_python, "VLLM_CPU_KVCACHE_SPACE": "1"}
        programs = {"tessera": [sys.executable, "-m", "tessera"], "curl": ["curl", "--fail", "--noproxy", "*"]}
        programs["vllm"] = [Path(self.vllm_python).with_name("vllm")]
        if "--ray" in words:  # the cluster's own address comes last, and so takes precedence
            del environment[VLLM_PYTHON_VARIABLE]
            programs["tessera"] = [*get_isolation_prefix(), sys.executable, ray_cluster.__file__, "0"]
        if words[0] == "vllm":
            words = [*words, "--enforce-eager"]
            environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        if (
            words[:2] == ["tessera", "serve"] and VLLM_PYTHON_VARIABLE not in os.environ
        ):  # its evidence is the torch engine's
            words = [*words, "--unattested"]
        command = [*programs[words[0]], *words[1:]]
        if words[1] not in ("serve", "ui"):
            print(subprocess.check_output(command, env=environment, text=True, timeout=900))
            return
        self.server.close()
        self.port = find_free_port()
        deadline = time.monotonic() + 900
        command += ["--port", str(self.port)]
        with Path("server.log").open("w") as log:
            server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        self.server.callback(stop_server, server)
        while not is_listening(self.port):
            assert server.poll() is None and time.monotonic() < deadline, Path("server.log").read_text()
            time.sleep(0.5)
