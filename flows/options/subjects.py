"""A command's subject: the budget, rung, ladder, plan or checkpoint that it works on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tessera.checkpoint.reader import Checkpoint
from tessera.errors import InputError
from tessera.flows.options.base import Options, format_flag, split_items
from tessera.format.plans import Plan
from tessera.format.rungs import Family, Rung, get_family

BUDGET_OPTIONS = ("bits", "size", "memory")
SUBJECT_OPTIONS = (*BUDGET_OPTIONS, "target_kl", "rung", "plan", "ladder", "checkpoint")
DEFAULT_BUDGET_FAMILY = "fp8"
DEFAULT_LADDER_FAMILY = "bf16"


@dataclass(frozen=True)
class BitsBudget:
    """At most `bits` bits per weight. `included_parts` holds the items of --include, here and below."""

    bits: float
    families: list[Family]
    included_parts: list[str]


@dataclass(frozen=True)
class SizeBudget:
    """At most `size` of one of the accountant's figures."""

    figure: Literal["file_bytes", "streamed_bytes", "resident_bytes"]
    size: str | int
    families: list[Family]
    included_parts: list[str]


@dataclass(frozen=True)
class KlTarget:
    """The fewest bytes whose served KL is at most `kl`."""

    kl: float
    families: list[Family]
    included_parts: list[str]


@dataclass(frozen=True)
class UniformRung:
    """One rung, which may be a ladder, for every unit."""

    rung: Rung
    included_parts: list[str]


type Subject = BitsBudget | SizeBudget | KlTarget | UniformRung | Plan | Checkpoint


def find_subject_option(options: Options) -> str:
    """Return the name of the one option of SUBJECT_OPTIONS that `options` sets.

    Raises:
        InputError: None or several are set, or --family or --include does not apply to the one that is.
    """
    values = dict(options)
    supported = [name for name in SUBJECT_OPTIONS if name in values]
    selected = [name for name in supported if values[name] is not None]
    if len(selected) != 1:
        raise InputError(f"{options.command} takes exactly one of: {', '.join(map(format_flag, supported))}.")
    if values.get("family") is not None and selected[0] not in (*BUDGET_OPTIONS, "target_kl", "ladder"):
        raise InputError(
            "--family goes with --bits, --size, --memory or --target-kl. Rungs and plans name their own families."
        )
    if values.get("include") is not None and selected[0] in ("plan", "checkpoint"):
        raise InputError("--include goes with a budget or a rung. A plan names the head or the embedding itself.")
    return selected[0]


def load_subject(options: Options) -> Subject:
    """Parse the subject of `options`, or read its file. This needs no model, so call it before one is downloaded."""
    values = dict(options)
    name = find_subject_option(options)
    value = values[name]
    recipe_name = values["recipe"] or "default"
    if name == "checkpoint":
        return Checkpoint(Path(value))
    if name == "plan":
        return Plan.read(Path(value), recipe_name)

    parts = [] if values["include"] is None else split_items(values["include"])
    if name == "rung":
        return UniformRung(Rung.parse(value, recipe_name), parts)
    if name == "ladder":
        return UniformRung(Rung.parse_ladder(value, values["family"] or DEFAULT_LADDER_FAMILY, recipe_name), parts)
    families = [get_family(family, recipe_name) for family in split_items(values["family"] or DEFAULT_BUDGET_FAMILY)]
    if name == "bits":
        return BitsBudget(value, families, parts)
    if name == "target_kl":
        return KlTarget(value, families, parts)
    if name == "size":
        return SizeBudget("file_bytes", value, families, parts)
    return SizeBudget("resident_bytes" if values["mode"] == "resident" else "streamed_bytes", value, families, parts)
