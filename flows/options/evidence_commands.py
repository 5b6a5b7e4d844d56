"""The options of the commands that monitor runs, or that decide by the ledger's evidence."""

from typing import Literal

from pydantic import Field

from tessera.flows.options.base import HomeOptions, Options, PathOption, StringsOption
from tessera.flows.options.groups import COMPILED_HELP, DeviceOptions, OutputOptions
from tessera.kernels.footprint import Mode

Level = Literal["readable", "servable", "attested"]

WHY_HELP = "The reason, which the history records."
RUN_HELP = "A run's id, or a prefix of it."


class StatusOptions(HomeOptions):
    command = "status"

    run: str | None = Field(default=None, kw_only=False, description=f"{RUN_HELP} Default: the active and latest runs.")


class LogsOptions(HomeOptions):
    command = "logs"

    run: str = Field(kw_only=False, description=RUN_HELP)
    follow: bool = Field(default=False, description="Print new lines until the run ends.")


class CancelOptions(HomeOptions):
    command = "cancel"

    run: str = Field(kw_only=False, description=RUN_HELP)


class AdmissionOptions(HomeOptions, DeviceOptions):
    """A checkpoint, and the runtime and policy that it must be attested for.

    The runtime's options default to None, because giving any of them together with `target` is an error.
    """

    checkpoint: PathOption = Field(kw_only=False, description="A Tessera checkpoint's directory.")
    engine: str | None = Field(default=None, description="vllm (the default where it is installed) or torch.")
    mode: Mode | None = Field(default=None, description="The serving mode. Default: streamed.")
    compiled: bool | None = Field(default=None, description=f"{COMPILED_HELP} Default: on a GPU.")
    ranks: int | None = Field(default=None, description="With vllm: the tensor-parallel size. Default: 1.")
    target: str | None = Field(default=None, description="Use the runtime of this verdict receipt, not this machine's.")
    policy: PathOption | None = Field(default=None, description="Count only a pass under this policy file's settings.")


class AuthorOptions(Options):
    why: str | None = Field(default=None, description=WHY_HELP)
    who: str | None = Field(default=None, description="The author of the decision. Default: your user name.")


class AdmitOptions(AdmissionOptions):
    command = "admit"

    checkpoint: PathOption = Field(kw_only=False, description="A Tessera checkpoint's directory, or an alias.")
    require: Level = Field(default="servable", description="Fail below this level. Default: servable.")


class ReleaseOptions(AuthorOptions, AdmissionOptions):
    command = "release"

    alias: str = Field(description="The name under which to serve the checkpoint.")


class AliasOptions(HomeOptions):
    alias: str = Field(kw_only=False, description="An alias of this home.")


class ResolveOptions(AliasOptions):
    command = "resolve"


class RollbackOptions(AuthorOptions, AliasOptions):
    command = "rollback"


class ServeOptions(AliasOptions):
    command = "serve"

    options: StringsOption = Field(default=(), kw_only=False, description="Options of `vllm serve`, such as --port.")
    unattested: bool = Field(default=False, description="Allow a runtime or options that no evidence covers.")


class RevokeOptions(AuthorOptions, HomeOptions):
    command = "revoke"

    subject: PathOption = Field(
        kw_only=False, description="A rung; a checkpoint's directory, digest or alias; or a verdict's receipt."
    )
    why: str = Field(description=WHY_HELP)
    undo: bool = Field(default=False, description="Undo the revocation.")


class GcOptions(HomeOptions):
    command = "gc"

    dry_run: bool = Field(default=False, description="List what would be removed, and remove nothing.")
    attested: bool = Field(default=False, description="Also remove attested checkpoints that no alias needs.")


class ReportOptions(HomeOptions, OutputOptions):
    command = "report"

    model: str | None = Field(default=None, description="Only this model, named as in `tessera ledger rungs`.")


class UiOptions(HomeOptions):
    command = "ui"

    port: int = Field(default=4200, description="The port on 127.0.0.1. Default: 4200.")


class DoctorOptions(HomeOptions, DeviceOptions):
    command = "doctor"
