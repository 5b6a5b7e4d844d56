"""The memory usage and route counts of a loaded model's encoded modules, which the census checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tessera.contracts.census import MemoryUsage, RouteCounts
from tessera.kernels.linear import CodedModule

DEQUANTIZED_ROUTE = "engine-dense"


@dataclass(frozen=True)
class LinearTelemetry:
    """One encoded matmul of a loaded model.

    Attributes:
        declared_names: The checkpoint's modules that `module` computes: several, where an engine fuses them.
        module: The module that runs the matmul and counts its routes.
        priced_bytes: The memory that the accountant predicts for `module`.
    """

    declared_names: Sequence[str]
    module: CodedModule
    priced_bytes: int


@dataclass(frozen=True)
class ModelTelemetry:
    """All the encoded matmuls of a loaded model on one rank, and the digest of the checkpoint that they came from.

    Attributes:
        dequantized_bytes: The size of each module that was dequantized at load because the engine reads its weight.
            The engine's own kernels multiply by it, so its calls are not counted, and it reports DEQUANTIZED_ROUTE.
    """

    checkpoint_digest: str
    linears: Sequence[LinearTelemetry]
    dequantized_bytes: Mapping[str, int] = field(default_factory=dict)

    def collect_route_counts(self) -> RouteCounts:
        """Return the route counts since the last call, and reset them."""
        route_counts = {name: {DEQUANTIZED_ROUTE: 1} for name in self.dequantized_bytes}
        for linear in self.linears:
            route_counts |= {name: dict(linear.module.routes) for name in linear.declared_names}
            linear.module.routes.clear()
        return route_counts

    def get_memory_usage(self) -> MemoryUsage:
        """Return the allocated and priced bytes of each matmul. The names of fused modules are joined by ` + `."""
        return {name: {"held": size, "priced": size} for name, size in self.dequantized_bytes.items()} | {
            " + ".join(linear.declared_names): {"held": linear.module.held_bytes, "priced": linear.priced_bytes}
            for linear in self.linears
        }


EXTERNAL_TELEMETRY = ModelTelemetry("", ())  # of a model that is not a Tessera checkpoint
