"""Every modification of vLLM's internals. Review this module first when adding support for a vLLM release.

Each function names the internal that it replaces, and the reason. Importing this module applies no patch and imports
no vLLM module: each function imports its own target, so that no process loads a part of vLLM before it needs it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from tessera.kernels.linear import CodedModule
    from tessera.serving.telemetry import ModelTelemetry

# Patches that the plugin applies, in any vLLM worker that loads a Tessera checkpoint.


@cache
def patch_default_loader(try_load_weights: Callable[[nn.Module, Any], bool]) -> None:
    """Wrap `DefaultModelLoader.load_weights`, once for each process.

    A quantization method has no hook into weight loading, and a custom load format would require `--load-format`.

    Args:
        try_load_weights: Receives the model and its `ModelConfig`. If it returns False, vLLM's own method runs.
    """
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    original_load_weights = DefaultModelLoader.load_weights

    def load_weights(loader: Any, model: nn.Module, model_config: Any) -> None:
        if not try_load_weights(model, model_config):
            original_load_weights(loader, model, model_config)

    DefaultModelLoader.load_weights = load_weights


def extend_compile_cache_key(vllm_config: Any, factors: list[str]) -> None:
    """Add `factors` to `VllmConfig.additional_config`, which is part of the key of vLLM's cache of compiled graphs.

    vLLM's own key has the model's path and config. It lacks the plugin's code that decides which layers are installed,
    and vLLM runs a cached graph without guards.
    """
    vllm_config.additional_config["tessera"] = factors


@contextmanager
def suspend_config_overrides() -> Iterator[None]:
    """Make `AutoConfig` return Transformers' own classes within a `with` block.

    vLLM registers its own class for some model types, such as Qwen3.5, from which Transformers cannot build a model.
    """
    from transformers import CONFIG_MAPPING

    overrides = CONFIG_MAPPING._extra_content
    CONFIG_MAPPING._extra_content = {}
    try:
        yield
    finally:
        CONFIG_MAPPING._extra_content = overrides


def replace_with_empty_parameter(layer: nn.Module, parameter_name: str, device: torch.device) -> None:
    """Replace a `meta` weight of a linear or expert `layer` with a parameter of zero elements on `device`.

    Encoded units supersede the weight, but vLLM still expects the parameter to exist.
    """
    empty_tensor = torch.empty(0, dtype=layer.get_parameter(parameter_name).dtype, device=device)
    layer.register_parameter(parameter_name, nn.Parameter(empty_tensor, requires_grad=False))


def release_head_weight(weight: Tensor) -> None:
    """Replace the data of `ParallelLMHead.weight` with an empty tensor.

    vLLM allocates that weight in full, even if an encoded head supersedes it. The parameter object is unchanged, so
    every layer that shares it releases the memory.
    """
    weight.data = weight.new_empty(0)


def install_encoded_linear(
    layer: Any, method: object, shards: Sequence[nn.Module], output_order: Tensor | None, padding_row_count: int
) -> None:
    """Replace `quant_method` of a linear layer or head, and add the attributes that the new method reads.

    vLLM assigns a layer's method when it constructs the layer, before tracing shows whether the layer is encoded.

    Args:
        layer: A `LinearBase` or `VocabParallelEmbedding`.
        method: An `EncodedLinearMethod`.
        shards: The `ShardedLinear` modules whose outputs are concatenated.
        output_order: The index in that concatenation of each of the layer's outputs, or None to use it as it is.
        padding_row_count: The number of zero outputs to append, where vLLM pads the weight.
    """
    layer.tessera_shards = nn.ModuleList(shards)
    layer.tessera_output_order = output_order
    layer.tessera_padding_row_count = padding_row_count
    layer.quant_method = method
    # On Hopper and Blackwell, DeepSeek V3's fused projection would bypass the method and multiply by `weight`.
    if hasattr(layer, "_use_min_latency_gemm"):
        layer._use_min_latency_gemm = False


def install_encoded_experts(layer: Any, experts: nn.Module) -> None:
    """Add `experts` to a `RoutedExperts` layer, in place of its `w13_weight` and `w2_weight`.

    `EncodedExpertsMethod` calls the module instead of vLLM's fused MoE kernel, which cannot read encoded weights.
    """
    layer.tessera_shards = experts


@cache
def register_lora_layers(layer_classes: tuple[type, ...]) -> None:
    """Prepend `layer_classes` to `_all_lora_classes`, in which vLLM looks for each layer's LoRA wrapper."""
    from vllm.lora import utils

    utils._all_lora_classes = (*layer_classes, *utils._all_lora_classes)


def restore_unquantized_linear(layer: Any, weight: Tensor) -> None:
    """Replace `weight` and `quant_method` of a `LinearBase` with those that it would have without the plugin.

    Every linear layer starts with the plugin's method and a `meta` weight, including those that are not encoded.
    """
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.quant_method = UnquantizedLinearMethod()


