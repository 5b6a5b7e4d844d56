"""The options of the commands that take a source model."""

from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tessera.errors import InputError
from tessera.flows.options.base import AbsolutePathOption, ModelOption, RunOptions
from tessera.flows.options.groups import (
    MODEL_HELP,
    BudgetOptions,
    CalibrationOptions,
    EffortOptions,
    EncodingOptions,
    EvaluationOptions,
    EvaluationTextOptions,
    LadderOptions,
    ModeOptions,
    OutputOptions,
    RayOptions,
    RecipeOptions,
    ResultFileOptions,
    RungOptions,
)
from tessera.flows.options.subjects import find_subject_option
from tessera.flows.type_aliases import JsonObject, StrPath

EXTENSION_OPTIONS = frozenset({"extend", "eval_tokens", "ray", "summary", "junit", "home", "progress"})
ENDPOINT_OPTIONS = frozenset({"top_k", "floor", "served_name"})


def get_model_name(model: StrPath) -> str:
    """Return the name under which evidence records `model`: its hub name, or its directory's name without the path."""
    return Path(model).resolve().name if Path(model).is_absolute() else str(model)


def _is_plain_url(text: str) -> bool:
    try:
        url = urlsplit(text)
    except ValueError:
        return False
    has_secrets = "@" in url.netloc or url.query or url.fragment
    return url.scheme in ("http", "https") and bool(url.hostname) and not has_secrets


class PriceOptions(RecipeOptions, LadderOptions, RungOptions):
    command = "price"

    model: ModelOption = Field(kw_only=False, description=MODEL_HELP)


class PlanOptions(EncodingOptions, OutputOptions, ModeOptions, BudgetOptions):
    command = "plan"

    model: ModelOption = Field(kw_only=False, description=MODEL_HELP)


class EncodeOptions(EncodingOptions, OutputOptions, ModeOptions, LadderOptions, RungOptions, BudgetOptions):
    command = "encode"

    model: ModelOption = Field(kw_only=False, description=MODEL_HELP)


class ScreenOptions(EvaluationTextOptions, CalibrationOptions, EffortOptions):
    command = "screen"

    model: ModelOption = Field(kw_only=False, description=MODEL_HELP)
    rungs: str = Field(exclude=True, description="The rungs to compare, separated by commas.")
    recipes: str = Field(default="default", exclude=True, description="default, plain, or default,plain.")
    layers: str | None = Field(
        default=None,
        exclude=True,
        description="Layer indices from 0, separated by commas. Default: three, evenly spaced.",
    )


class EvalOptions(ResultFileOptions, CalibrationOptions, EvaluationOptions):
    command = "eval"

    checkpoint: ModelOption = Field(
        kw_only=False, description="A directory or a hub name: a Tessera checkpoint, or any that the engine loads."
    )
    teacher: ModelOption = Field(serialization_alias="model", description=MODEL_HELP)
    endpoint: str | None = Field(
        default=None, description="Bound the KL of the OpenAI-compatible server at this URL, and start no engine."
    )
    top_k: int = Field(
        default=1024, ge=1, le=2**20, description="With an endpoint: the log-probabilities to request. Default: 1024."
    )
    floor: float | None = Field(
        default=None, gt=0, lt=1, description="With an endpoint: the assumed minimum probability of any token."
    )
    served_name: str | None = Field(default=None, description="With an endpoint: the model's name on that server.")

    @model_validator(mode="after")
    def _validate_endpoint(self) -> Self:
        if self.endpoint is None and ENDPOINT_OPTIONS & self.get_changed_values().keys():
            raise InputError("--top-k, --floor and --served-name go with --endpoint.")
        if self.endpoint is not None and not _is_plain_url(self.endpoint):
            raise InputError(
                "--endpoint must be an http or https URL with no user name, password or query. "
                "A key goes in TESSERA_ENDPOINT_KEY."
            )
        return self


class ComparisonOptions(ResultFileOptions, RayOptions, EvaluationOptions, EncodingOptions):
    """The options that `promote` and `gate` share."""

    model: ModelOption | None = Field(default=None, description=MODEL_HELP)
    against: str | None = Field(
        default=None, description="Also compare with this alias, or with any checkpoint's directory or hub name."
    )
    extend: str | None = Field(
        default=None, exclude=True, description="Repeat this inconclusive run with --eval-tokens more tokens."
    )

    @model_validator(mode="after")
    def _validate_extension(self) -> Self:
        if self.extend is not None and self.get_changed_values().keys() - EXTENSION_OPTIONS:
            raise InputError(
                "--extend takes the model, the plan and the options from its run. Give only --eval-tokens."
            )
        return self


class PromoteOptions(ComparisonOptions, RungOptions, BudgetOptions):
    command = "promote"

    model: ModelOption | None = Field(default=None, kw_only=False, description=MODEL_HELP)
    checkpoint: AbsolutePathOption | None = Field(default=None, description="Evaluate this existing checkpoint.")
    target_kl: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="Find the smallest plan whose served KL is at most this, and confirm it on other text.",
    )

    @model_validator(mode="after")
    def _validate_subject(self) -> Self:
        if self.extend is None:
            if self.model is None:
                raise InputError("promote needs a model, or --extend RUN. See `tessera promote --help`.")
            find_subject_option(self)
        return self


class GateOptions(ComparisonOptions):
    command = "gate"

    plan: AbsolutePathOption | None = Field(
        default=None, kw_only=False, description="A Tessera plan, or PrismaQuant's layer_config.json."
    )

    @model_validator(mode="after")
    def _validate_subject(self) -> Self:
        if self.extend is None and None in (self.plan, self.model):
            raise InputError("gate takes a PLAN and --model, or --extend RUN.")
        return self


class SweepOptions(RunOptions, RayOptions):
    command = "sweep"

    campaign: AbsolutePathOption = Field(
        kw_only=False, description="A TOML file that lists models, and rungs, budgets or plans."
    )
    dry_run: bool = Field(default=False, exclude=True, description="Estimate the time and disk space, and run nothing.")


class PromotionRequest(BaseModel):
    """One run of `promote` or `gate`, with any --extend resolved.

    Attributes:
        added_token_counts: The evaluation tokens that each --extend added.
        sweep_run_id: The sweep that this run is an arm of.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    options: PromoteOptions | GateOptions
    added_token_counts: tuple[int, ...] = ()
    sweep_run_id: str | None = None

    @property
    def model(self) -> str:
        return str(self.options.model)

    def to_run_inputs(self) -> JsonObject:
        """Serialize for the run's receipt."""
        extra_inputs = {"added_tokens": self.added_token_counts, "sweep": self.sweep_run_id}
        return self.options.to_run_inputs() | {name: value for name, value in extra_inputs.items() if value}
