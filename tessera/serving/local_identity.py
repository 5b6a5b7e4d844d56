"""The identity of the serving software in the current Python environment. This module imports no torch."""

from importlib.metadata import version

from tessera.format.digests import digest_code

# `engine` is the engine's name and `code` the digest of the serving code. Each other key gives a library's version.
type RuntimeIdentity = dict[str, str]


def digest_serving_code() -> str:
    """Hash the subpackages of Tessera that determine a served model's outputs."""
    return digest_code("serving", "kernels", "checkpoint", "models", "format")


def get_local_identity(engine_name: str, device: str) -> RuntimeIdentity:
    """Identify the software with which this Python environment would serve.

    Args:
        engine_name: The engine's name, which must also be the name of its installed distribution.
        device: The device type, which selects the kernel compiler: Triton for `cuda`, or else Numba.
    """
    libraries = {engine_name, "torch", "transformers", "triton" if device == "cuda" else "numba"}
    return {"engine": engine_name, "code": digest_serving_code()} | {name: version(name) for name in sorted(libraries)}
