"""Identify the serving runtime, and build the scope in which evidence holds. Importing this module imports no torch.

`python -m tessera.serving.identity DEVICE` prints the `vllm` engine's identity in that interpreter, as JSON.
"""

import json
import platform
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tessera.contracts.runtime import Target
from tessera.contracts.scope import Scope, ServingScope
from tessera.serving.engine import get_provider
from tessera.serving.local_identity import RuntimeIdentity, get_local_identity
from tessera.serving.vllm.interpreter import get_build_device, is_vllm_installed, query_identity

if TYPE_CHECKING:
    from tessera.checkpoint.manifest import Manifest

GATED_DELTA_NET_KEY = "linear_conv_kernel_dim"  # in the config of a decoder that has such layers


def select_vllm_dtype(device: str, config: Mapping[str, Any]) -> str:
    """Return the activation dtype with which vLLM measures evidence.

    Args:
        device: The device type. A CPU uses float32, except for Gated DeltaNet, whose CPU kernels require bfloat16.
        config: The model's config.json.
    """
    has_gated_delta_net = GATED_DELTA_NET_KEY in (config.get("text_config") or config)
    return "float32" if device == "cpu" and not has_gated_delta_net else "bfloat16"


def select_default_engine(device: str) -> str:
    """Return `vllm` if a build of vLLM for `device` is installed, or else `torch`."""
    return "vllm" if is_vllm_installed() and get_build_device(query_identity(device)) == device else "torch"


def get_vllm_device() -> str:
    """Return the device type that the installed vLLM is built for."""
    return get_build_device(query_identity("cpu"))


def get_runtime_identity(engine: str, device: str) -> RuntimeIdentity:
    """Identify the software that would serve with `engine` on the device type `device`.

    Raises:
        InputError: The engine is unknown, is not installed, or cannot serve on `device`.
    """
    return get_provider(engine).get_identity(device)


def get_architecture(device: str) -> str:
    """Return the architecture of this machine's `device`, such as `sm_90` or `x86_64-avx2`. This imports torch."""
    import torch

    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        return f"sm_{major}{minor}"
    return f"{platform.machine()}-{torch.backends.cpu.get_cpu_capability()}".lower()


def build_serving_scope(target: Target, in_engine_process: bool = False) -> ServingScope:
    """Build the part of a scope that the runtime determines.

    Args:
        target: The configuration to serve in.
        in_engine_process: Whether the caller runs inside the engine, and so has the engine's Python environment.
    """
    get_identity = get_local_identity if in_engine_process else get_runtime_identity
    return ServingScope(
        runtime=get_identity(target.engine, target.device),
        architecture=get_architecture(target.device),
        mode=target.mode,
        execution="compiled" if target.compiled else "eager",
        rank_count=target.ranks,
    )


def build_scope(manifest: "Manifest", serving: ServingScope) -> Scope:
    """Build the scope of the checkpoint with `manifest`, served in the runtime `serving`."""
    provenance = manifest.provenance
    return Scope(provenance.encoder, provenance.source, manifest.structure, serving)


if __name__ == "__main__":
    print(json.dumps(get_local_identity("vllm", sys.argv[1])))
