"""The options of the commands that carry a release to another machine or runtime."""

from typing import Self

from pydantic import Field, model_validator

from tessera.errors import InputError
from tessera.flows.options.base import AbsolutePathOption, AbsolutePathsOption, ModelOption, PathOption, RunOptions
from tessera.flows.options.evidence_commands import AliasOptions, AuthorOptions
from tessera.flows.options.groups import COMPILED_HELP, DeviceOptions
from tessera.kernels.footprint import Mode

LOCATION_HELP = "A directory, an fsspec URL such as s3://BUCKET/NAME, or hf://OWNER/NAME"
RECORDED_HELP = "Default: as recorded."
TASK_HELP = "If the policy names tasks, and another home promoted the release: as given to that promotion."


class PublishOptions(RunOptions, AliasOptions):
    command = "publish"

    destination: PathOption = Field(kw_only=False, description=f"{LOCATION_HELP}.")
    key: PathOption | None = Field(default=None, description="Sign with this elliptic-curve private key, a PEM file.")


class PullOptions(RunOptions, AuthorOptions):
    command = "pull"

    source: PathOption = Field(kw_only=False, description=f"{LOCATION_HELP}[@REVISION].")
    alias: str = Field(description="The name under which to serve the checkpoint.")
    public_key: PathOption | None = Field(default=None, description="Require a signature by this key, a PEM file.")
    allow_unsigned: bool = Field(default=False, description="Check no signature, and so trust the source.")

    @model_validator(mode="after")
    def _validate_trust(self) -> Self:
        if (self.public_key is not None) == self.allow_unsigned:
            raise InputError("pull takes exactly one of --public-key FILE and --allow-unsigned.")
        return self


class ReattestOptions(RunOptions, AuthorOptions, DeviceOptions, AliasOptions):
    command = "reattest"

    model: ModelOption | None = Field(default=None, description="The source model, if it is not where it was recorded.")
    eval_text: AbsolutePathsOption = Field(
        default=(), description="A file of the recorded text, if this home lacks its tokens. May be repeated."
    )
    engine: str | None = Field(default=None, description=f"vllm or torch. {RECORDED_HELP}")
    mode: Mode | None = Field(default=None, description=f"The serving mode. {RECORDED_HELP}")
    compiled: bool | None = Field(default=None, description=f"{COMPILED_HELP} {RECORDED_HELP}")
    ranks: int | None = Field(default=None, description=f"With vllm: the tensor-parallel size. {RECORDED_HELP}")
    task_path: AbsolutePathOption | None = Field(default=None, description=TASK_HELP)
    task_limit: int | None = Field(default=None, ge=1, description=TASK_HELP)
    task_chat: bool | None = Field(default=None, description=TASK_HELP)
