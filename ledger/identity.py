"""The identities of the installed encoder and runtimes. Evidence that records any other identity is stale."""

from collections.abc import Collection
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from tessera.errors import TesseraError
from tessera.format.digests import digest_code, digest_json, serialize_canonical_json
from tessera.serving.identity import get_runtime_identity


def digest_encoder_code() -> str:
    """Return a digest of the encoder's source code and of the torch and Numba versions.

    It substitutes for `compute_encoder_identity`, which imports torch and takes several seconds.
    """
    return digest_json([digest_code("encoder", "kernels", "format"), version("torch"), version("numba")])


def list_installed_identities(targets: Collection[tuple[str, str]]) -> list[str]:
    """Return the encoder's code digest, then the runtime identity of each of `targets` that is installed.

    A runtime identity is in canonical JSON, as receipts store it.

    Args:
        targets: Pairs of an engine and a device type. Identifying vLLM starts a process for each.
    """
    identities = [digest_encoder_code()]
    for engine, device in targets:
        with suppress(TesseraError, PackageNotFoundError):
            identities.append(serialize_canonical_json(get_runtime_identity(engine, device)).decode())
    return identities
