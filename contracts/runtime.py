"""The runtime contract, which lists what each engine and kernel route supports, and validation against it."""

import json
import os
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from tessera.errors import CheckError, InputError
from tessera.format.plans import Assignment

SERVE_MODE_VARIABLE = "TESSERA_SERVE_MODE"


def _read_packaged_json(filename: str) -> Any:
    return json.loads(files(__package__).joinpath(filename).read_text())


@cache
def load_runtime_contract() -> dict[str, Any]:
    """Load engines.json and routes.json.

    Returns:
        A dict in which `engines` gives each engine's devices, modes and limits, and `routes` lists the kernel routes.
    """
    return {"engines": _read_packaged_json("engines.json"), "routes": _read_packaged_json("routes.json")["routes"]}


def get_default_mode() -> str:
    """Return the serving mode that TESSERA_SERVE_MODE names, or `streamed` if it is unset."""
    return os.environ.get(SERVE_MODE_VARIABLE, "").strip().lower() or "streamed"


def is_compiled_by_default(engine: str, device_type: str) -> bool:
    """Return whether `engine` is compiled on `device_type` unless the user chooses: on a GPU, if it can be."""
    return device_type == "cuda" and bool(load_runtime_contract()["engines"].get(engine, {}).get("compiled"))


@dataclass(frozen=True)
class Target:
    """The configuration in which a checkpoint is to be served.

    Attributes:
        engine: The name of an engine in engines.json.
        mode: `streamed` or `resident`.
        device: The device type, `cpu` or `cuda`.
        compiled: Whether the engine uses torch.compile and CUDA graphs.
        ranks: The tensor-parallel size.

    Raises:
        InputError: The runtime contract does not support this configuration.
    """

    engine: str
    mode: str
    device: str
    compiled: bool = False
    ranks: int = 1

    def __post_init__(self) -> None:
        engines = load_runtime_contract()["engines"]
        if self.engine not in engines:
            raise InputError(f"There is no engine {self.engine!r}. Use one of: {', '.join(engines)}.")
        capabilities = engines[self.engine]
        for field, value in (("mode", self.mode), ("device", self.device)):
            if value not in (allowed := capabilities[f"{field}s"]):
                raise InputError(
                    f"The {self.engine} engine has no {field} {value!r}. Use one of: {', '.join(allowed)}."
                )
        if self.compiled and not capabilities["compiled"]:
            raise InputError(f"The {self.engine} engine runs eagerly. --compiled requires --engine vllm.")
        max_rank_count = capabilities["ranks"]
        if not 1 <= self.ranks <= max_rank_count:
            remedy = f"Use --ranks 1 to {max_rank_count}" if max_rank_count > 1 else "--ranks requires --engine vllm"
            raise InputError(f"The {self.engine} engine cannot run on {self.ranks} ranks. {remedy}.")

    def to_dict(self) -> dict[str, Any]:
        """Serialize with the keys that receipts store."""
        return {
            "engine": self.engine,
            "mode": self.mode,
            "device": self.device,
            "compiled": self.compiled,
            "ranks": self.ranks,
        }

    def get_allowed_routes(self, family: str) -> dict[str, bool]:
        """Map each route that may serve `family` on this target to whether it uses the family's native matmul."""
        return {
            route["name"]: route["native"]
            for route in load_runtime_contract()["routes"]
            if route["mode"] == self.mode and self.device in route["devices"] and family in route["families"]
        }


def validate_servable(assignment: Assignment, target: Target) -> None:
    """Check that `target` can serve every unit of `assignment`.

    Raises:
        CheckError: A unit's rate is outside the engine's range for its family, or no route serves that family.
    """
    q256_ranges = load_runtime_contract()["engines"][target.engine]["q256"]
    for name, rung in assignment.items():
        min_q256, max_q256 = q256_ranges.get(rung.family.name, (1, 0))  # an unlisted family has an empty range
        if not (min_q256 <= rung.q256 <= max_q256 and target.get_allowed_routes(rung.family.name)):
            raise CheckError(
                f"{name} at {rung} is readable but not servable: the {target.engine} engine has no {target.mode} "
                f"route for it on {target.device}. Choose another rung, mode or engine."
            )
