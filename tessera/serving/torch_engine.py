"""The `torch` engine, which serves a checkpoint with Transformers in the calling process."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.quantizers.auto import AutoHfQuantizer

from tessera.checkpoint.external import is_tessera_checkpoint, read_quantization_config
from tessera.contracts.census import MemoryUsage, RouteCounts
from tessera.contracts.runtime import Target
from tessera.errors import InputError, summarize_error
from tessera.models.loading import compute_logits, load_config, load_model, load_source_model
from tessera.models.precision import use_fused_attention
from tessera.models.sampling.sampler import generate_greedy, generate_tokens
from tessera.models.source import SourceModel
from tessera.serving import torch_tasks
from tessera.serving.quantizer import TesseraQuantizer
from tessera.serving.task_requests import ContinuationScore, GenerationRequest, ScoringRequest
from tessera.serving.telemetry import EXTERNAL_TELEMETRY

# Transformers would download kernels for these, and its own dequantization is wrong where a last block is partial.
DEQUANTIZED_METHODS = ("fp8", "mxfp4")


def _load_external_model(directory: Path, device: torch.device) -> PreTrainedModel:
    config = load_config(directory)
    if not (settings := read_quantization_config(directory)):
        return load_model(directory, device, config=config)
    if settings.get("quant_method") in DEQUANTIZED_METHODS:
        return load_source_model(SourceModel(str(directory)), device)
    # For a method that it does not know, Transformers only warns, and loads the weights without their scales.
    is_in_config = any(hasattr(section, "quantization_config") for section in (config, config.get_text_config()))
    if not (is_in_config and "quant_method" in settings and AutoHfQuantizer.supports_quant_method(settings)):
        raise InputError(f"Transformers does not support the quantization of {directory}. Use --engine vllm.")
    try:
        with redirect_stderr(io.StringIO()):  # compressed-tensors has progress bars, also in its first forward pass
            model = load_model(directory, device, config=config)
            compute_logits(model, torch.zeros(1, 1, dtype=torch.long, device=device))
    except (ImportError, ValueError, NotImplementedError) as error:  # what Transformers' quantizers raise
        remedy = "Install what it needs for this format, or use --engine vllm."
        raise InputError(f"Transformers cannot load {directory} ({summarize_error(error)}). {remedy}") from error
    return model


class TorchEngine:
    """A single-rank implementation of `Engine`, which documents the methods.

    Args:
        directory: The checkpoint to load.
        target: Gives the serving mode and the device.
        concurrency: The batch size of `generate_until`.
    """

    def __init__(self, directory: Path, target: Target, concurrency: int = 1) -> None:
        device = torch.device(target.device)
        if is_tessera_checkpoint(directory):
            config = load_config(directory)
            config.quantization_config["mode"] = target.mode
            self.model = load_model(directory, device, config=config)
            self.telemetry = cast(TesseraQuantizer, self.model.hf_quantizer).telemetry
        else:
            self.model = _load_external_model(directory, device)
            self.telemetry = EXTERNAL_TELEMETRY
        self._concurrency = concurrency
        self.digest = self.telemetry.checkpoint_digest

    def compute_logits(self, tokens: Tensor) -> Tensor:
        with use_fused_attention(tokens.device):
            return compute_logits(self.model, tokens)

    @torch.inference_mode()
    def decode_teacher_forced(self, tokens: Tensor, prefill_length: int) -> tuple[Tensor, list[RouteCounts]]:
        length = tokens.shape[1]
        step_logits: list[Tensor] = []  # the prefill's last position, then each decode step
        prefill_route_counts: list[RouteCounts] = []

        def select_forced_tokens(logits: Tensor) -> Tensor:
            if not step_logits:
                prefill_route_counts.extend(self.collect_route_counts())
            position = prefill_length + len(step_logits)
            step_logits.append(logits)
            return tokens[:, position % length]  # wraps on the last step, whose token is never fed to the model

        with use_fused_attention(tokens.device):
            generate_tokens(self.model, tokens[:, :prefill_length], length - prefill_length + 1, select_forced_tokens)
        return torch.stack(step_logits[1:], 1), prefill_route_counts

    def generate_greedy(self, prompt: list[int], token_count: int) -> list[int]:
        return generate_greedy(self.model, prompt, token_count)

    def score_continuations(self, requests: Sequence[ScoringRequest]) -> list[ContinuationScore]:
        with use_fused_attention(self.model.device):
            return torch_tasks.score_continuations(self.model, requests)

    def generate_until(
        self, requests: Sequence[GenerationRequest], tokenizer: PreTrainedTokenizerBase
    ) -> list[list[int]]:
        with use_fused_attention(self.model.device):
            return torch_tasks.generate_until(self.model, requests, tokenizer, self._concurrency)

    def collect_route_counts(self) -> list[RouteCounts]:
        return [self.telemetry.collect_route_counts()]

    def get_memory_usage(self) -> list[MemoryUsage]:
        return [self.telemetry.get_memory_usage()]
