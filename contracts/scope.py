"""The scope of served evidence: the conditions under which it holds. Evidence never carries over to another scope."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from tessera.contracts.runtime import Target, is_compiled_by_default


def get_device_type(scope: Mapping[str, Any]) -> str:
    """Return `cuda` or `cpu`, according to the `architecture` of a stored `scope`."""
    return "cuda" if scope["architecture"].startswith("sm_") else "cpu"


@dataclass(frozen=True)
class ServingScope:
    """The part of a scope that the serving runtime determines.

    Attributes:
        runtime: The engine's name, the digest of the serving code, and each library's version.
        architecture: The device architecture, such as `sm_90`.
        mode: `streamed` or `resident`.
        rank_count: The tensor-parallel size.
    """

    runtime: Mapping[str, str]
    architecture: str
    mode: str
    execution: Literal["eager", "compiled"]
    rank_count: int

    def select_compiled(self, engine: str, device_type: str) -> bool:
        """Return whether to compile: as in this scope if it has `engine` and `device_type`, or else their default."""
        if (engine, device_type) == (self.runtime["engine"], get_device_type(self.to_dict())):
            return self.execution == "compiled"
        return is_compiled_by_default(engine, device_type)

    def build_target(self, engine: str, device_type: str) -> Target:
        """Return the target that serves with this scope's settings, in `engine` on `device_type`."""
        return Target(engine, self.mode, device_type, self.select_compiled(engine, device_type), self.rank_count)

    def to_dict(self) -> dict[str, Any]:
        """Serialize with the keys that receipts and contracts store."""
        return {
            "runtime": dict(self.runtime),
            "architecture": self.architecture,
            "mode": self.mode,
            "execution": self.execution,
            "ranks": self.rank_count,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parse the result of `to_dict`, or the serving keys of a whole scope."""
        return cls(stored["runtime"], stored["architecture"], stored["mode"], stored["execution"], stored["ranks"])


@dataclass(frozen=True)
class Scope:
    """A checkpoint's provenance, and the runtime that serves it.

    Attributes:
        encoder: The encoder's identity digest.
        model: The source model's digest.
        structure: The structure that the checkpoint's manifest records.
    """

    encoder: str
    model: str
    structure: str
    serving: ServingScope

    def to_dict(self) -> dict[str, Any]:
        """Serialize with the keys that receipts and contracts store."""
        return {"encoder": self.encoder, "model": self.model, "structure": self.structure, **self.serving.to_dict()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parse the result of `to_dict`."""
        return cls(stored["encoder"], stored["model"], stored["structure"], ServingScope.from_dict(stored))
