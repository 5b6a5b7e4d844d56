"""The subprocess of `tessera bench`: an RPC server that times requests in vLLM. `process` documents the protocol.

It omits the worker extension of `process.EngineServer`, whose route counting adds time to every CUDA graph replay.
It must not import the kernels: the CPU worker of vLLM 0.32 fails to start if Numba is already imported.
"""

import random
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cpuinfo import get_cpu_info  # a dependency of vLLM
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from tessera.serving.vllm import patches
from tessera.serving.vllm.process import serve_requests

MIN_REQUESTS_PER_CLIENT = 2
WARMUP_OUTPUT_TOKENS = 16


def _describe_cpu() -> str:
    return f"{get_cpu_info()['brand_raw']} (threads: {torch.get_num_threads()})"


def _describe_worker(worker: Any) -> dict[str, Any]:
    """vLLM measures the memory that loading the weights takes only on a GPU."""
    runner = worker.model_runner
    is_cuda = worker.device.type == "cuda"
    telemetry = getattr(runner.get_model(), "tessera_telemetry", None)  # only a Tessera checkpoint has it
    return {
        "digest": telemetry.checkpoint_digest if telemetry else "",
        "device": torch.cuda.get_device_name(worker.device) if is_cuda else _describe_cpu(),
        "weight_bytes": int(runner.model_memory_usage) if is_cuda else None,
    }


def _collect_peak_bytes(worker: Any) -> int:
    """Return the worker's peak memory since the last call: reserved by torch on a GPU, or resident on a CPU."""
    if worker.device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_reserved(worker.device)
        torch.cuda.reset_peak_memory_stats(worker.device)
        return peak_bytes
    (peak_kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    return 1024 * int(peak_kibibytes)


class ClosedLoop:
    """Keeps `concurrency` requests in `engine`, and replaces each one when it finishes.

    Args:
        engine: An idle `LLMEngine` whose core runs in this process.
        concurrency: The number of clients.
        prompt_tokens: The number of random tokens in each prompt.
        output_tokens: The number of tokens that each request generates.

    Attributes:
        first_token_seconds: For each request, the time from its submission to its first token.
        token_seconds: For each request, the mean time between its tokens.
        peak_kv_usage: The largest fraction of the KV cache that was in use.
    """

    def __init__(self, engine: Any, concurrency: int, prompt_tokens: int, output_tokens: int) -> None:
        self.engine = engine
        self.concurrency = concurrency
        self.prompt_tokens = prompt_tokens
        self.output_tokens = output_tokens
        self.first_token_seconds: list[float] = []
        self.token_seconds: list[float] = []
        self.peak_kv_usage = 0.0
        self._generator = random.Random(0)
        self._submission_times: list[float] = []  # by request id

    def _submit_request(self) -> None:
        prompt = self._generator.choices(range(self.engine.model_config.get_vocab_size()), k=self.prompt_tokens)
        params = SamplingParams(
            temperature=0,
            max_tokens=self.output_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        request_id = str(len(self._submission_times))
        self._submission_times.append(time.perf_counter())
        self.engine.add_request(request_id, tokens_input(prompt), params)

    def run_requests(self, min_requests_per_client: int, min_seconds: float) -> float:
        """Submit requests until both minimums are reached, and return the seconds until the last one finishes."""
        kv_cache_manager = self.engine.engine_core.engine_core.scheduler.kv_cache_manager
        first_token_times: dict[int, float] = {}
        start_time = time.perf_counter()
        for _ in range(self.concurrency):
            self._submit_request()
        while self.engine.has_unfinished_requests():
            outputs = self.engine.step()
            now = time.perf_counter()
            self.peak_kv_usage = max(self.peak_kv_usage, kv_cache_manager.usage)
            for output in outputs:
                index = int(output.request_id)
                first_token_time = first_token_times.setdefault(index, now)
                if not output.finished:
                    continue
                if (finish_reason := output.outputs[0].finish_reason) != "length":
                    raise RuntimeError(f"A request ended with {finish_reason!r} before {self.output_tokens} tokens.")
                self.first_token_seconds.append(first_token_time - self._submission_times[index])
                self.token_seconds.append((now - first_token_time) / (self.output_tokens - 1))
                # The request count is a multiple of the concurrency, so that the last requests do not run alone.
                round_count, remainder = divmod(len(self._submission_times), self.concurrency)
                if remainder or round_count < min_requests_per_client or now - start_time < min_seconds:
                    self._submit_request()
        return time.perf_counter() - start_time


class BenchmarkServer:
    """The methods that the client calls by name."""

    def load_model(self, scratch_directory: str, options: dict[str, Any]) -> dict[str, Any]:
        """Start vLLM. Return the checkpoint's `digest`, the `device` name and `weight_bytes`, summed over the ranks.

        Args:
            scratch_directory: A private directory for the ranks' rendezvous file.
            options: Keyword arguments of `vllm.EngineArgs`. Any other setting has the default of `vllm serve`.
        """
        patches.patch_distributed_rendezvous(Path(scratch_directory, "rendezvous"))
        patches.patch_kv_cache_size()
        arguments = EngineArgs(
            **options,
            generation_config="vllm",
            enable_prefix_caching=False,
            disable_log_stats=True,
        )
        self.engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
        rank_kv_cache_bytes = self.engine.engine_core.engine_core.available_gpu_memory_for_kv_cache
        self.kv_cache_bytes = rank_kv_cache_bytes * options["tensor_parallel_size"]
        ranks = self.engine.collective_rpc(_describe_worker)
        return dict(ranks[0], weight_bytes=sum(rank["weight_bytes"] or 0 for rank in ranks) or None)

    def measure_concurrency(
        self, concurrency: int, prompt_tokens: int, output_tokens: int, min_seconds: float
    ) -> dict[str, float]:
        """Warm up, run a `ClosedLoop` with these arguments for at least `min_seconds`, and return its statistics."""
        warmup = ClosedLoop(self.engine, concurrency, prompt_tokens, min(output_tokens, WARMUP_OUTPUT_TOKENS))
        warmup.run_requests(1, 0)
        self.engine.collective_rpc(_collect_peak_bytes)
        loop = ClosedLoop(self.engine, concurrency, prompt_tokens, output_tokens)
        seconds = loop.run_requests(MIN_REQUESTS_PER_CLIENT, min_seconds)
        request_count = len(loop.first_token_seconds)
        # The KV cache is allocated once, for the highest concurrency.
        used_kv_bytes = round(loop.peak_kv_usage * self.kv_cache_bytes)
        peak_bytes = sum(self.engine.collective_rpc(_collect_peak_bytes))
        return {
            "concurrency": concurrency,
            "requests": request_count,
            "tokens_per_second": request_count * output_tokens / seconds,
            "ttft_median_ms": 1000 * float(np.median(loop.first_token_seconds)),
            "ttft_p99_ms": 1000 * float(np.quantile(loop.first_token_seconds, 0.99)),
            "tpot_median_ms": 1000 * float(np.median(loop.token_seconds)),
            "kv_cache_bytes": used_kv_bytes,
            "memory_bytes": peak_bytes - self.kv_cache_bytes + used_kv_bytes,
        }


if __name__ == "__main__":
    serve_requests(BenchmarkServer())
