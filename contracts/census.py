"""The census: a comparison of a checkpoint's declared modules with the routes and memory that an engine reports."""

from collections.abc import Mapping

from tessera.contracts.runtime import Target
from tessera.format.plans import Assignment

type RouteCounts = Mapping[str, Mapping[str, int]]  # module name -> route name -> call count
type MemoryUsage = Mapping[str, Mapping[str, int]]  # module name -> {"held": allocated bytes, "priced": expected bytes}


def find_census_errors(declared: Assignment, phases: Mapping[str, RouteCounts], target: Target) -> list[str]:
    """Check that each phase ran exactly the declared modules, and only on routes that the runtime contract allows.

    Args:
        declared: The rung of each module that must run.
        phases: One rank's route counts, by the name of the phase, such as `prefill`.
        target: The configuration that the engine ran in.

    Returns:
        One message for each discrepancy. The census passes if the list is empty.
    """
    errors = []
    for phase, route_counts in phases.items():
        errors += [f"{name} ran in {phase}, and is not declared" for name in route_counts if name not in declared]
        for name, rung in declared.items():
            executed_routes = [route for route, count in route_counts.get(name, {}).items() if count]
            if not executed_routes:
                errors.append(f"{name} did not run in {phase}")
            allowed_routes = target.get_allowed_routes(rung.family.name)
            errors += [
                f"{name} took the undeclared route {route} in {phase}"
                for route in executed_routes
                if route not in allowed_routes
            ]
    return errors


def find_memory_errors(memory: MemoryUsage) -> list[str]:
    """Return one message for each module in `memory` whose allocated bytes differ from its priced bytes."""
    return [
        f"{name} holds {sizes['held']} bytes, and was priced at {sizes['priced']}"
        for name, sizes in memory.items()
        if sizes["held"] != sizes["priced"]
    ]
