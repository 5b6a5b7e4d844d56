"""Load a checkpoint into a vLLM worker: verify it, check that it is servable, install it, and log its attestation."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import snapshot_download
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.attested import describe_attestation
from tessera.contracts.runtime import Target, get_default_mode, validate_servable
from tessera.errors import CheckError
from tessera.format.inventory import EXPERT
from tessera.kernels.linear import Mode
from tessera.serving.identity import build_scope, build_serving_scope, select_vllm_dtype
from tessera.serving.local_identity import digest_serving_code
from tessera.serving.telemetry import ModelTelemetry
from tessera.serving.vllm import patches
from tessera.serving.vllm.experts.method import EncodedExpertsMethod
from tessera.serving.vllm.layer_replacement import LayerReplacer
from tessera.serving.vllm.methods import EncodedLinearMethod
from tessera.serving.vllm.settings import find_uncovered_settings
from tessera.serving.vllm.tracing import LoadTracer

logger = init_logger("vllm.tessera")


def _extract_layer_indices(module_name: str) -> tuple[str, ...]:
    """Return the numbers in `module_name`: the only part of an experts' name on which vLLM and Transformers agree."""
    return tuple(re.findall(r"\b\d+\b", module_name))


def _resolve_checkpoint_directory(vllm_config: Any) -> Path:
    """Return the directory of the model that `vllm_config` names, which is downloaded if it is a hub repository."""
    model_config = vllm_config.model_config
    if (directory := Path(model_config.model)).is_dir():
        return directory
    cache_directory = vllm_config.load_config.download_dir
    return Path(snapshot_download(model_config.model, revision=model_config.revision, cache_dir=cache_directory))


class CheckpointLoader:
    """Loads one checkpoint into this worker. It is created when vLLM constructs the model's first layer.

    Args:
        vllm_config: The `VllmConfig` of the model.

    Attributes:
        is_loaded: Whether `load_weights` has run. Layers that vLLM constructs after that belong to a draft head.

    Raises:
        CheckError: The checkpoint is corrupt, or the runtime contract does not allow serving it here.
    """

    def __init__(self, vllm_config: Any) -> None:
        self.vllm_config = vllm_config
        self.is_loaded = False
        rank_count = vllm_config.parallel_config.tensor_parallel_size
        directory = _resolve_checkpoint_directory(vllm_config)
        self.checkpoint = Checkpoint(directory, (get_tensor_model_parallel_rank(), rank_count))
        compilation_config = vllm_config.compilation_config  # some models use CUDA graphs without torch.compile
        self.target = Target(
            engine="vllm",
            mode=get_default_mode(),
            device=vllm_config.device_config.device.type,
            compiled=bool(compilation_config.mode or compilation_config.cudagraph_mode),
            ranks=rank_count,
        )
        validate_servable(self.checkpoint.manifest.rungs, self.target)
        patches.extend_compile_cache_key(vllm_config, [self.checkpoint.digest, digest_serving_code()])
        # In eager mode the fused ops' launch overhead exceeds their gain. On several ranks, vLLM fuses each norm with
        # its own all-reduce.
        self._uses_fused_ops = self.target.device == "cuda" and self.target.compiled and rank_count == 1
        if self._uses_fused_ops:
            patches.register_fusion_pass(vllm_config)
        matrices = self.checkpoint.manifest.matrices.values()
        self._expert_layers = {_extract_layer_indices(matrix.module) for matrix in matrices if matrix.role == EXPERT}

    def has_encoded_experts(self, layer_name: str) -> bool:
        """Return whether the checkpoint encodes the experts of the layer that vLLM calls `layer_name`."""
        return _extract_layer_indices(layer_name) in self._expert_layers

    def _trace_loading(self, model: Any, optional_parameters: Collection[nn.Parameter] = ()) -> LayerReplacer:
        """Run `model.load_weights`, and check that it fills every parameter except `optional_parameters`."""
        with LoadTracer(self.checkpoint, self.vllm_config.model_config.dtype) as tracer:
            loaded_names = model.load_weights(tracer.iter_source_tensors()) or ()
        for name, parameter in model.named_parameters():
            is_filled = name in loaded_names or tracer.is_filled(parameter)
            if parameter.numel() and not is_filled and parameter not in optional_parameters:
                raise CheckError(f"The checkpoint does not fill {name}.")
        device = torch.empty(0, device=self.target.device).device  # with the index of this rank's GPU
        return LayerReplacer(self.checkpoint, tracer, cast(Mode, self.target.mode), device)

    def load_draft_head(self, model: Any) -> None:
        """Load the MTP layers that the checkpoint stores unencoded into `model`, vLLM's drafter.

        Raises:
            CheckError: The checkpoint lacks a parameter of those layers.
        """
        # vLLM replaces the drafter's embedding and head with those of the served model.
        shared_weights = {layer.weight for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)}
        self._trace_loading(model, shared_weights).replace_layers(model)

    def load_weights(self, model: Any) -> None:
        """Load the checkpoint into vLLM's `model`, and log whether it is attested in this scope.

        Raises:
            CheckError: The model's parameters and the checkpoint's tensors do not correspond.
        """
        replacer = self._trace_loading(model)
        self._validate_all_used(replacer.tracer.used_names)
        replacer.replace_layers(model)
        if replacer.has_unfilled_rows:
            self._validate_complete()
        self.is_loaded = True
        if self._expert_layers and self.vllm_config.lora_config:
            from tessera.serving.vllm.experts.lora import LORA_LAYER_CLASSES

            patches.register_lora_layers(LORA_LAYER_CLASSES)
        if self._uses_fused_ops:
            patches.install_fused_ops(model, self.vllm_config.model_config.get_hidden_size(), replacer.device)
        telemetry = ModelTelemetry(self.checkpoint.digest, replacer.linears, replacer.dequantized_bytes)
        patches.attach_telemetry(model, telemetry)

        held_bytes = sum(sizes["held"] for sizes in telemetry.get_memory_usage().values())
        if names := list(replacer.dequantized_bytes):
            logger.info(
                "%d modules, such as %s, are dequantized because vLLM reads their weights.", len(names), names[0]
            )
        logger.info("Tessera checkpoint %s: %s, in %d bytes.", self.checkpoint.digest, self.target.mode, held_bytes)
        logger.info("%s", self._describe_attestation())

    @patches.suspend_config_overrides()
    def _validate_all_used(self, used_names: set[str]) -> None:
        """Check that `used_names` has every unit and decoder tensor, except those that may belong to other ranks."""
        parallel_config = self.vllm_config.parallel_config
        if parallel_config.pipeline_parallel_size > 1:
            return
        is_expert_parallel = parallel_config.enable_expert_parallel
        unused_names = [
            name
            for name, matrix in self.checkpoint.manifest.matrices.items()
            if name not in used_names and not (is_expert_parallel and matrix.role == EXPERT)
        ]
        unused_tensor_names = [
            name
            for name in self.checkpoint.kept_tensor_names
            if name not in used_names and not (is_expert_parallel and "experts" in name)
        ]
        if unused_tensor_names:
            from tessera.models.placement import find_decoder_tensors

            # A source may also store tensors that no decoder layer needs, such as attention masks or a draft head.
            unused_names += sorted(find_decoder_tensors(self.checkpoint.directory, unused_tensor_names))
        if unused_names:
            raise CheckError(f"vLLM's model has no parameter for the checkpoint's {unused_names[0]}.")

    @patches.suspend_config_overrides()
    def _validate_complete(self) -> None:
        """Check that the checkpoint has every tensor of Transformers' model, so that unfilled rows are only padding."""
        from tessera.models.placement import build_meta_model
        from tessera.models.structure import find_matrices

        find_matrices(build_meta_model(self.checkpoint.directory), self.checkpoint.inventory.tensors)

    def _describe_attestation(self) -> str:
        manifest = self.checkpoint.manifest
        dtype = select_vllm_dtype(self.target.device, self.checkpoint.config)
        if uncovered_settings := find_uncovered_settings(self.vllm_config, dtype, manifest.expert_parallel):
            reason = f"no evidence is taken with {' or '.join(uncovered_settings)}"
            return f"Checkpoint {self.checkpoint.digest[:12]} is NOT attested: {reason}."
        scope = build_scope(manifest, build_serving_scope(self.target, in_engine_process=True))
        return describe_attestation(self.checkpoint.digest, manifest.rungs, scope.to_dict())


