"""Detect vLLM settings that may change the outputs, and that evidence does not cover. This module imports no vLLM."""

import os
import re
from collections.abc import Sequence
from typing import Any

from tessera.contracts.attested import UNATTESTED_VARIABLE

# An allowlist, since vLLM adds options in each release, accepts abbreviations, and reads more from a --config file.
COVERED_OPTION_PATTERN = re.compile(
    r"""--(no-)?(
        host | port | uds | root-path | api-key | https | (enable-)?ssl-[a-z-]+ | served-model-name | help
        | allowed-(origins|methods|headers) | allow-credentials | disable-fastapi-docs | enable-offline-docs
        | (uvicorn-)?log-level | log-config-file | log-error-stack | max-log-len | otlp-traces-endpoint
        | (enable|disable)-(uvicorn-)?(access-)?log(-[a-z-]+)? | enable-request-id-headers | enable-[a-z-]+-metrics
        | enable-(server-load-tracking|force-include-usage|prompt-tokens-details|tokenizer-info-endpoint)
        | max-model-len | max-num-[a-z-]+ | (gpu|device)-memory-utilization | kv-cache-memory-bytes | block-size
        | enable-(prefix-caching|chunked-prefill) | async-scheduling | scheduling-policy | stream-interval
        | api-server-count | shutdown-timeout | seed | max-logprobs | return-tokens-as-token-ids
        | enable-auto-tool-choice | tool-call-parser | reasoning-parser | language-model-only | limit-mm-per-prompt
    )""",
    re.VERBOSE,
)


def find_uncovered_options(arguments: Sequence[str]) -> list[str]:
    """Return the options among `arguments`, the command line of `vllm serve`, that may change the model's outputs."""
    names = (match[0] for argument in arguments if (match := re.match(r"--?[A-Za-z][\w-]*", argument)))
    return [name for name in names if not COVERED_OPTION_PATTERN.fullmatch(name.replace("_", "-"))]


def find_uncovered_settings(config: Any, dtype: str, expert_parallel: bool) -> list[str]:
    """Describe each setting of a vLLM engine that differs from those with which evidence is measured.

    Args:
        config: The engine's `VllmConfig`.
        dtype: The activation dtype of evidence on this device, such as `bfloat16`.
        expert_parallel: Whether the checkpoint is sharded for expert parallelism, which its evidence then uses.

    Returns:
        A phrase for each such setting, or, if there are none, the uncovered options that `tessera serve` reported.
    """
    model = config.model_config
    parallel = config.parallel_config
    settings = {
        f"a --dtype other than {dtype}": str(model.dtype) != f"torch.{dtype}",
        "a quantized KV cache": config.cache_config.cache_dtype != "auto",
        "expert parallelism": parallel.enable_expert_parallel and not expert_parallel,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "--hf-overrides": model.hf_overrides,
        "another config": model.hf_config_path not in (None, model.model),
        "another tokenizer": model.tokenizer != model.model,
        "another model implementation": model.model_impl != "auto",
        "logits processors": model.logits_processors,
        "--override-generation-config": model.override_generation_config,
        "a LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
    }
    uncovered_settings = [description for description, is_set in settings.items() if is_set]
    return uncovered_settings or os.environ.get(UNATTESTED_VARIABLE, "").split()
