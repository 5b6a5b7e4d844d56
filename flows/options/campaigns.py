"""A campaign: a TOML file that defines one promotion, an arm, for each combination of the values in its lists."""

import math
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from tessera.errors import InputError
from tessera.flows.options.base import PYTHON_ONLY_OPTIONS
from tessera.flows.options.model_commands import PromoteOptions, SweepOptions, get_model_name
from tessera.flows.options.subjects import BUDGET_OPTIONS, DEFAULT_BUDGET_FAMILY, SUBJECT_OPTIONS
from tessera.flows.type_aliases import JsonObject
from tessera.format.documents import read_toml
from tessera.format.rungs import Rung, get_family

MAX_ARM_COUNT = 1000
PATH_SETTINGS = ("calibration", "eval_text", "policy", "task_path")
CASE_INSENSITIVE_SETTINGS = ("effort", "engine", "device")
_NOT_SHARED = {
    *SUBJECT_OPTIONS,
    *PYTHON_ONLY_OPTIONS,
    "model",
    "family",
    "recipe",
    "mode",
    "extend",
    "ray",
    "summary",
    "junit",
}
SHARED_SETTINGS = [name for name in PromoteOptions.model_fields if name not in _NOT_SHARED]


def _wrap_in_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


type OneOrMore[T] = Annotated[list[T], BeforeValidator(_wrap_in_list)]


class _Axes(BaseModel):
    """The lists of a campaign."""

    model_config = ConfigDict(strict=True, defer_build=True)

    models: OneOrMore[str] = []
    rungs: OneOrMore[str] = []
    budgets: OneOrMore[Any] = []
    plans: OneOrMore[str] = []
    families: OneOrMore[str] = []
    recipes: OneOrMore[str] = []
    modes: OneOrMore[str] = []


def _normalize_words(words: list[str], default: str) -> list[str]:
    return [word.strip().lower() for word in words] or [default]


def _resolve_path(name: str, base_directory: Path) -> str:
    return name if name.startswith("hf://") else str(base_directory / Path(name).expanduser())


def _parse_budget(value: object) -> JsonObject:
    if not isinstance(value, dict):
        return {"size" if isinstance(value, str) else "bits": value}
    if len(value) != 1 or not value.keys() <= set(BUDGET_OPTIONS):
        raise InputError('A budget is bits, such as 3.5, a size, such as "4.5GB", or {memory = "4.5GB"}.')
    return value


def _parse_axes(document: JsonObject) -> _Axes:
    known_settings = [*_Axes.model_fields, *SHARED_SETTINGS]
    if unknown := document.keys() - set(known_settings):
        raise InputError(f"There is no setting {min(unknown)!r}. A campaign has: {', '.join(known_settings)}.")
    if "families" in document and "budgets" not in document:
        raise InputError("families go with budgets. Rungs and plans name their own families.")
    try:
        return _Axes.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{error.errors()[0]['loc'][0]} must be text, in quotes.") from error


def _parse_shared_settings(document: JsonObject, base_directory: Path) -> JsonObject:
    """A value of the wrong type is left as it is, for PromoteOptions to refuse."""
    settings = {name: document[name] for name in SHARED_SETTINGS if name in document}
    for name in settings.keys() & {*PATH_SETTINGS, *CASE_INSENSITIVE_SETTINGS}:
        values = _wrap_in_list(settings[name])
        if all(isinstance(value, str) for value in values):
            is_path = name in PATH_SETTINGS
            values = [_resolve_path(value, base_directory) if is_path else value.strip().lower() for value in values]
            settings[name] = values[0] if len(values) == 1 else values
    if isinstance(against := settings.get("against"), str) and against.startswith((".", "~")):  # no alias starts so
        settings["against"] = _resolve_path(against, base_directory)
    return settings


def _build_arms(document: JsonObject, base_directory: Path, sweep: SweepOptions) -> list[PromoteOptions]:
    axes = _parse_axes(document)
    models = [path if Path(path := _resolve_path(name, base_directory)).is_dir() else name for name in axes.models]
    families = _normalize_words(axes.families, DEFAULT_BUDGET_FAMILY)
    recipes = _normalize_words(axes.recipes, "default")
    modes = _normalize_words(axes.modes, "streamed")
    subject_count = len(axes.rungs) + len(axes.budgets) + len(axes.plans)
    if subject_count * math.prod(map(len, (models, families, recipes, modes))) > MAX_ARM_COUNT:
        raise InputError(f"It defines more than {MAX_ARM_COUNT:,} arms. Split it.")
    for recipe, family in product(recipes, ",".join(families).split(",")):
        get_family(family, recipe)

    subjects: list[JsonObject] = [{"rung": str(Rung.parse(rung))} for rung in axes.rungs]
    subjects += [_parse_budget(budget) | {"family": family} for budget in axes.budgets for family in families]
    subjects += [{"plan": _resolve_path(plan, base_directory), "include": None} for plan in axes.plans]
    if not (models and subjects):
        raise InputError("It needs models, and at least one of rungs, budgets and plans.")
    shared = _parse_shared_settings(document, base_directory)
    shared |= {"ray": sweep.ray, "home": sweep.home, "progress": sweep.progress}
    return [
        PromoteOptions.parse({"model": model, "recipe": recipe, "mode": mode} | shared | subject)
        for model, recipe, subject, mode in product(models, recipes, subjects, modes)
    ]


def read_campaign(sweep: SweepOptions) -> list[PromoteOptions]:
    """Return the distinct arms of the file `sweep.campaign`. Relative paths in it start at its own directory.

    Raises:
        InputError: The file is unreadable, or a setting is unknown or invalid.
    """
    path = Path(sweep.campaign)
    document = read_toml(path)
    try:
        return list(dict.fromkeys(_build_arms(document, path.parent, sweep)))
    except InputError as error:
        raise InputError(f"In {path}: {error}") from error


def describe_arm(arm: PromoteOptions) -> JsonObject:
    """Return the columns that identify `arm` in a sweep's report."""
    values = arm.get_changed_values()
    budget = next((f"{name} {values[name]}".removesuffix(".0") for name in BUDGET_OPTIONS if name in values), None)
    subject = f"{arm.family}, {budget}" if budget else arm.rung or Path(arm.plan or "").name
    return {"model": get_model_name(arm.model or ""), "subject": subject, "recipe": arm.recipe, "mode": arm.mode}
