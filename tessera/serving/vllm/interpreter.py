"""The Python interpreter that has vLLM. It may not be this one, since vLLM's and Prefect's dependencies conflict."""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

from tessera.errors import InputError
from tessera.serving.local_identity import RuntimeIdentity

VLLM_PYTHON_VARIABLE = "TESSERA_VLLM_PYTHON"
INSTALL_REMEDY = (
    f'Install vLLM with `pip install ".[serve]"`, or set {VLLM_PYTHON_VARIABLE} to a Python that has vLLM and Tessera.'
)
QUERY_TIMEOUT_SECONDS = 120
# By default vLLM sends usage statistics, and its ranks listen on every network interface.
PRIVACY_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def is_vllm_installed() -> bool:
    """Return whether TESSERA_VLLM_PYTHON is set, or this environment has vLLM."""
    spec = find_spec("vllm")  # a mere directory of that name on the import path has no origin
    return bool(os.environ.get(VLLM_PYTHON_VARIABLE) or (spec and spec.origin))


def get_python_command() -> list[str]:
    """Return the command that starts vLLM's interpreter, with -P to keep the working directory out of `sys.path`.

    Raises:
        InputError: vLLM is not installed.
    """
    if not is_vllm_installed():
        raise InputError(f"vLLM is not installed. {INSTALL_REMEDY}")
    executable = os.environ.get(VLLM_PYTHON_VARIABLE) or sys.executable
    return [os.path.expanduser(executable), "-P"]  # noqa: PTH111 (Path would turn ./python into a lookup on PATH)


@cache
def _run_identity_command(*command: str) -> RuntimeIdentity:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=QUERY_TIMEOUT_SECONDS, check=True)
        return dict(json.loads(result.stdout))
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[-1]
        raise InputError(f"{command[0]} cannot serve with vLLM ({cause}). {INSTALL_REMEDY}") from error


def query_identity(device: str) -> RuntimeIdentity:
    """Get the runtime identity for `device` from vLLM's interpreter. The result is cached.

    Raises:
        InputError: The interpreter does not start, or lacks vLLM or Tessera.
    """
    return _run_identity_command(*get_python_command(), "-m", "tessera.serving.identity", device)


def get_build_device(identity: RuntimeIdentity) -> str:
    """Return the device type that the vLLM of `identity` is built for. A CPU build has a version like `0.32.0+cpu`."""
    return "cpu" if "cpu" in identity["vllm"] else "cuda"
