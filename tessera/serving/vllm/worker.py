"""The `vllm` engine's extension of each vLLM worker: full-vocabulary logits, teacher forcing and route counts."""

from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from tessera.contracts.census import MemoryUsage, RouteCounts
from tessera.serving.telemetry import EXTERNAL_TELEMETRY, ModelTelemetry
from tessera.serving.vllm import patches
from tessera.serving.vllm.sharded_linear import list_coded_modules

LOGPROB_TOLERANCE = 1e-3  # in nats, between a log-probability from the recorded logits and the one that vLLM reports

# vLLM imports this module when it creates the worker, before it captures any CUDA graph.
patches.patch_cuda_graph_route_counts(list_coded_modules)


def _get_telemetry(model: Any) -> ModelTelemetry:
    telemetry: ModelTelemetry = getattr(model, "tessera_telemetry", EXTERNAL_TELEMETRY)
    return telemetry


class LogitsRecorder:
    """A replacement for a model's `compute_logits` that records each result.

    Args:
        model: vLLM's model.
        forced_tokens: [step_count][sequence_count]: the tokens that vLLM must sample, or None to leave it unaffected.

    Attributes:
        recorded_logits: The result of each call. It stays empty on ranks that do not sample.
        prefill_route_counts: With `forced_tokens`, the route counts up to the first call.
    """

    def __init__(self, model: Any, forced_tokens: list[list[int]] | None) -> None:
        self.model = model
        self.forced_tokens = forced_tokens
        self.step_count = 0
        self.recorded_logits: list[Tensor] = []
        self.prefill_route_counts: RouteCounts = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor | None:
        logits: Tensor | None = type(self.model).compute_logits(self.model, *args, **kwargs)
        self.step_count += 1
        if self.forced_tokens and self.step_count == 1:
            self.prefill_route_counts = _get_telemetry(self.model).collect_route_counts()
        if logits is None:  # on ranks that do not sample
            return None
        self.recorded_logits.append(logits.clone())
        if not self.forced_tokens:
            return logits
        tokens = torch.tensor(self.forced_tokens[self.step_count - 1], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)


class WorkerExtension:
    """A mixin for vLLM's worker class. `process.EngineServer` calls these methods by name on every rank.

    Each name contains `tessera`, because it must not collide with an attribute of the worker.
    """

    rank: int
    model_runner: Any

    def describe_tessera_checkpoint(self) -> tuple[str, MemoryUsage]:
        """Return the digest of the loaded checkpoint, and this rank's memory usage."""
        telemetry = _get_telemetry(self.model_runner.get_model())
        return telemetry.checkpoint_digest, telemetry.get_memory_usage()

    def collect_tessera_route_counts(self) -> RouteCounts:
        """Return this rank's route counts since the last collection, and reset them."""
        return _get_telemetry(self.model_runner.get_model()).collect_route_counts()

    def start_tessera_recording(self, forced_tokens: list[list[int]] | None) -> None:
        """Install a `LogitsRecorder` with `forced_tokens`. Either of the `save` methods removes it."""
        model = self.model_runner.get_model()
        patches.override_compute_logits(model, LogitsRecorder(model, forced_tokens))

    def save_tessera_prefill_logits(self, path: str, tokens: list[int], reported_logprobs: list[float]) -> None:
        """Stop recording, and on rank 0 save the logits of one request as [len(tokens), vocabulary_size].

        Args:
            path: The safetensors file to write.
            tokens: The request's prompt.
            reported_logprobs: The log-probability that vLLM reported for each token except the first.

        Raises:
            RuntimeError: The recorded logits disagree with `reported_logprobs`.
        """
        recorder: LogitsRecorder = patches.restore_compute_logits(self.model_runner.get_model())
        if self.rank != 0:
            return
        # vLLM samples from the last position before it computes the logits of the other positions.
        last_logits, *prompt_chunks = recorder.recorded_logits
        prompt_logits = torch.cat([*prompt_chunks, last_logits])[: len(tokens) - 1]
        logprobs = prompt_logits.float().log_softmax(-1)[range(len(prompt_logits)), tokens[1:]].cpu()
        if not torch.allclose(
            logprobs, torch.tensor(reported_logprobs), rtol=0, atol=LOGPROB_TOLERANCE, equal_nan=True
        ):
            raise RuntimeError(
                f"The recorded logits differ from vLLM's prompt_logprobs by more than {LOGPROB_TOLERANCE} nats."
            )
        save_file({"logits": torch.cat([prompt_logits, last_logits])}, path)

    def save_tessera_decode_logits(self, path: str) -> RouteCounts:
        """Stop recording, and on rank 0 save the decode steps' logits as [sequence_count, step_count, vocabulary_size].

        Args:
            path: The safetensors file to write.

        Returns:
            This rank's route counts in the prefill.
        """
        recorder: LogitsRecorder = patches.restore_compute_logits(self.model_runner.get_model())
        if self.rank == 0:
            save_file({"logits": torch.stack(recorder.recorded_logits[1:], 1)}, path)
        return recorder.prefill_route_counts
