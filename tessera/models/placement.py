"""Map source tensors to the parameters of a weightless model, by Transformers' own conversion rules."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tessera.errors import InputError, summarize_error
from tessera.models.loading import load_config, select_auto_class

MIN_META_ELEMENT_COUNT = 2**28  # larger than any buffer


class TensorOrigin(NamedTuple):
    """A source tensor from which Transformers builds a parameter or a buffer.

    Attributes:
        tensor_name: The tensor's name in the source files.
        operations: The conversion rule's operations. Empty if the tensor is at most renamed.
        input_index: The index of the tensor's pattern among the rule's inputs.
        output_names: The parameters that the rule builds.
        output_index: The index of this parameter among them.
    """

    tensor_name: str
    operations: tuple[Any, ...] = ()
    input_index: int = 0
    output_names: tuple[str, ...] = ()
    output_index: int = 0


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Creates large blank tensors on the meta device.

    `init_empty_weights` first allocates each parameter on the CPU, which fails for DeepSeek-V3's 30 GB of experts.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros):
            meta_tensor = function(*args, **kwargs | {"device": "meta"})
            if meta_tensor.numel() >= MIN_META_ELEMENT_COUNT:
                return meta_tensor
        return function(*args, **kwargs)


def build_meta_model(directory: Path, prefer_wrapper: bool = False) -> PreTrainedModel:
    """Build the model in `directory` with its parameters on the meta device.

    Buffers are allocated, because the weight files do not hold them. `select_auto_class` documents
    `prefer_wrapper`.

    Raises:
        InputError: Transformers cannot build a language model from the config.
    """
    auto_class, config = select_auto_class(load_config(directory), prefer_wrapper)
    try:
        with init_empty_weights(include_buffers=False), _LargeTensorsOnMeta():
            model: PreTrainedModel = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # a model's constructor may raise any exception
        raise InputError(
            f"Transformers cannot build a {config.model_type} model from {directory}/config.json "
            f"({summarize_error(error)}). Correct the config, or install the package that the model needs."
        ) from error
    model.eval().requires_grad_(False)
    return model


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def find_language_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return `model`, or its first stage if it is a pipeline of several models that has no forward pass of its own."""
    submodels = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return next((submodel for submodel in submodels if type(submodel).forward is not nn.Module.forward), model)


def find_decoder_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the decoder layers of `model` by name: the members of the largest ModuleList outside its towers.

    A layer that has only cross-attention is treated as part of a tower, because text alone does not run it.
    """
    text_config_type = type(model.config.get_text_config())
    tower_modules = {
        module
        for submodel in model.modules()
        if isinstance(submodel, PreTrainedModel) and type(submodel.config.get_text_config()) is not text_config_type
        for module in submodel.modules()
    }
    decoder = find_language_model(model).get_decoder()
    if isinstance(decoder, nn.Linear):  # `get_decoder` goes by attribute name, and some heads are named `decoder`
        decoder = model
    module_lists = [
        module for module in decoder.modules() if isinstance(module, nn.ModuleList) and module not in tower_modules
    ]
    layers = max(module_lists, key=_count_parameters, default=nn.ModuleList())
    text_layers = {layer for layer in layers if hasattr(layer, "self_attn") or not hasattr(layer, "cross_attn")}
    return {name: module for name, module in model.named_modules() if module in text_layers}


def map_tensor_origins(model: PreTrainedModel, tensor_names: Iterable[str]) -> dict[str, list[TensorOrigin]]:
    """Map the name of each parameter or buffer of `model` to those of `tensor_names` that it is built from.

    The tensors of separately stored experts are listed in order of expert index.
    """
    rules = get_model_conversion_mapping(model)
    state_dict = model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    origins: dict[str, list[TensorOrigin]] = {}
    for tensor_name in sorted(tensor_names, key=cast(Any, dot_natural_key)):
        target, pattern = rename_source_key(tensor_name, renamings, converters, model.base_model_prefix, state_dict)
        if target not in state_dict:
            if tensor_name in state_dict:  # it already has the model's name
                origins.setdefault(tensor_name, []).append(TensorOrigin(tensor_name))
        elif pattern is None:
            origins.setdefault(target, []).append(TensorOrigin(tensor_name))
        else:
            converter = converter_by_pattern[pattern]
            input_index = converter.source_patterns.index(pattern)
            # If the converter splits the tensor, `target` names only its first output.
            output_names = tuple(
                target.replace(converter.target_patterns[0], name) for name in converter.target_patterns
            )
            for output_index, output_name in enumerate(output_names):
                origin = TensorOrigin(tensor_name, tuple(converter.operations), input_index, output_names, output_index)
                origins.setdefault(output_name, []).append(origin)
    return origins


def find_float32_tensors(directory: Path, tensor_names: Iterable[str], dtype: torch.dtype) -> set[str]:
    """Return the `tensor_names` that Transformers keeps in float32 when it loads `directory` as `dtype`."""
    model = build_meta_model(directory, prefer_wrapper=True)
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    return {
        origin.tensor_name
        for target, origins in map_tensor_origins(model, tensor_names).items()
        if any(re.search(pattern, target) for pattern in patterns)
        for origin in origins
    }


def find_loaded_names(directory: Path, tensor_names: Collection[str]) -> dict[str, set[str]]:
    """Map each of `tensor_names` that Transformers loads without conversion to its names in the model in `directory`.

    A tensor has two names if Transformers can load the decoder both with and without its multimodal wrapper.
    """
    loaded_names: dict[str, set[str]] = {}
    for prefer_wrapper in (False, True):
        for target, origins in map_tensor_origins(build_meta_model(directory, prefer_wrapper), tensor_names).items():
            for origin in origins:
                if not origin.operations:
                    loaded_names.setdefault(origin.tensor_name, set()).add(target)
    return loaded_names


def find_decoder_tensors(directory: Path, tensor_names: Iterable[str]) -> set[str]:
    """Return the `tensor_names` that hold parameters of the decoder layers of the model in `directory`."""
    model = build_meta_model(directory)
    parameter_names = {
        f"{layer_name}.{relative_name}"
        for layer_name, layer in find_decoder_layers(model).items()
        for relative_name, _ in layer.named_parameters()
    }
    return {
        origin.tensor_name
        for target, origins in map_tensor_origins(model, tensor_names).items()
        if target in parameter_names
        for origin in origins
    }
