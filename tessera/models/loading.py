"""Load a model's config, or the whole model for inference, without running code from its directory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from tessera.errors import InputError, summarize_error
from tessera.format.documents import read_json_object
from tessera.format.import_guard import list_loadable_configs, remove_import_guard
from tessera.models.quantized_source import QUANTIZATION_KEYS
from tessera.models.source import CONFIG_FILE, SourceModel
from tessera.models.weights import read_tensor

REDIRECTING_KEYS = {"configuration_files", "transformers_weights"}  # config keys that name other files to load
ADAPTER_CONFIG_FILE = "adapter_config.json"
# Transformers lists some decoders with an audio tower only as sequence-to-sequence models.
WRAPPER_AUTO_CLASSES: tuple[Any, ...] = (AutoModelForMultimodalLM, AutoModelForSeq2SeqLM)
WRAPPER_ONLY_TYPES = {"emu3"}  # Transformers has a text-only class for these, but cannot load their files into it


@contextmanager
def disable_progress_bar() -> Iterator[None]:
    """Hide Transformers' progress bars within the context."""
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


@contextmanager
def _disable_load_report() -> Iterator[None]:
    """Hide Transformers' warnings within the context. They would list each tensor of a tower that is not loaded."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def build_missing_tensor_error(directory: Path, parameter_name: str) -> InputError:
    """Return the error for a model in `directory` whose files do not provide `parameter_name`."""
    return InputError(f"{directory} has no tensor of the right shape for {parameter_name}. Check its files and config.")


def load_config(directory: Path) -> PreTrainedConfig:
    """Load the config of the model in `directory`.

    Raises:
        InputError: The config is invalid, needs custom code, or would make Transformers load files that Tessera has
            not validated.
    """
    config_path = directory / CONFIG_FILE
    loadable_configs = list_loadable_configs(remove_import_guard(read_json_object(config_path)))
    if keys := REDIRECTING_KEYS & {key for entries in loadable_configs for key in entries}:
        raise InputError(f"{config_path} sets {min(keys)}, which names other files to load. Remove that key.")
    if (directory / ADAPTER_CONFIG_FILE).exists():
        raise InputError(
            f"{directory} has an {ADAPTER_CONFIG_FILE}. Merge the adapter into the weights, or move its files away."
        )
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # a config class may raise any exception
        raise InputError(
            f"Transformers cannot read {config_path} ({summarize_error(error.__context__ or error)}). "
            "Correct it, or give a model that Transformers supports without custom code."
        ) from error
    # These two settings can name a kernel that Transformers would download from the hub.
    config._attn_implementation = None
    config._experts_implementation = None
    return config


def select_auto_class(config: PreTrainedConfig, prefer_wrapper: bool = False) -> tuple[Any, PreTrainedConfig]:
    """Return the auto class that builds a model from tokens to logits, and the part of `config` to build it from.

    Args:
        config: The config of a decoder, or of a multimodal wrapper around one.
        prefer_wrapper: Whether to include the towers even if Transformers can build the decoder without them.

    Raises:
        InputError: The model is not a decoder, with or without a wrapper.
    """
    wrapper_classes = () if getattr(config, "is_encoder_decoder", False) else WRAPPER_AUTO_CLASSES
    prefer_wrapper |= config.model_type in WRAPPER_ONLY_TYPES
    candidates = (
        (*wrapper_classes, AutoModelForCausalLM) if prefer_wrapper else (AutoModelForCausalLM, *wrapper_classes)
    )
    auto_class = next((candidate for candidate in candidates if type(config) in candidate._model_mapping), None)
    if auto_class is None:
        raise InputError(
            f"A {config.model_type} model is neither a causal language model nor a multimodal wrapper around one. "
            "Give a decoder-only model."
        )
    model_class: Any = auto_class._model_mapping[type(config)]
    if model_class.forward is nn.Module.forward:
        # A pipeline of several models, such as a language model and a speech synthesizer, has no forward pass.
        for stage_config in (getattr(config, name, None) for name in config.sub_configs):
            if stage_config is not None and stage_config.get_text_config() is config.get_text_config():
                if hasattr(config, "quantization_config"):
                    stage_config.quantization_config = config.quantization_config
                return select_auto_class(stage_config, prefer_wrapper)
    return auto_class, config


def load_model(
    directory: Path,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    config: PreTrainedConfig | None = None,
    state_dict: Mapping[str, Any] | None = None,
) -> PreTrainedModel:
    """Load a whole model in evaluation mode, without gradients.

    Args:
        directory: The model's directory.
        device: The device of the weights.
        dtype: The dtype of the weights.
        config: Replaces the config in `directory`.
        state_dict: Replaces the weight files in `directory`.

    Raises:
        InputError: A weight is missing or has the wrong shape.
    """
    model_class, config = select_auto_class(config or load_config(directory))
    if state_dict is not None:  # an auto class requires a directory
        model_class = model_class._model_mapping[type(config)]
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
    with disable_progress_bar(), _disable_load_report():
        result: tuple[PreTrainedModel, dict[str, Any]] = model_class.from_pretrained(
            directory if state_dict is None else None,
            config=config,
            state_dict=state_dict,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, loading_info = result
    mismatched_names = [name for name, *_ in loading_info["mismatched_keys"]]
    if unloaded_names := [*loading_info["missing_keys"], *mismatched_names]:
        raise build_missing_tensor_error(directory, min(unloaded_names))
    model.eval().requires_grad_(False)
    model.generation_config = GenerationConfig(do_sample=False, use_cache=True)  # no penalties, and no early stop
    return model


@dataclass(frozen=True)
class _LazyTensor:
    """A source tensor that is read when it is indexed, as Transformers indexes the slices of a safetensors file."""

    source: SourceModel
    name: str
    device: torch.device
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        # Transformers casts the result, except for the tensors that it keeps in float32.
        dtype = torch.float32 if self.source.specs[self.name].dtype == "F32" else self.dtype
        return read_tensor(self.source, self.name, self.device, dtype=dtype)[index]


def _remove_quantization_settings(config: PreTrainedConfig) -> PreTrainedConfig:
    """Delete the quantization settings of `config` and of its sub-configs in place, and return `config`."""
    for key in QUANTIZATION_KEYS:
        vars(config).pop(key, None)
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            _remove_quantization_settings(value)
    return config


def load_source_model(source: SourceModel, device: torch.device, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Load all of `source` as `load_model` does, but with Tessera's own dequantization of FP8 and MXFP4 tensors.

    Transformers' dequantization is wrong where the last block of a tensor is partial.
    """
    config = _remove_quantization_settings(load_config(source.directory))
    state_dict = {name: _LazyTensor(source, name, device, dtype) for name in source.specs}
    return load_model(source.directory, device, dtype, config, state_dict)


def compute_logits(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Run `model` on int64 [batch_size, length] `tokens`, and return [batch_size, length, vocabulary_size] logits."""
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits
    return logits
