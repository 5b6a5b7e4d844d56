"""The provider of the `vllm` engine. It imports torch only when an engine starts, and never imports vLLM."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from tessera.contracts.runtime import Target
from tessera.errors import InputError
from tessera.serving.local_identity import RuntimeIdentity, digest_serving_code
from tessera.serving.vllm.interpreter import get_build_device, get_python_command, query_identity

if TYPE_CHECKING:
    from tessera.serving.engine import Engine


class VllmProvider:
    """An `EngineProvider` that serves with vLLM in a subprocess, which may use another Python environment."""

    def get_identity(self, device: str) -> RuntimeIdentity:
        identity = query_identity(device)
        if identity["code"] != digest_serving_code():
            python_path = get_python_command()[0]
            raise InputError(f"{python_path} has another release of Tessera. Install this release in its environment.")
        if (build_device := get_build_device(identity)) != device:
            raise InputError(f"vLLM {identity['vllm']} is built for {build_device}, not {device}. Use --engine torch.")
        return identity

    def start_engine(
        self,
        directory: Path,
        target: Target,
        max_sequence_length: int,
        log_path: Path,
        poll_callback: Callable[[], None],
        concurrency: int,
    ) -> AbstractContextManager["Engine"]:
        from tessera.serving.vllm.client import start_vllm

        return start_vllm(directory, target, max_sequence_length, log_path, poll_callback, concurrency)