# By model name. vLLM constructs and loads one model at a time: the served one, and then any drafter.
_ACTIVE_LOADERS: dict[str, CheckpointLoader] = {}


def _has_draft_head(vllm_config: Any) -> bool:
    """Return whether vLLM will construct a drafter, such as MTP layers or EAGLE, under the served model's config."""
    config = vllm_config.speculative_config
    return (
        bool(config) and config.method != "draft_model" and config.draft_model_config is not config.target_model_config
    )


def _try_load_weights(model: nn.Module, model_config: Any) -> bool:
    """Load the weights of `model` if they are in a Tessera checkpoint, and return whether they are."""
    loader = _ACTIVE_LOADERS.get(model_config.model)
    _ACTIVE_LOADERS.clear()
    if loader is None:
        return False
    if loader.is_loaded:
        loader.load_draft_head(model)
        return True
    loader.load_weights(model)
    if _has_draft_head(loader.vllm_config):
        _ACTIVE_LOADERS[model_config.model] = loader
    return True


def select_quant_method(layer: nn.Module, layer_name: str) -> object | None:
    """Choose the `quant_method` of a layer under construction. The first call for a model opens its checkpoint.

    Args:
        layer: Any vLLM layer that supports quantization.
        layer_name: The layer's full name in vLLM's model.

    Returns:
        The plugin's method, or None if vLLM should use its unquantized one.
    """
    patches.patch_default_loader(_try_load_weights)
    vllm_config = get_current_vllm_config()
    model_name = vllm_config.model_config.model
    if model_name not in _ACTIVE_LOADERS:
        _ACTIVE_LOADERS[model_name] = CheckpointLoader(vllm_config)
    loader = _ACTIVE_LOADERS[model_name]
    if isinstance(layer, LinearBase):
        return UnquantizedLinearMethod() if loader.is_loaded else EncodedLinearMethod()
    if isinstance(layer, RoutedExperts) and not loader.is_loaded and loader.has_encoded_experts(layer_name):
        return EncodedExpertsMethod(layer.moe_config)
    return None
