"""The stage that measures a checkpoint's throughput, latency and memory in vLLM."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tessera.checkpoint.external import AnyCheckpoint
from tessera.contracts.runtime import Target
from tessera.contracts.scope import ServingScope
from tessera.flows.cache.stage import Stage, Workspace
from tessera.flows.stages.serving import validate_loaded_checkpoint
from tessera.flows.type_aliases import JsonObject
from tessera.gates.results import Record
from tessera.serving.vllm.client import build_engine_options, start_server_process

SERVER_MODULE = "tessera.serving.vllm.benchmark_process"


@dataclass(frozen=True)
class Workload:
    """The requests to time. Each of `concurrencies`, in ascending order, runs for at least `min_seconds`."""

    concurrencies: tuple[int, ...]
    prompt_tokens: int
    output_tokens: int
    min_seconds: float

    def to_dict(self) -> JsonObject:
        """Serialize the lengths of a request, with the keys that receipts and reports use."""
        return {"prompt_tokens": self.prompt_tokens, "output_tokens": self.output_tokens}


class ConcurrencyMeasurement(Record):
    """`tokens_per_second` counts generated tokens. TTFT is time to first token, and TPOT time per output token."""

    concurrency: int
    requests: int
    tokens_per_second: float
    ttft_median_ms: float
    ttft_p99_ms: float
    tpot_median_ms: float
    kv_cache_bytes: int
    memory_bytes: int


class BenchmarkOutput(Record):
    """`device` is the name of the GPU or the CPU. `weight_bytes` is None on a CPU, where vLLM does not measure it."""

    device: str
    weight_bytes: int | None
    measurements: list[ConcurrencyMeasurement]


@dataclass(frozen=True)
class Benchmark(Stage[BenchmarkOutput]):
    """Time `workload` in one vLLM process, whose output goes to `log_path`."""

    kind = "bench"
    output_type = BenchmarkOutput

    checkpoint: AnyCheckpoint
    target: Target
    scope: ServingScope
    workload: Workload
    log_path: str

    @property
    def is_reusable(self) -> bool:
        return False  # speed depends on the machine and its load

    def describe_inputs(self) -> JsonObject:
        return {"checkpoint": self.checkpoint.digest, **self.workload.to_dict(), **self.scope.to_dict()}

    def execute(self, workspace: Workspace) -> BenchmarkOutput:
        workload = self.workload
        directory = self.checkpoint.directory.resolve()
        sequence_length = workload.prompt_tokens + workload.output_tokens - 1  # the last token is not an input
        options = build_engine_options(directory, self.target, sequence_length, workload.concurrencies[-1])
        del options["max_num_batched_tokens"]  # prompts are prefilled in chunks, as in `vllm serve`
        poll_callback = partial(workspace.report_progress, 0)
        with start_server_process(SERVER_MODULE, self.target, Path(self.log_path), poll_callback) as engine:
            description = engine.call("load_model", str(engine.scratch_directory), options)
            validate_loaded_checkpoint(self.checkpoint, description.pop("digest"))
            measurements = []
            for concurrency in workload.concurrencies:
                arguments = concurrency, workload.prompt_tokens, workload.output_tokens, workload.min_seconds
                measurements.append(ConcurrencyMeasurement(**engine.call("measure_concurrency", *arguments)))
                workspace.report_progress(1 / len(workload.concurrencies))
        return BenchmarkOutput(**description, measurements=measurements)
