"""The commands that are functions of `tessera`. Their arguments are generated from their option models."""

from collections.abc import Callable
from inspect import Parameter as PythonParameter
from inspect import Signature
from typing import Annotated, Any, Literal, NamedTuple

from cyclopts import Parameter

import tessera
from tessera.flows.formatting import evidence, reports, text
from tessera.flows.type_aliases import JsonObject

NEGATIVE_FLAGS = {"compiled": "--eager"}  # each sets its boolean option to False
FREE_TEXT_OPTIONS = ("why",)  # their values may start with a hyphen


class CommandOutput(NamedTuple):
    """A command's result, and the function that formats it when --json is absent."""

    result: Any
    format_result: Callable[[Any], str]


class Command(NamedTuple):
    """`summary` is listed here so that `tessera --help` imports no command."""

    summary: str
    format_result: Callable[[Any], str] = reports.format_summary


COMMANDS = {
    "promote": Command("Encode, serve and evaluate a model, and record what is attested.", reports.format_promotion),
    "plan": Command("Allocate per-unit bit rates under a budget."),
    "price": Command("Count the bytes of a rung or a plan."),
    "encode": Command("Write a checkpoint."),
    "gate": Command("Compare a plan with its byte-matched uniform control.", reports.format_promotion),
    "eval": Command("Measure a checkpoint's served KL.", reports.format_evaluation),
    "bench": Command("Measure a checkpoint's speed and memory in vLLM.", reports.format_benchmark),
    "screen": Command("Compare recipes and rungs on some layers, by output error.", reports.format_screening),
    "sweep": Command("Promote every arm of a campaign.", reports.format_campaign),
    "doctor": Command("Report what can run here, and what to install for the rest.", reports.format_diagnosis),
    "verify": Command("Check every byte of a checkpoint."),
    "inspect": Command("Describe a checkpoint and its units.", reports.format_checkpoint),
    "decode": Command("Write an ordinary checkpoint with the dequantized weights."),
    "repack": Command("Copy a checkpoint without the files that no loader needs."),
    "truncate": Command("Truncate a ladder to one of its terminals."),
    "shard": Command("Slice a checkpoint for tensor-parallel ranks.", reports.format_checkpoint),
    "expand": Command("Write a plain fp8, int8 or nvfp4 checkpoint as compressed-tensors."),
    "status": Command("Show the progress of runs.", text.format_table),
    "logs": Command("Print a run's log.", text.format_lines),
    "cancel": Command("Stop a run, and keep its finished stages.", text.format_table),
    "admit": Command("Report whether a checkpoint is readable, servable or attested.", evidence.format_admission),
    "release": Command("Point an alias at an attested checkpoint."),
    "resolve": Command("Print the directory that an alias points at.", lambda report: report["checkpoint"]),
    "serve": Command("Serve an alias with vLLM on loopback, with the settings of its evidence."),
    "rollback": Command("Point an alias at its previous checkpoint."),
    "revoke": Command("Revoke a rung, a checkpoint or a verdict."),
    "publish": Command("Write a release and its evidence to a directory, a URL or a hub repository."),
    "pull": Command("Verify a publication, and point an alias at it."),
    "reattest": Command("Repeat an alias's evaluation on this runtime.", evidence.format_reattestation),
    "gc": Command("Remove the checkpoints and caches that no alias needs.", evidence.format_garbage_collection),
    "report": Command("Write the evidence as one HTML page."),
    "ui": Command("Launch and monitor runs in Prefect's UI."),
}


def _build_parameter(name: str, schema: JsonObject, is_positional: bool, is_required: bool) -> PythonParameter:
    """Describe one option to cyclopts from its JSON `schema`. Values stay strings, which pydantic converts."""
    variant = schema.get("anyOf", [schema])[0]
    json_type = variant["type"]
    settings: JsonObject = {"help": schema["description"], "allow_leading_hyphen": name in FREE_TEXT_OPTIONS}
    settings["negative"] = NEGATIVE_FLAGS.get(name, ())
    if json_type == "array" and is_positional:  # takes all remaining arguments, to pass them to another program
        annotation = Annotated[str, Parameter(**settings | {"allow_leading_hyphen": True})]
        return PythonParameter(name, PythonParameter.VAR_POSITIONAL, annotation=annotation)
    if json_type in ("integer", "number"):
        settings["metavar"] = "NUMBER"
    elif json_type != "boolean" and not is_positional:
        settings["metavar"] = name.rpartition("_")[2].upper()
    value_types: JsonObject = {"boolean": bool, "array": list[str]}
    value_type = Literal[*variant["enum"]] if "enum" in variant else value_types.get(json_type, str)
    return PythonParameter(
        name,
        PythonParameter.POSITIONAL_ONLY if is_positional else PythonParameter.KEYWORD_ONLY,
        default=PythonParameter.empty if is_required else None,
        annotation=Annotated[value_type if is_required else value_type | None, Parameter(**settings)],
    )


def build_command(name: str) -> Callable[..., CommandOutput]:
    """Return a function for cyclopts that validates the arguments of the command `name`, and then executes it."""
    from tessera.flows.options.base import PYTHON_ONLY_OPTIONS  # imports pydantic
    from tessera.flows.options.signatures import list_fields, unbind_options

    options_type, implementation = unbind_options(getattr(tessera, name))
    schemas = options_type.model_json_schema()["properties"]
    signature = Signature(
        [
            _build_parameter(field_name, schemas[field_name], field.kw_only is False, field.is_required())
            for field_name, field in list_fields(options_type, PYTHON_ONLY_OPTIONS).items()
        ]
    )

    def execute_command(*args: Any, **kwargs: Any) -> CommandOutput:
        values = signature.bind(*args, **kwargs).arguments
        if "progress" in options_type.model_fields:
            values["progress"] = True
        options = options_type.parse(values, from_command_line=True)
        return CommandOutput(implementation(options), COMMANDS[name].format_result)

    vars(execute_command)["__signature__"] = signature
    execute_command.__annotations__ = {key: parameter.annotation for key, parameter in signature.parameters.items()}
    return execute_command
