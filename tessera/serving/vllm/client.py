"""The `vllm` engine: an RPC client of vLLM, which runs in its own process group and never outlives this process."""

import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tessera.checkpoint.external import is_tessera_checkpoint, read_quantization_config
from tessera.checkpoint.manifest import MANIFEST, read_manifest
from tessera.contracts.census import MemoryUsage, RouteCounts
from tessera.contracts.runtime import SERVE_MODE_VARIABLE, Target
from tessera.errors import EngineError
from tessera.format.documents import read_json_object
from tessera.models.loading import load_config
from tessera.models.sampling.sampler import compute_kv_bytes_per_token
from tessera.models.source import CONFIG_FILE
from tessera.serving.identity import select_vllm_dtype
from tessera.serving.task_requests import ContinuationScore, GenerationRequest, ScoringRequest
from tessera.serving.vllm.interpreter import PRIVACY_ENVIRONMENT, get_python_command
from tessera.watchdog import start_watchdog

MAX_SEQUENCE_COUNT = 16
MIN_BATCH_TOKENS = 2048  # a batch of prompts must be prefilled in one step
KV_BLOCK_MARGIN_TOKENS = 256  # for each sequence, whose last KV cache block is partly empty
KV_CACHE_MARGIN_BYTES = 2**27

TIMEOUT_VARIABLE = "TESSERA_ENGINE_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 900
POLL_INTERVAL_SECONDS = 0.5
EXIT_TIMEOUT_SECONDS = 10
LOG_TAIL_LINE_COUNT = 12
ERROR_CLASS_PREFIX = "tessera.errors."  # precedes the message of a Tessera error in a traceback


def build_engine_options(
    directory: Path, target: Target, max_sequence_length: int, concurrency: int = 1
) -> dict[str, Any]:
    """Build the keyword arguments of `vllm.LLM`.

    Args:
        directory: A Tessera checkpoint, or any other model directory.
        target: The configuration to serve in.
        max_sequence_length: The number of tokens in the longest sequence.
        concurrency: The number of sequences of that length that the KV cache must hold at once.
    """
    max_model_length = max_sequence_length + 1
    batch_tokens = max(MIN_BATCH_TOKENS, max_model_length)
    sequence_count = max(MAX_SEQUENCE_COUNT, concurrency)
    config = read_json_object(directory / CONFIG_FILE)
    dtype = select_vllm_dtype(target.device, config)
    # The KV cache holds one batch, so that the rest of the device's memory stays free for the teacher.
    kv_cache_tokens = max(batch_tokens, concurrency * max_model_length) + KV_BLOCK_MARGIN_TOKENS * sequence_count
    kv_bytes_per_token = compute_kv_bytes_per_token(load_config(directory), getattr(torch, dtype))
    is_expert_parallel = (
        target.ranks > 1 and Path(directory, MANIFEST).exists() and read_manifest(directory).expert_parallel
    )
    # Another method's kernels support only the 16-bit type that its config names.
    has_other_quantization = bool(read_quantization_config(directory)) and not is_tessera_checkpoint(directory)
    return {
        "model": str(directory),
        "dtype": "auto" if has_other_quantization else dtype,
        "enforce_eager": not target.compiled,
        "tensor_parallel_size": target.ranks,
        "enable_expert_parallel": is_expert_parallel,
        "language_model_only": True,  # prompts are token ids, so a multimodal model needs no towers
        # Even so, vLLM constructs the processor of some wrappers, such as Kimi K2.5, and that requires a tokenizer.
        "skip_tokenizer_init": not ("text_config" in config and (directory / "tokenizer.json").exists()),
        "max_model_len": max_model_length,
        "max_num_seqs": sequence_count,
        "max_num_batched_tokens": batch_tokens,
        "kv_cache_memory_bytes": kv_bytes_per_token * kv_cache_tokens + KV_CACHE_MARGIN_BYTES,
        "gpu_memory_utilization": 0.05,  # with an explicit KV cache size, vLLM only checks that this fraction is free
    }


def build_engine_environment(target: Target) -> dict[str, str]:
    """Build the environment variables of a vLLM process that serves `target`."""
    defaults = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    overrides = {
        SERVE_MODE_VARIABLE: target.mode,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that all the requests of a batch are scheduled in one step
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # vLLM counts the last sampled token, which is never fed to the model
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # FlashInfer would need a CUDA compiler, and decoding is greedy
        "TORCHDYNAMO_DISABLE": str(int(not target.compiled)),  # vLLM would compile its sampler even in eager mode
    }
    return {**defaults, **os.environ, **PRIVACY_ENVIRONMENT, **overrides}


