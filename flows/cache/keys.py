"""Cache keys. A stage's key is computed from all of its fields, so no input can be omitted from it."""

import platform
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache, singledispatch
from importlib.metadata import version
from pathlib import Path

import tessera
from tessera.checkpoint.reader import Checkpoint
from tessera.format.digests import digest_code, digest_json
from tessera.format.rungs import Family, Rung

NUMERIC_LIBRARIES = ("numba", "numpy", "torch", "transformers")


@cache
def digest_software() -> str:
    """Hash Tessera's code and the versions of NUMERIC_LIBRARIES. After an upgrade no stage is reused."""
    entries = Path(tessera.__file__).parent.iterdir()
    packages = [path.name for path in entries if path.is_dir() and not path.name.startswith("_")]
    return digest_json([digest_code(*packages), {name: version(name) for name in NUMERIC_LIBRARIES}])


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python, of Tessera and of NUMERIC_LIBRARIES, which a run's receipt records."""
    libraries = {name: version(name) for name in NUMERIC_LIBRARIES}
    return {"python": platform.python_version(), "tessera": version("tessera-platform"), **libraries}


@singledispatch
def get_cache_identity(value: object) -> object:
    """Return a JSON value that is equal for two inputs only if a stage computes the same from both.

    An object defines its own with a `cache_identity` attribute, or by registering with this function. A dataclass is
    identified by all of its fields.

    Raises:
        TypeError: `value` has no identity. A `Path` has none, because its content can change.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(type(value), "cache_identity"):
        return get_cache_identity(value.cache_identity)  # type: ignore[attr-defined]
    if is_dataclass(value):
        return {field.name: get_cache_identity(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: get_cache_identity(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [get_cache_identity(item) for item in value]
    raise TypeError(f"{type(value).__name__} cannot be a stage's input, because it has no cache_identity.")


@get_cache_identity.register
def _get_checkpoint_identity(checkpoint: Checkpoint) -> object:
    return checkpoint.digest


@get_cache_identity.register
def _get_family_identity(family: Family) -> object:
    return [family.name, family.recipe]


@get_cache_identity.register
def _get_rung_identity(rung: Rung) -> object:
    return [str(rung), rung.family.recipe]
