"""The options of the commands that work on a checkpoint's files alone."""

from pydantic import Field

from tessera.flows.options.base import HomeOptions, Options, PathOption
from tessera.flows.options.groups import OutputOptions


class _CheckpointOptions(Options):
    path: PathOption = Field(kw_only=False, description="A Tessera checkpoint.")


class _CheckpointOrUnitOptions(Options):
    path: PathOption = Field(
        kw_only=False, description="A checkpoint of Tessera or of tessera-quant, or a .tessera unit file."
    )


class _RankOptions(Options):
    rank: int | None = Field(default=None, description="For a checkpoint in rank slices: only this rank, from 0.")


class _ExpertParallelOptions(Options):
    expert_parallel: bool = Field(default=False, description="Give each rank whole experts, not a slice of each.")


class VerifyOptions(_RankOptions, _CheckpointOrUnitOptions):
    command = "verify"


class InspectOptions(_ExpertParallelOptions, _CheckpointOrUnitOptions):
    command = "inspect"

    ranks: int | None = Field(default=None, description="Also count each rank's bytes at this tensor-parallel size.")


class DecodeOptions(_RankOptions, OutputOptions, _CheckpointOrUnitOptions):
    command = "decode"

    dtype: str | None = Field(default=None, description="float32, bfloat16 or float16. Default: as in the source.")


class RepackOptions(HomeOptions, OutputOptions, _CheckpointOptions):
    command = "repack"


class TruncateOptions(OutputOptions, _CheckpointOptions):
    command = "truncate"

    bits: float = Field(description="One of the rates that were given to --ladder.")


class ShardOptions(_ExpertParallelOptions, OutputOptions, _CheckpointOptions):
    command = "shard"

    ranks: int = Field(description="The tensor-parallel size.")


class ExpandOptions(OutputOptions, _CheckpointOptions):
    command = "expand"
