"""Groups of options that several commands share."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from tessera.errors import InputError
from tessera.flows.options.base import (
    AbsolutePathOption,
    AbsolutePathsOption,
    CommaSeparatedOption,
    Options,
    PathOption,
    RunOptions,
    format_flag,
)
from tessera.gates.policy import MAX_TOKEN_COUNT, Policy, split_task_names
from tessera.home import resolve_home
from tessera.kernels.footprint import Mode

MIN_CONTEXT_LENGTH = 8
MAX_SEED = 2**32
MODEL_HELP = "A directory, a hub name, or NAME@REVISION."
COMPILED_HELP = "With vllm: whether to compile the model and use CUDA graphs."
TEXT_HELP = "Text, JSON Lines, CSV, Parquet or a directory. Default: sampled from the model."
PRIVATE_PATH_OPTIONS = ("plan", "calibration", "policy")


class OutputOptions(Options):
    out: PathOption = Field(exclude=True, description="The path to write. Nothing there is overwritten.")


class ResultFileOptions(Options):
    summary: AbsolutePathOption | None = Field(
        default=None, exclude=True, description="Also write the result to this Markdown file."
    )
    junit: AbsolutePathOption | None = Field(
        default=None, exclude=True, description="Also write the result to this JUnit XML file."
    )


class DeviceOptions(Options):
    device: str | None = Field(default=None, description="cpu or cuda. Default: cuda if it is available.")


class ModeOptions(Options):
    mode: Mode = Field(default="streamed", description="streamed (default) keeps the weights encoded in memory.")


class RayOptions(Options):
    ray: str | None = Field(default=None, description="Distribute the work over the Ray cluster at HOST:PORT, or auto.")


class UnitOptions(Options):
    """Select the matrices to encode, and their families."""

    family: CommaSeparatedOption | None = Field(
        default=None, description="With a budget: fp8 (default), int8, bf16, nvfp4, or a list to choose from."
    )
    include: CommaSeparatedOption | None = Field(
        default=None, description="Also encode: head, embeddings, or head,embeddings."
    )


class BudgetOptions(UnitOptions):
    bits: float | None = Field(
        default=None, description="Allocate a plan of at most this many bits per weight, overheads included."
    )
    size: str | int | None = Field(
        default=None, description="Allocate a plan whose safetensors files take at most this size, such as 4.5GB."
    )
    memory: str | int | None = Field(
        default=None, description="Allocate a plan whose weights take at most this much memory in the serving mode."
    )


class RungOptions(UnitOptions):
    rung: str | None = Field(default=None, description="One rung for every unit, such as fp8@4 or bf16@4.25.")
    plan: AbsolutePathOption | None = Field(default=None, description="A JSON file with a rung for each unit.")


class LadderOptions(Options):
    ladder: CommaSeparatedOption | None = Field(
        default=None, description="Bits per weight, such as 2,3,4. The checkpoint can be truncated to each."
    )


class RecipeOptions(Options):
    recipe: Literal["default", "plain"] | None = Field(
        default=None, description="plain: a window trellis with row scales and no rotation."
    )


class EffortOptions(Options):
    effort: Literal["quick", "best"] | None = Field(default=None, description="Default: quick on a CPU, best on a GPU.")


class CalibrationOptions(DeviceOptions, RunOptions):
    """The options of every command that runs the source model."""

    calibration: AbsolutePathOption | None = Field(default=None, description=TEXT_HELP)
    calibration_tokens: int | None = Field(
        default=None, ge=0, le=MAX_TOKEN_COUNT, description="Default: 16384 on a CPU, 524288 on a GPU."
    )
    context_length: int | None = Field(
        default=None, ge=MIN_CONTEXT_LENGTH, description="The maximum length of a calibration or evaluation sequence."
    )

    def list_private_paths(self) -> set[Path]:
        """Return the user's own files and the home, which must never be copied into a checkpoint."""
        values = dict(self)
        paths = [*map(values.get, PRIVATE_PATH_OPTIONS), *values.get("eval_text", ()), resolve_home(self.home)]
        return {Path(path).resolve() for path in paths if path}


class EncodingOptions(CalibrationOptions, EffortOptions, RecipeOptions):
    seed: int | None = Field(
        default=None, ge=0, le=MAX_SEED, description="The seed of the encoder's random signs. Default: 0."
    )


class EvaluationTextOptions(Options):
    eval_text: AbsolutePathsOption = Field(default=(), description=f"{TEXT_HELP} May be repeated.")
    eval_tokens: int | None = Field(
        default=None, ge=0, le=MAX_TOKEN_COUNT, description="Default: 8192 on a CPU, 65536 on a GPU."
    )


class EngineOptions(Options):
    engine: str | None = Field(default=None, description="vllm (the default where it is installed) or torch.")
    compiled: bool | None = Field(default=None, description=f"{COMPILED_HELP} Default: on a GPU.")
    ranks: int = Field(default=1, description="With vllm: the tensor-parallel size. Default: 1.")


class TaskOptions(Options):
    tasks: CommaSeparatedOption | None = Field(
        default=None, description="Also compare with the source on these lm-eval tasks, separated by commas."
    )
    task_path: AbsolutePathOption | None = Field(
        default=None, description="A directory with more tasks, as YAML files."
    )
    task_limit: int | None = Field(default=None, ge=1, description="Use only this many documents of each task.")
    task_chat: bool = Field(default=False, description="Apply the model's chat template to the tasks' prompts.")

    def list_task_names(self, policy: Policy) -> list[str]:
        """Return the tasks of --tasks and of `policy`. Raise InputError if there are none, and a task option is set."""
        names = split_task_names(",".join([str(self.tasks or ""), *(policy.tasks or ())]))
        if not names and (given := sorted(self.get_changed_values().keys() & TaskOptions.model_fields.keys())):
            cause = "--tasks names no task" if "tasks" in given else f"{format_flag(given[0])} goes with --tasks"
            raise InputError(f"{cause}. Give --tasks NAME,..., or a policy that sets tasks.")
        return names


class EvaluationOptions(TaskOptions, EngineOptions, ModeOptions, EvaluationTextOptions):
    policy: AbsolutePathOption | None = Field(
        default=None, description="A TOML file that sets ceilings, the minimum token count, the engine and the grade."
    )

    def read_policy(self) -> Policy:
        """Read the policy file, or return the default policy."""
        return Policy.read(Path(self.policy)) if self.policy else Policy()