class VllmEngine:
    """An implementation of `Engine`, which documents the methods, that forwards calls to `process.EngineServer`.

    Args:
        process: The vLLM process.
        connection: The socket that `process` reads requests from.
        scratch_directory: A temporary directory that both processes use.
        log_path: The file that receives the output of `process`.
        poll_callback: Called periodically while a response is pending. It may raise to cancel the call.
    """

    digest: str

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        connection: socket.socket,
        scratch_directory: Path,
        log_path: Path,
        poll_callback: Callable[[], None],
    ) -> None:
        self.process = process
        self.connection = connection
        self.response_stream = connection.makefile()
        self.scratch_directory = scratch_directory
        self.log_path = log_path
        self.poll_callback = poll_callback

    def load_model(self, options: dict[str, Any]) -> None:
        """Start `vllm.LLM` with the keyword arguments `options`, and wait until it has loaded the checkpoint."""
        rank_descriptions = self.call("load_model", str(self.scratch_directory), options)
        digests, memory_usage = zip(*rank_descriptions, strict=True)
        self.digest = digests[0]
        self._memory_usage = list(memory_usage)

    def compute_logits(self, tokens: Tensor) -> Tensor:
        return torch.stack(
            [self._call_with_logits("compute_logits", tokens.device, sequence)[0] for sequence in tokens.tolist()]
        )

    def decode_teacher_forced(self, tokens: Tensor, prefill_length: int) -> tuple[Tensor, list[RouteCounts]]:
        return self._call_with_logits("decode_teacher_forced", tokens.device, tokens.tolist(), prefill_length)

    def generate_greedy(self, prompt: list[int], token_count: int) -> list[int]:
        return list(self.call("generate_greedy", prompt, token_count))

    def score_continuations(self, requests: Sequence[ScoringRequest]) -> list[ContinuationScore]:
        return [ContinuationScore(*fields) for fields in self.call("score_continuations", requests)]

    def generate_until(
        self, requests: Sequence[GenerationRequest], tokenizer: PreTrainedTokenizerBase
    ) -> list[list[int]]:
        return list(self.call("generate_until", requests, tokenizer.name_or_path))

    def collect_route_counts(self) -> list[RouteCounts]:
        return list(self.call("collect_route_counts"))

    def get_memory_usage(self) -> list[MemoryUsage]:
        return self._memory_usage

    def call(self, method: str, *arguments: object) -> Any:
        """Call `method` of the server, and return its result. Raise `EngineError` if the server exits or times out."""
        with suppress(OSError):
            self.connection.sendall(json.dumps([method, *arguments]).encode() + b"\n")
            if self._wait_for_response() and (response := self.response_stream.readline()).endswith("\n"):
                return json.loads(response)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_TIMEOUT_SECONDS)  # so that its traceback is in the log
        raise self._build_error("stopped")

    def _call_with_logits(self, method: str, device: torch.device, *arguments: object) -> tuple[Tensor, Any]:
        """Call a `method` that saves logits. Return them as float32 on `device`, and the method's result."""
        logits_path = self.scratch_directory / "logits.safetensors"
        result = self.call(method, str(logits_path), *arguments)
        logits = load_file(logits_path)["logits"].to(device).float()
        logits_path.unlink()
        return logits, result

    def _wait_for_response(self) -> bool:
        """Return True once the socket is readable, or False if the process exits first."""
        timeout = float(os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_SECONDS))
        start_time = time.monotonic()
        while not select.select([self.connection], [], [], POLL_INTERVAL_SECONDS)[0]:
            self.poll_callback()
            if self.process.poll() is not None:  # its workers may still hold the socket open
                return False
            if time.monotonic() - start_time > timeout:
                raise self._build_error(f"gave no answer in {timeout:g} s ({TIMEOUT_VARIABLE} sets the timeout)")
        return True

    def _build_error(self, failure: str) -> EngineError:
        """Describe `failure` with the first Tessera error in the log, or else with the log's last lines."""
        log_lines = self.log_path.read_text(errors="replace").splitlines()
        tessera_errors = [line.partition(ERROR_CLASS_PREFIX)[2] for line in log_lines if ERROR_CLASS_PREFIX in line]
        excerpt = "\n".join(tessera_errors[:1] or log_lines[-LOG_TAIL_LINE_COUNT:])
        return EngineError(f"vLLM {failure}. Its log is {self.log_path}:\n{excerpt}")


@contextmanager
def start_server_process(
    module_name: str, target: Target, log_path: Path, poll_callback: Callable[[], None]
) -> Iterator[VllmEngine]:
    """Run the RPC server `module_name` in vLLM's interpreter for the duration of a `with` block. It loads no model.

    `engine.start_engine` documents the other parameters.
    """
    torch.cuda.empty_cache()
    with ExitStack() as cleanup:
        scratch_directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tessera-")))
        client_socket, server_socket = map(cleanup.enter_context, socket.socketpair())
        with log_path.open("wb") as log_file, server_socket:
            process = subprocess.Popen(
                [*get_python_command(), "-u", "-m", module_name, str(server_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=build_engine_environment(target),
                pass_fds=[server_socket.fileno()],
                start_new_session=True,
            )
        cleanup.callback(process.wait)
        # The watchdog kills the process group and removes the directory, even if this process is killed.
        cleanup_script = f'kill -{signal.SIGKILL} "-$0"; rm -rf "$1"'
        cleanup.enter_context(start_watchdog(cleanup_script, process.pid, scratch_directory))
        yield VllmEngine(process, client_socket, scratch_directory, log_path, poll_callback)


@contextmanager
def start_vllm(
    directory: Path,
    target: Target,
    max_sequence_length: int,
    log_path: Path,
    poll_callback: Callable[[], None],
    concurrency: int,
) -> Iterator[VllmEngine]:
    """Run vLLM in a subprocess for the duration of a `with` block. `engine.start_engine` documents the parameters."""
    with start_server_process("tessera.serving.vllm.process", target, log_path, poll_callback) as engine:
        engine.load_model(build_engine_options(directory.resolve(), target, max_sequence_length, concurrency))
        yield engine
