"""Resolving a subject against a model: which matrices are encoded, and at which rungs or under which budget."""

from dataclasses import dataclass

from tessera.allocator.budget import Budget, build_bits_budget, build_size_budget
from tessera.errors import InputError
from tessera.flows.options.subjects import BitsBudget, KlTarget, SizeBudget, UniformRung
from tessera.format.inventory import EMBEDDING, HEAD, TIED, Inventory
from tessera.format.plans import Assignment, Plan, validate_skipped_fraction
from tessera.format.rungs import Family

ROLES_BY_PART = {"head": (HEAD, TIED), "embeddings": (EMBEDDING, TIED)}


@dataclass(frozen=True)
class BudgetSelection:
    """Units whose rungs the allocator will choose, from `families` and within `budget`.

    With `target_kl`, the budget is the largest possible, and a search for that KL replaces it.
    """

    unit_names: list[str]
    families: list[Family]
    budget: Budget
    target_kl: float | None = None


@dataclass(frozen=True)
class FixedSelection:
    """Units whose rungs are known. `is_uniform` is True for --rung and --ladder, and False for any plan."""

    assignment: Assignment
    is_uniform: bool

    @property
    def unit_names(self) -> list[str]:
        return list(self.assignment)


type Selection = BudgetSelection | FixedSelection


def _list_unit_names(inventory: Inventory, included_parts: list[str]) -> list[str]:
    """Return the matrices of the decoder layers, and those of `included_parts`."""
    roles: set[str] = set()
    for part in included_parts:
        if part not in ROLES_BY_PART:
            raise InputError(f"--include has no part {part!r}. Use head, embeddings, or head,embeddings.")
        if not any(matrix.role in ROLES_BY_PART[part] for matrix in inventory.matrices.values()):
            raise InputError(f"This model's {part} cannot be encoded. Leave that out of --include.")
        roles.update(ROLES_BY_PART[part])
    return [name for name, matrix in inventory.matrices.items() if matrix.is_in_layers or matrix.role in roles]


def select_units(subject: BitsBudget | SizeBudget | KlTarget | UniformRung | Plan, inventory: Inventory) -> Selection:
    """Resolve `subject` against the matrices in `inventory`.

    Raises:
        InputError: The plan or an included part does not fit the model, too many weights cannot be encoded, or no
            plan can meet the budget.
    """
    if isinstance(subject, Plan):
        return FixedSelection(subject.resolve(inventory), is_uniform=False)
    validate_skipped_fraction(inventory)
    names = _list_unit_names(inventory, subject.included_parts)
    if isinstance(subject, UniformRung):
        return FixedSelection(dict.fromkeys(names, subject.rung), is_uniform=True)
    if isinstance(subject, KlTarget):
        _, max_bytes = Budget("encoded_bytes", 0).compute_byte_range(inventory, names, subject.families)
        return BudgetSelection(names, subject.families, Budget("encoded_bytes", max_bytes), subject.kl)
    if isinstance(subject, BitsBudget):
        budget = build_bits_budget(inventory, names, subject.families, subject.bits)
    else:
        budget = build_size_budget(inventory, names, subject.families, subject.figure, subject.size)
    return BudgetSelection(names, subject.families, budget)