def register_fusion_pass(vllm_config: Any) -> None:
    """Add the pass that fuses the ops of `install_fused_ops` to `vllm_config`, unless the user has set a pass there.

    vLLM copies these options when it has constructed the model, before it loads the weights. This requires Triton.
    """
    from vllm.compilation.passes.inductor_pass import CallableInductorPass

    from tessera.serving.vllm.fusion.graph_pass import fuse_chains

    inductor_options = vllm_config.compilation_config.inductor_compile_config
    inductor_options.setdefault("post_grad_custom_post_pass", CallableInductorPass(fuse_chains))


def install_fused_ops(model: nn.Module, hidden_size: int, device: torch.device) -> None:
    """Replace the class of each `SiluAndMul` and each `RMSNorm` of `hidden_size`, if `device` uses the Hopper kernels.

    The kernels of the subclasses overlap with the adjacent matmuls. Models read the attributes of these layers, so each
    layer remains the same object. This function requires Triton.
    """
    from tessera.kernels.cuda.device import get_device_properties
    from tessera.serving.vllm.fusion.layers import select_overlapped_class

    if not get_device_properties(device).use_hopper_kernels:
        return
    for layer in model.modules():
        if overlapped_class := select_overlapped_class(layer, hidden_size):
            layer.__class__ = overlapped_class


def attach_telemetry(model: nn.Module, telemetry: "ModelTelemetry") -> None:
    """Add the attribute `tessera_telemetry` to vLLM's `model`, the one object that the loader and the worker share."""
    vars(model)["tessera_telemetry"] = telemetry


# Patches that only the `vllm` engine applies, to measure evidence.


def patch_distributed_rendezvous(rendezvous_path: Path) -> None:
    """Replace `get_distributed_init_method` in vLLM's executors, so that ranks rendezvous at `rendezvous_path`.

    Older vLLM releases rendezvous on a TCP port that listens on every network interface.
    """
    from vllm.v1.executor import multiproc_executor, uniproc_executor

    for executor in (multiproc_executor, uniproc_executor):
        executor.get_distributed_init_method = lambda *_: rendezvous_path.as_uri()


def patch_kv_cache_size() -> None:
    """Wrap `Executor.determine_available_memory`, to add one cache page for each layer and sequence.

    In a hybrid model a page holds a sequence's whole recurrent state, and attention pages are enlarged to that size.
    Only vLLM knows the size, so the client cannot include it in `kv_cache_memory_bytes`.
    """
    from vllm.v1.executor.abstract import Executor

    original_determine_available_memory = Executor.determine_available_memory

    def determine_available_memory(executor: Any) -> list[int]:
        available_bytes = original_determine_available_memory(executor)
        if hasattr(executor, "get_kv_cache_specs"):
            specs = list(executor.get_kv_cache_specs()[0].values())
        else:  # vLLM 0.36
            specs = [config.spec for config in executor.get_kv_cache_layer_configs()[0].values()]
        # vLLM reserves one page, and pads the layers of each kind to groups of one size, which adds at most a third.
        page_count = (executor.scheduler_config.max_num_seqs + 1) * len(specs) * 4 // 3
        state_bytes = page_count * max(spec.page_size_bytes for spec in specs)
        return [rank_bytes + state_bytes for rank_bytes in available_bytes]

    Executor.determine_available_memory = determine_available_memory


def patch_cuda_graph_route_counts(list_modules: Callable[[], Iterable["CodedModule"]]) -> None:
    """Wrap `capture_begin`, `capture_end` and `replay` of `torch.cuda.CUDAGraph`, which vLLM's graphs use.

    A module counts its routes in Python, which runs when a graph is captured but not when it is replayed. The wrappers
    withhold the counts of a capture, and add them at each replay. Call this once, before any graph is captured.

    Args:
        list_modules: Returns the encoded modules that exist when a capture begins.
    """
    graph_class: Any = torch.cuda.CUDAGraph
    original_capture_begin = graph_class.capture_begin
    original_capture_end = graph_class.capture_end
    original_replay = graph_class.replay

    def begin_capture(graph: Any, *args: Any, **kwargs: Any) -> None:
        graph.saved_route_counts = [(module, module.routes) for module in list_modules()]
        for module, _ in graph.saved_route_counts:
            module.routes = Counter()
        original_capture_begin(graph, *args, **kwargs)

    def finish_capture(graph: Any) -> None:
        original_capture_end(graph)
        saved_route_counts = vars(graph).pop("saved_route_counts")
        graph.captured_route_counts = [(module, module.routes) for module, _ in saved_route_counts if module.routes]
        for module, route_counts in saved_route_counts:
            module.routes = route_counts

    def replay_and_count(graph: Any) -> None:
        original_replay(graph)
        for module, route_counts in graph.captured_route_counts:
            module.routes.update(route_counts)

    graph_class.capture_begin = begin_capture
    graph_class.capture_end = finish_capture
    graph_class.replay = replay_and_count


def override_compute_logits(model: nn.Module, replacement: Callable[..., Tensor | None]) -> None:
    """Shadow the `compute_logits` method of `model` with `replacement`, which can record and alter the logits.

    vLLM's own `prompt_logprobs=-1` takes minutes to return what this records in a fraction of a second.
    """
    vars(model)["compute_logits"] = replacement


def restore_compute_logits(model: nn.Module) -> Any:
    """Undo `override_compute_logits` on `model`, and return the replacement."""
    return vars(model).pop("compute_logits")
