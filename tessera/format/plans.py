"""Parsing plan files, and resolving their patterns against a model to one rung for each unit."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from tessera.errors import InputError
from tessera.format.documents import read_json_object
from tessera.format.inventory import Inventory, find_uncovered_tensors
from tessera.format.rungs import Q256_PER_BIT, Rung

SCHEMA = "tessera.plan"
VERSION = 1
KEEP = "keep"  # the entry value for a module that is not encoded
PLAN_KEYS = {"schema", "version", "default", "units"}
PRISMAQUANT_METADATA_KEY = "__prismaquant__"
PRISMAQUANT_FAMILIES = {"E4M3_K1": "fp8", "BF16_K1": "bf16", "E2M1_K2": "nvfp4"}
PRISMAQUANT_FORMAT_PATTERN = re.compile(rf"TESSERA_({'|'.join(PRISMAQUANT_FAMILIES)})_R([0-9]{{1,9}})")
MAX_SKIPPED_FRACTION = 0.05  # of the decoder layers' weights, in matrices that cannot be encoded and are not kept

type Assignment = Mapping[str, Rung]  # the rung of each matrix to encode, by module name


def _parse_entry(key: str, value: object, recipe: str) -> Rung | None:
    """Parse the `value` of the plan entry `key` to a rung, or to None for "keep"."""
    if not isinstance(value, str):
        raise InputError(f'The plan\'s entry {key!r} must be a string, such as "fp8@4" or "{KEEP}".')
    try:
        return None if value.strip().lower() == KEEP else Rung.parse(value, recipe)
    except InputError as error:
        raise InputError(f"The plan's entry {key!r}: {error}") from error


def _convert_prismaquant_entry(key: str, value: object) -> str:
    """Convert the `value` of the layer_config.json entry `key` to a rung spec or "keep"."""
    format_name = value.get("tessera_format") if isinstance(value, dict) else value
    if not isinstance(format_name, str):
        raise InputError(
            f'The entry {key!r} must be a format, or an object with "tessera_format", as in a layer_config.json. '
            'A Tessera plan has the keys "default" and "units".'
        )
    normalized_name = format_name.strip().upper()
    if normalized_name == "BF16":
        return KEEP
    if normalized_name in ("FP8", "NVFP4"):
        raise InputError(
            f"The entry {key!r} requests stock {normalized_name}, which Tessera does not write. "
            'Set it to a TESSERA_ format or "BF16".'
        )
    match = PRISMAQUANT_FORMAT_PATTERN.fullmatch(normalized_name)
    if match is None:
        raise InputError(
            f"The entry {key!r} has the unknown format {format_name[:80]!r}. A layer_config.json accepts BF16, or "
            f"a name such as TESSERA_E4M3_K1_R1024 with one of the grids {', '.join(PRISMAQUANT_FAMILIES)}."
        )
    return f"{PRISMAQUANT_FAMILIES[match[1]]}@{int(match[2]) / Q256_PER_BIT}"


def _read_plan_document(path: Path) -> dict[str, Any]:
    """Read `path` as a plan with lowercase top-level keys, converting a PrismaQuant layer_config.json."""
    raw_document = read_json_object(path)
    document = {key.lower() if key.lower() in PLAN_KEYS else key: value for key, value in raw_document.items()}
    if len(document) < len(raw_document):
        raise InputError(f"In {path}, a key is given twice, in different letter case. Remove one of them.")
    # A layer_config.json has neither a plan's keys nor rung specs.
    if any(key in PLAN_KEYS or (isinstance(value, str) and "@" in value) for key, value in document.items()):
        return document
    document.pop(PRISMAQUANT_METADATA_KEY, None)
    return {"units": {key: _convert_prismaquant_entry(key, value) for key, value in document.items()}}


def _find_closest_pattern(pattern: str, module_names: Iterable[str]) -> str:
    """Return the module name, or the pattern `*.leaf`, that is most similar to `pattern`."""
    candidates = {candidate for name in module_names for candidate in (name, "*." + name.rpartition(".")[2])}
    return difflib.get_close_matches(pattern[:200], sorted(candidates), n=1, cutoff=0)[0]


def _validate_module_families(inventory: Inventory, rungs: Mapping[str, Rung | None]) -> None:
    """Raise InputError unless the matrices of each runtime module are all in one family, or all kept."""
    for module, members in inventory.partition_by_module(rungs).items():
        member_by_family = {(rung := rungs[name]) and rung.family: name for name in members}
        if len(member_by_family) > 1:
            examples = ", ".join(f"{name}: {rungs[name] or KEEP}" for name in member_by_family.values())
            raise InputError(
                f"{module} runs as one module, so its members must share a family, or all be kept ({examples}). "
                "Their rates may differ."
            )


def validate_skipped_fraction(inventory: Inventory, kept_names: Collection[str] = ()) -> None:
    """Raise InputError if the skipped modules of `inventory`, other than `kept_names`, exceed MAX_SKIPPED_FRACTION."""
    counts = {name: count for name, count in inventory.skipped_weight_counts.items() if name not in kept_names}
    layer_weight_count = inventory.count_weights(inventory.layer_matrix_names)
    layer_weight_count += sum(inventory.skipped_weight_counts.values())
    if sum(counts.values()) > MAX_SKIPPED_FRACTION * layer_weight_count:
        largest_name = max(counts, key=counts.__getitem__)
        patterns = (re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "*", name) for name in counts)
        example = json.dumps({"default": "fp8@4", "units": dict.fromkeys(patterns, KEEP)})
        raise InputError(
            f"In this {inventory.model_type} model, {sum(counts.values()) / layer_weight_count:.1%} of the decoder "
            f"layers' weights cannot be encoded, and the limit is {MAX_SKIPPED_FRACTION:.0%}. The largest module is "
            f"{largest_name}: {inventory.skipped_modules[largest_name]}. To encode the rest, give a --plan such as "
            f"{example}."
        )


@dataclass(frozen=True)
class Plan:
    """Rungs by module name or glob pattern. A rung of None means that the module is not encoded.

    Attributes:
        default: The rung of the decoder layers' matrices that no entry matches.
        units: The entries. An exact name overrides any pattern, and a later pattern overrides an earlier one.
    """

    default: Rung | None
    units: Mapping[str, Rung | None]

    @classmethod
    def read(cls, path: Path, recipe: str = "default") -> Self:
        """Read a Tessera plan or a PrismaQuant layer_config.json from `path`, with its rungs under `recipe`.

        Raises:
            InputError: The file, or one of its entries, is invalid.
        """
        document = _read_plan_document(path)
        if unknown_keys := document.keys() - PLAN_KEYS:
            raise InputError(f'{path} has the unknown key {min(unknown_keys)!r}. A plan has "default" and "units".')
        if (document.get("schema", SCHEMA), document.get("version", VERSION)) != (SCHEMA, VERSION):
            raise InputError(f"{path} is not a {SCHEMA} of version {VERSION}, which is what this release reads.")
        entries = document.get("units", {})
        if not isinstance(entries, dict):
            raise InputError(f'In {path}, "units" must be an object from module name or pattern to rung.')
        units: dict[str, Rung | None] = {}
        for key, value in entries.items():
            pattern = key.strip().removesuffix(".weight")
            if pattern in units:
                raise InputError(f"In {path}, {pattern!r} is given twice. Remove one of the entries.")
            units[pattern] = _parse_entry(key, value, recipe)
        return cls(_parse_entry("default", document.get("default", KEEP), recipe), units)

    def to_json(self) -> str:
        """Serialize to the text of a plan file."""
        units = {pattern: str(rung or KEEP) for pattern, rung in self.units.items()}
        document = {"schema": SCHEMA, "version": VERSION, "default": str(self.default or KEEP), "units": units}
        return json.dumps(document, indent=2) + "\n"

    def resolve(self, inventory: Inventory) -> dict[str, Rung]:
        """Return the rung of each matrix in `inventory` that this plan encodes, in model order.

        Raises:
            InputError: An entry matches no encodable module, a runtime module mixes families, nothing is encoded,
                or the default rung applies to too many weights that cannot be encoded.
        """
        module_names = dict.fromkeys([*inventory.matrices, *inventory.skipped_modules])  # an ordered set
        rungs = dict.fromkeys(inventory.matrices) | dict.fromkeys(inventory.layer_matrix_names, self.default)
        kept_names = set() if self.default else set(inventory.skipped_modules)
        # The stable sort applies patterns in file order, and exact names after them.
        for pattern, rung in sorted(self.units.items(), key=lambda entry: entry[0] in module_names):
            is_exact = pattern in module_names
            matches = [pattern] if is_exact else [name for name in module_names if fnmatchcase(name, pattern)]
            if not matches:
                raise InputError(
                    f"The plan's entry {pattern[:200]!r} matches no module. "
                    f"The nearest is {_find_closest_pattern(pattern, module_names)!r}."
                )
            if rung:
                kept_names.difference_update(matches)
            else:
                kept_names.update(matches)
            encodable_names = [name for name in matches if name in inventory.matrices]
            if rung and not encodable_names:
                raise InputError(
                    f"The plan's entry {pattern!r} requests {rung}, but {matches[0]} cannot be encoded: "
                    f'{inventory.skipped_modules[matches[0]]}. Set it to "{KEEP}".'
                )
            # A pattern applies to the head or the embedding only if it matches no matrix of a decoder layer.
            layer_names = [name for name in encodable_names if inventory.matrices[name].is_in_layers]
            rungs |= dict.fromkeys(layer_names or encodable_names, rung)

        _validate_module_families(inventory, rungs)
        if not any(rungs.values()):
            raise InputError('The plan encodes nothing. Give it a "default" rung, or rungs under "units".')
        validate_skipped_fraction(inventory, kept_names)
        assignment = {name: rung for name, rung in rungs.items() if rung}
        if tensor_names := find_uncovered_tensors(map(inventory.matrices.__getitem__, assignment), inventory.tensors):
            raise InputError(f"The tensor {min(tensor_names)} holds several matrices. Encode all of them, or keep all.")
        return assignment


def serialize_assignment(assignment: Assignment) -> dict[str, str]:
    """Convert each rung of `assignment` to its spec, such as "fp8@4"."""
    return {name: str(rung) for name, rung in assignment.items()}


def parse_assignment(rung_specs: Mapping[str, str], recipe: str) -> dict[str, Rung]:
    """Parse each of `rung_specs` under `recipe`. Ladder terminals are not accepted."""
    return {name: Rung.parse(rung_spec, recipe) for name, rung_spec in rung_specs.items()}


def get_uniform_rung(assignment: Assignment) -> Rung | None:
    """Return the rung that all units of `assignment` share, or None if there is no such rung."""
    rungs = set(assignment.values())
    return rungs.pop() if len(rungs) == 1 else None
