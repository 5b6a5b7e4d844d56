"""The options of `bench`."""

from typing import Self

from pydantic import Field, model_validator

from tessera.errors import InputError
from tessera.flows.options.base import CommaSeparatedOption, PathOption, RunOptions, split_items
from tessera.kernels.footprint import Mode

MAX_CONCURRENCY = 1024
MAX_SECONDS = 600  # below the engine's default timeout


class BenchOptions(RunOptions):
    """The serving settings default to None, because those of an alias come from its release."""

    command = "bench"

    checkpoint: PathOption = Field(kw_only=False, description="An alias, or any checkpoint's directory or hub name.")
    concurrency: int | CommaSeparatedOption | None = Field(
        default=None, description="Numbers of simultaneous requests. Default: 1,4,16 on a CPU, 1,4,16,64 on a GPU."
    )
    prompt_tokens: int | None = Field(
        default=None, ge=1, description="The length of each prompt. Default: 128 on a CPU, 512 on a GPU."
    )
    output_tokens: int | None = Field(
        default=None, ge=2, description="The tokens that each request generates. Default: 32 on a CPU, 128 on a GPU."
    )
    seconds: float = Field(
        default=5, ge=0, le=MAX_SECONDS, description="The minimum duration of each concurrency. Default: 5."
    )
    mode: Mode | None = Field(default=None, description="The serving mode. Default: the alias's, or streamed.")
    compiled: bool | None = Field(
        default=None, description="Whether to compile the model and use CUDA graphs. Default: the alias's, or on a GPU."
    )
    ranks: int | None = Field(default=None, description="The tensor-parallel size. Default: the alias's, or 1.")

    @model_validator(mode="after")
    def _validate_concurrency(self) -> Self:
        self.parse_concurrencies()
        return self

    def parse_concurrencies(self) -> tuple[int, ...]:
        """Return the distinct values of `concurrency` in ascending order, or () if it is not set."""
        items = [] if self.concurrency is None else split_items(self.concurrency)
        if not set(items) <= set(map(str, range(1, MAX_CONCURRENCY + 1))):
            raise InputError(f"--concurrency takes integers from 1 to {MAX_CONCURRENCY}, such as 1,4,16.")
        return tuple(sorted(map(int, items)))
