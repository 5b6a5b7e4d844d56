"""The base class of option models, and the types of their fields."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, ValidationError

from tessera.errors import InputError
from tessera.flows.type_aliases import JsonObject, StrPath
from tessera.format.digests import parse_digest_prefix

CHECKPOINT_OPTIONS = ("checkpoint", "path", "against")  # in every command, these accept a checkpoint's short digest


def _resolve_digests(values: Mapping[str, Any]) -> JsonObject:
    """Replace each digest among the CHECKPOINT_OPTIONS of `values` with the checkpoint's directory."""
    resolved = dict(values)
    for name in CHECKPOINT_OPTIONS:
        if isinstance(value := values.get(name), str) and parse_digest_prefix(value):
            from tessera.ledger import Ledger  # imports DuckDB
            from tessera.ledger.digests import resolve_checkpoint_argument

            resolved[name] = resolve_checkpoint_argument(Ledger(values.get("home")), value)
    return resolved


def _convert_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _make_absolute(value: object) -> object:
    """Make a path absolute, so that a later run or another node finds the same file. A hub URL is unchanged."""
    text = _convert_path(value)
    if isinstance(text, str) and text and not text.startswith("hf://"):
        return str(Path(text).expanduser().absolute())
    return text


def _resolve_model(value: object) -> object:
    """Make a directory's path absolute. Anything else is a name on the hub."""
    path = _make_absolute(value)
    return path if isinstance(path, str) and Path(path).is_dir() else _convert_path(value)


def _make_all_absolute(value: object) -> tuple[object, ...]:
    return tuple(map(_make_absolute, value if isinstance(value, list | tuple) else [value]))


def _join_items(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _convert_list(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value


# Each alias declares the types that a caller may pass, and then the type that is stored after conversion.
_AS_STRING = GetPydanticSchema(lambda _, handler: handler(str))
_AS_STRINGS = GetPydanticSchema(lambda _, handler: handler(tuple[str, ...]))
PathOption = Annotated[StrPath, _AS_STRING, BeforeValidator(_convert_path)]
AbsolutePathOption = Annotated[StrPath, _AS_STRING, BeforeValidator(_make_absolute)]
AbsolutePathsOption = Annotated[StrPath | Sequence[StrPath], _AS_STRINGS, BeforeValidator(_make_all_absolute)]
ModelOption = Annotated[StrPath, _AS_STRING, BeforeValidator(_resolve_model)]
CommaSeparatedOption = Annotated[str | Sequence[str | float], _AS_STRING, BeforeValidator(_join_items)]
StringsOption = Annotated[Sequence[str], _AS_STRINGS, BeforeValidator(_convert_list)]


def expand_path(path: StrPath) -> Path:
    """Convert a user's `path`, expanding a leading `~`."""
    return Path(path).expanduser()


def split_items(text: object) -> list[str]:
    """Return the distinct items of the comma-separated option `text`, in lower case."""
    return list(dict.fromkeys(item.strip().lower() for item in str(text).split(",")))


def format_flag(name: str) -> str:
    """Return the command-line flag of the field `name`."""
    return f"--{name.replace('_', '-')}"


class Options(BaseModel):
    """A command's options. The command line, the Python signature and Prefect's form are generated from the fields.

    A field with `kw_only=False` is positional. A field with `exclude=True` is omitted from the run's receipt.
    """

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)

    command: ClassVar[str]

    @classmethod
    def parse(cls, values: Mapping[str, Any], *, from_command_line: bool = False) -> Self:
        """Validate `values`, in which None selects an option's default.

        Args:
            values: The options by field name.
            from_command_line: Whether numbers are still strings. Errors then name flags instead of keywords.

        Raises:
            InputError: An option is unknown, missing or invalid. The message never quotes a value, which may be secret.
        """
        given_values = _resolve_digests({name: value for name, value in values.items() if value is not None})
        try:
            return cls.model_validate(given_values, strict=not from_command_line)
        except ValidationError as error:
            detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
            name = str(detail["loc"][0])
            causes = {
                "extra_forbidden": f"{cls.command} has no option {name!r}",
                "missing": f"{cls.command} needs the option {name!r}",
            }
            cause = causes.get(detail["type"], f"{format_flag(name) if from_command_line else name}: {detail['msg']}")
            raise InputError(f"{cause}. See `tessera {cls.command} --help`.") from None

    def get_changed_values(self) -> JsonObject:
        """Return the options that differ from their defaults, by field name."""
        return {name: value for name, value in self if value != type(self).model_fields[name].default}

    def to_run_inputs(self) -> JsonObject:
        """Serialize for the run's receipt: the command, and the recorded options that differ from their defaults."""
        return {"command": self.command, **self.model_dump(by_alias=True, exclude_defaults=True)}


class HomeOptions(Options):
    """The option of every command that uses the ledger. The command line has TESSERA_HOME instead."""

    home: AbsolutePathOption | None = Field(default=None, exclude=True, description="Overrides TESSERA_HOME.")


class RunOptions(HomeOptions):
    """The options of every command that starts a run. The command line always shows progress."""

    progress: bool = Field(default=False, exclude=True, description="Whether to print the stages on standard error.")


PYTHON_ONLY_OPTIONS = frozenset(RunOptions.model_fields)
