"""The Transformers quantizer, which loads each encoded module as a `CodedLinear` or `CodedExperts`."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import align_module_device
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.integrations.accelerate import expand_device_map
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tessera.checkpoint.decode import compute_priced_bytes, load_quantized_weight
from tessera.checkpoint.reader import ENCODED_TENSOR_PATTERN, Checkpoint
from tessera.contracts.runtime import get_default_mode
from tessera.errors import FormatError, InputError
from tessera.format.import_guard import GUARD_KEY, GUARD_VALUE
from tessera.format.inventory import EMBEDDING, EXPERT, HEAD, TIED, Matrix, group_by_launch
from tessera.kernels.linear import Mode
from tessera.kernels.weights import dequantize_weight
from tessera.models.experts import is_stacked_experts, normalize_experts
from tessera.models.placement import find_language_model
from tessera.models.structure import find_matrices
from tessera.serving.experts import ServedExperts
from tessera.serving.movable import ModuleSource, MovableExperts, MovableLinear, UnitReader
from tessera.serving.telemetry import LinearTelemetry, ModelTelemetry

RESERVATION_NAME = "reserved_bytes"


@register_quantization_config("tessera")
class TesseraConfig(QuantizationConfigMixin):
    """The `quantization_config` of config.json, and the serving mode.

    Args:
        mode: `streamed` or `resident`. The default is TESSERA_SERVE_MODE, or else `streamed`.
        **stored: The keys of `quantization_config`.
    """

    def __init__(self, mode: str | None = None, **stored: Any) -> None:
        self.__dict__.update(stored, quant_method="tessera")
        self.mode = mode or get_default_mode()


class _PlaceholderModule(nn.Module):
    """Replaces an encoded module, and receives its bias, while Transformers loads the unencoded tensors."""

    def __init__(self, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.bias = bias
        self.weight = torch.empty(0, 0)  # some models initialize their projections by name


def _get_source_region(matrix: Matrix) -> tuple[str, int, int, int, str]:
    return matrix.tensor, matrix.offset, matrix.rows, matrix.columns, matrix.role


def _find_module_paths(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, str]:
    """Map the name of each unit in `checkpoint` to the path of its module in `model`.

    Units are matched by the source tensors that they cover, since module names change between Transformers releases.
    """
    model_matrices = find_matrices(model, checkpoint.inventory.tensors).matrices
    names_by_region = {_get_source_region(matrix): name for name, matrix in model_matrices.items()}
    module_paths = {}
    for unit_name, matrix in checkpoint.manifest.matrices.items():
        name = names_by_region.get(_get_source_region(matrix))
        if name is None:
            raise FormatError(f"The model has no {matrix.rows} x {matrix.columns} matrix for the unit {unit_name}.")
        module_paths[unit_name] = model_matrices[name].module if matrix.role == EXPERT else name
    return module_paths


@register_quantizer("tessera")
class TesseraQuantizer(HfQuantizer):
    """Loads a Tessera checkpoint inside `from_pretrained`. After loading, `telemetry` describes the encoded modules."""

    requires_calibration = True  # the quantizer only loads checkpoints; `tessera encode` creates them
    quantization_config: TesseraConfig
    telemetry: ModelTelemetry

    def __init__(self, quantization_config: TesseraConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.device_map: dict[str, Any] | str | None = None
        self.reserving_modules: list[nn.Module] = []
        self.encoded_expert_parameters: list[str] = []

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Record the `device_map`. Transformers calls this with the caller's, and again with one that it infers."""
        self.device_map = kwargs.get("device_map")
        while self.reserving_modules:
            delattr(self.reserving_modules.pop(), RESERVATION_NAME)

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Remove the import guard from `config`.

        This hook receives the config before Transformers resolves the weight files. In 5.17, `update_tp_plan` does.
        """
        if getattr(config, GUARD_KEY, None) == GUARD_VALUE:
            delattr(config, GUARD_KEY)
        return config

    update_tp_plan = update_attn_implementation

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        """Verify the checkpoint, and remove the encoded weights from the parameters that Transformers loads."""
        self.checkpoint: Checkpoint = Checkpoint(Path(kwargs["checkpoint_files"][0]).parent)
        matrices = self.checkpoint.manifest.matrices
        self.module_paths = _find_module_paths(model, self.checkpoint)
        reader = UnitReader(self.checkpoint)
        mode = cast(Mode, self.quantization_config.mode)
        self.sources = {name: ModuleSource(reader, units, mode) for name, units in group_by_launch(matrices).items()}
        for path in {path for name, path in self.module_paths.items() if matrices[name].role != EMBEDDING}:
            module = model.get_submodule(path)
            if is_stacked_experts(module):  # it stays, to receive its biases and any norm
                for projection in normalize_experts(module).projections:
                    delattr(module, projection.name)
                    vars(module)[projection.name] = torch.empty(0, 0, 0)
                    self.encoded_expert_parameters.append(f"{path}.{projection.name}")
            else:
                model.set_submodule(path, _PlaceholderModule(getattr(module, "bias", None)))

        roles = {matrix.role for matrix in matrices.values()}
        if roles & {EMBEDDING, TIED}:
            # Keep the module, which may scale its output. Its weight becomes a plain attribute, which is not loaded.
            embedding = cast(nn.Embedding, find_language_model(model).get_input_embeddings())
            del embedding.weight
            vars(embedding)["weight"] = torch.empty(embedding.num_embeddings, 0)
        if roles & {EMBEDDING, HEAD, TIED}:
            model.all_tied_weights_keys = {}
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False

        self.parameter_dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        ignored_patterns = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored_patterns, ENCODED_TENSOR_PATTERN}
        if isinstance(self.device_map, str):
            self._reserve_memory(model)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Precede `weight_conversions` with rules for the layers in which a rule's first output is encoded.

        Transformers divides ERNIE 4.5 VL's experts between a text and a vision module by their count, and a
        checkpoint has tensors for only the latter.
        """
        layer_rules = [
            WeightConverter(
                [match[1] + pattern for pattern in rule.source_patterns],
                [match[1] + pattern for pattern in rule.target_patterns[1:]],
                rule.operations,
            )
            for rule in weight_conversions
            if len(rule.target_patterns) > 1
            for name in self.encoded_expert_parameters
            if (match := re.search(rf"(\w+\.\d+\..*){rule.target_patterns[0]}$", name))
        ]
        return [*layer_rules, *weight_conversions]

    def _get_module_path(self, source: ModuleSource) -> str:
        return self.module_paths[source.units_by_expert[0][0]]

    def _find_embedding_unit(self) -> str | None:
        matrices = self.checkpoint.manifest.matrices
        return next((name for name, matrix in matrices.items() if matrix.role in (EMBEDDING, TIED)), None)

    def _reserve_memory(self, model: PreTrainedModel) -> None:
        """Give each encoded module a `meta` parameter of its size, until Transformers has inferred the device map."""
        module_bytes: Counter[nn.Module] = Counter()
        for source in self.sources.values():
            module = model.get_submodule(self._get_module_path(source))
            module_bytes[module] += compute_priced_bytes(source.load_weights(), source.mode)
        if unit_name := self._find_embedding_unit():
            weight_count = self.checkpoint.inventory.count_weights([unit_name])
            module_bytes[find_language_model(model).get_input_embeddings()] = weight_count * model.dtype.itemsize
        for module, byte_count in module_bytes.items():
            reservation = torch.empty(byte_count, dtype=torch.uint8, device="meta")
            module.register_parameter(RESERVATION_NAME, nn.Parameter(reservation, requires_grad=False))
        self.reserving_modules = list(module_bytes)

    def _get_device(self, path: str) -> torch.device:
        """Return the device that the device map assigns to the encoded module at `path`."""
        (device,) = expand_device_map(cast(dict[str, Any] | None, self.device_map), [f"{path}.weight"]).values()
        if device == "disk":
            raise InputError(
                f"device_map puts {path} on the disk, where an encoded module cannot be offloaded. "
                "Raise max_memory, or map it to a GPU or the CPU."
            )
        return torch.device(device)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        """Replace the placeholders with encoded modules, and dequantize an encoded embedding."""
        # Transformers 5.17 leaves renamed tensors in their stored dtype.
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(self.parameter_dtypes.get(name, parameter.dtype))

        launches_by_path: dict[str, list[str]] = defaultdict(list)
        for launch_name, source in self.sources.items():
            launches_by_path[self._get_module_path(source)].append(launch_name)
        linears = [
            linear for path, names in launches_by_path.items() for linear in self._install_module(model, path, names)
        ]
        if unit_name := self._find_embedding_unit():
            embedding = find_language_model(model).get_input_embeddings()
            device = self._get_device(next(path for path, module in model.named_modules() if module is embedding))
            weight = dequantize_weight(load_quantized_weight(self.checkpoint, unit_name)).to(device, model.dtype)
            embedding.weight = nn.Parameter(weight, requires_grad=False)

        self.telemetry = ModelTelemetry(self.checkpoint.digest, linears)
        del self.checkpoint, self.sources  # so that the model, which refers to this object, can be copied
        return model

    def _install_module(self, model: PreTrainedModel, path: str, launch_names: list[str]) -> list[LinearTelemetry]:
        """Replace the module at `path` with the encoded matmuls `launch_names`: one, or two for experts."""
        device = self._get_device(path)
        placeholder = model.get_submodule(path)
        matmuls: dict[str, Any]
        with align_module_device(placeholder, device):  # loads any bias that Accelerate has offloaded
            if isinstance(placeholder, _PlaceholderModule):
                bias = None if placeholder.bias is None else placeholder.bias.detach().cpu()
                module: nn.Module = MovableLinear(replace(self.sources[launch_names[0]], bias=bias), device)
                matmuls = {launch_names[0]: module}
            else:
                matmuls = {name: MovableExperts(self.sources[name], device) for name in launch_names}
                projections = {name.rpartition(".")[2]: matmul for name, matmul in matmuls.items()}
                module = ServedExperts.from_stacked_experts(placeholder, projections)
        if hasattr(model, "hf_device_map"):  # the inputs may be on another GPU, or this module offloaded to the CPU
            add_hook_to_module(module, AlignDevicesHook(device, io_same_device=True))
        model.set_submodule(path, module)
        return [
            LinearTelemetry([name], matmul, compute_priced_bytes(matmul.source.load_weights(), matmul.mode))
            for name, matmul in matmuls.items()
        ]

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False
