"""Find a decoder's encodable matrices, and the source tensor that holds each, from the model's structure."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tessera.errors import InputError
from tessera.format.inventory import EMBEDDING, EXPERT, HEAD, LAYER, TIED, Inventory, Matrix, find_uncovered_tensors
from tessera.format.tensorfile import TensorSpec
from tessera.format.unit import MAX_DIMENSION
from tessera.models.conversions import TracedTensor, trace_parameter
from tessera.models.experts import is_stacked_experts, normalize_experts
from tessera.models.placement import (
    TensorOrigin,
    build_meta_model,
    find_decoder_layers,
    find_language_model,
    map_tensor_origins,
)
from tessera.models.source import SourceModel
from tessera.models.weights import FLOAT_DTYPES

# Sibling projections that runtimes fuse into one matrix, by the name of the fused module.
FUSED_PROJECTIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
}
# Like a router, it makes a discrete choice, which matters only in contexts that are longer than most evaluation text.
INDEXER_NAME = "indexer"
INDEXER_REASON = "it selects the tokens that sparse attention reads"
ROUTER_REASON = "it routes tokens to experts"
# Like a tower, a layer's vision branch is copied, because text can neither calibrate nor evaluate it.
VISION_PREFIX = "vision_"
VISION_REASON = "only image tokens reach it"
CONVERTED_WEIGHT_REASON = "Transformers computes its weight from the source's tensors, or joins several of them"

type SkipReason = str  # why a module is not encoded. Reports include it


def get_weight_matrix(module: nn.Module) -> Tensor:
    """Return a detached [rows, columns] view of the weight of `module`. Conv1D stores the transpose."""
    weight = module.get_parameter("weight").detach()
    return weight.T if isinstance(module, Conv1D) else weight


def _is_plain_linear(module: nn.Module) -> bool:
    """Return whether `module` computes only x W^T + b."""
    if type(module) is nn.Linear or isinstance(module, Conv1D):
        return True
    if not isinstance(module, nn.Linear):
        return False
    # A subclass of Linear may compute more, as a router does, so test it with a small weight.
    x, weight = torch.arange(24.0, device="cpu").view(2, 3, 4) - 9
    try:
        y = functional_call(module, {"weight": weight, "bias": torch.zeros_like(x[:, 0])}, x)
        return torch.equal(y, x @ weight.T)
    except Exception:  # a plain linear module needs no other input or state
        return False


def _get_group_name(name: str, sibling_names: Collection[str]) -> str:
    """Return the name of the fused module that includes the module `name`, or `name` if there is none."""
    parent_name, _, child_name = name.rpartition(".")
    for fused_name, members in FUSED_PROJECTIONS.items():
        if child_name in members and all(member in sibling_names for member in members):
            return f"{parent_name}.{fused_name}"
    return name


def _locate_matrix(
    weight: TracedTensor, leading_index: tuple[int, ...], rows: range, group: str, role: str
) -> Matrix | None:
    """Locate `weight[*leading_index, rows, :]`, or return None if it is not a strided view of one source tensor."""
    column_count = weight.shape[-1]
    last_row = len(rows) - 1
    last_column = column_count - 1
    probes = [(0, 0), (min(1, last_row), 0), (0, min(1, last_column)), (last_row, last_column)]
    locations = [weight.locate((*leading_index, rows[row], column)) for row, column in probes]
    (tensor_name, offset), (_, next_row_offset), (_, next_column_offset), _ = locations
    is_transposed = next_column_offset - offset > 1
    stride = (next_column_offset if is_transposed else next_row_offset) - offset
    if stride == (len(rows) if is_transposed else column_count):
        stride = 0
    matrix = Matrix(len(rows), column_count, tensor_name, offset, is_transposed, group, role, stride)
    row_stride, column_stride = matrix.strides
    expected = [(tensor_name, offset + row * row_stride + column * column_stride) for row, column in probes]
    return matrix if locations == expected else None


def _count_matrix_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse=False) if parameter.dim() > 1)


def _holds_experts(name: str, module: nn.Module) -> bool:
    """Return whether the parameters of `module` are experts' matrices, in any layout."""
    if "experts" in name.split("."):
        return _count_matrix_weights(module) > 0
    is_stacked = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    return is_stacked and (name.endswith("experts") or hasattr(module, "num_experts"))


def _is_router(name: str, module: nn.Module, siblings: Mapping[str, nn.Module]) -> bool:
    """Return whether `module` scores experts, as opposed to a latent projection or shared experts beside them."""
    if "router" in name.split("."):
        return True
    if "experts" not in siblings:
        return False
    if type(module) is nn.Linear:
        return module.out_features <= getattr(siblings["experts"], "num_experts", math.inf)
    return any(parameter.dim() == 2 for parameter in module.parameters(recurse=False))


class _MatrixLocator:
    """Decides for each module of `model` whether it can be encoded, and where the source stores its matrices."""

    def __init__(self, model: PreTrainedModel, specs: Mapping[str, TensorSpec]) -> None:
        self.model = model
        self.specs = specs
        self.origins = map_tensor_origins(model, specs)
        self.layer_modules = {module for layer in find_decoder_layers(model).values() for module in layer.modules()}
        self.tied_parameter_names = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}

        module_names: dict[nn.Module | None, str] = {module: name for name, module in model.named_modules()}
        language_model = find_language_model(model)
        self.head_name = module_names.get(language_model.get_output_embeddings())
        self.embedding_name = module_names.get(language_model.get_input_embeddings())
        weight_names = (f"{self.head_name}.weight", f"{self.embedding_name}.weight")
        stored_origins = [self.origins[name] for name in weight_names if name in self.origins]
        is_tied = len(stored_origins) == 1 and f"{self.head_name}.weight" in self.tied_parameter_names
        # The origins of the one weight that the head and the embedding share, or None if they share none.
        self.tied_origins = stored_origins[0] if is_tied else None

    def _locate_dense_matrix(
        self, name: str, module: nn.Module, origins: Sequence[TensorOrigin], group: str, role: str
    ) -> dict[str, Matrix] | SkipReason:
        shape = get_weight_matrix(module).shape
        if min(shape) < 1 or max(shape) > MAX_DIMENSION:
            return f"a unit has 1 to {MAX_DIMENSION} rows and columns"
        weight = trace_parameter(self.model, f"{name}.weight", origins, self.specs)
        if weight and isinstance(module, Conv1D):
            weight = weight.transpose(0, 1)
        matrix = _locate_matrix(weight, (), range(shape[0]), group, role) if weight else None
        return {name: matrix} if matrix else CONVERTED_WEIGHT_REASON

    def _locate_expert_matrices(self, name: str, module: nn.Module) -> dict[str, Matrix] | SkipReason:
        """Locate each matrix of each expert, whether the source stacks them or stores them as separate tensors."""
        matrices = {}
        experts = normalize_experts(module)
        for projection in experts.projections:
            parameter_name = f"{name}.{projection.name}"
            weight = trace_parameter(self.model, parameter_name, self.origins.get(parameter_name, []), self.specs)
            if weight is None or 0 in weight.shape:
                return CONVERTED_WEIGHT_REASON
            if experts.is_transposed:
                weight = weight.transpose(1, 2)
            row_count = weight.shape[1] // len(projection.members)
            for member_index, member in enumerate(projection.members):
                rows = range(member_index * row_count, (member_index + 1) * row_count)
                for expert_index in range(weight.shape[0]):
                    expert_name = f"{name}.{expert_index}"
                    matrix = _locate_matrix(weight, (expert_index,), rows, f"{expert_name}.{projection.name}", EXPERT)
                    if matrix is None:
                        return CONVERTED_WEIGHT_REASON
                    matrices[f"{expert_name}.{member}"] = matrix
        return matrices

    def locate_matrices(self, name: str, module: nn.Module) -> dict[str, Matrix] | SkipReason:
        """Return the matrices of `module` by name, or the reason why it is not encoded."""
        siblings = dict(self.model.get_submodule(name.rpartition(".")[0]).named_children())
        is_linear = _is_plain_linear(module)
        origins = self.origins.get(f"{name}.weight", [])
        if name == self.embedding_name and self.tied_origins is not None:
            return f"it is tied to {self.head_name}, whose rung covers both"
        if name == self.embedding_name and isinstance(module, nn.Embedding):
            return self._locate_dense_matrix(name, module, origins, name, EMBEDDING)
        if name == self.head_name and is_linear:
            if self.tied_origins is not None:
                return self._locate_dense_matrix(name, module, self.tied_origins, name, TIED)
            return self._locate_dense_matrix(name, module, origins, name, HEAD)
        if module not in self.layer_modules:
            return "it is outside the decoder's layers"
        if any(part.startswith(VISION_PREFIX) for part in name.split(".")):
            return VISION_REASON
        if is_stacked_experts(module):
            return self._locate_expert_matrices(name, module)
        if _holds_experts(name, module):
            return "its experts do not implement Transformers' interface for stacked experts"
        if _is_router(name, module, siblings):
            return ROUTER_REASON
        if INDEXER_NAME in name.split("."):
            return INDEXER_REASON
        if not is_linear:
            return "it is not a linear layer"
        return self._locate_dense_matrix(name, module, origins, _get_group_name(name, siblings), LAYER)


def find_matrices(model: PreTrainedModel, specs: Mapping[str, TensorSpec]) -> Inventory:
    """List the encodable matrices of a model, and the reason why each other module with weights is skipped.

    Args:
        model: Its parameters may be on the meta device, since no weight is read.
        specs: The source's tensors by name.

    Raises:
        InputError: `specs` has no tensor for a parameter of `model`, or one of the wrong shape.
    """
    locator = _MatrixLocator(model, specs)
    matrices_by_module: dict[str, dict[str, Matrix]] = {}
    skip_reasons: dict[str, SkipReason] = {}
    for name, module in model.named_modules():
        if next(module.parameters(recurse=False), None) is None:
            continue
        result = locator.locate_matrices(name, module)
        if isinstance(result, str):
            skip_reasons[name] = result
        else:
            matrices_by_module[name] = result

    # Units replace whole tensors.
    located_matrices = (matrix for members in matrices_by_module.values() for matrix in members.values())
    uncovered_names = find_uncovered_tensors(located_matrices, specs)
    matrices: dict[str, Matrix] = {}
    for name, members in matrices_by_module.items():
        if any(matrix.tensor in uncovered_names for matrix in members.values()):
            skip_reasons[name] = "its source tensor also holds weights that cannot be encoded"
        else:
            matrices |= members
    skipped_weight_counts = {
        name: weight_count
        for name, reason in skip_reasons.items()
        if reason not in (INDEXER_REASON, ROUTER_REASON, VISION_REASON)  # these are kept by design
        and (module := model.get_submodule(name)) in locator.layer_modules
        and (weight_count := _count_matrix_weights(module))
    }

    for name, _ in model.named_parameters():
        if name not in locator.origins and name not in locator.tied_parameter_names:
            raise InputError(
                f"The {model.config.model_type} model's files have no tensor for {name}. Check them against its config."
            )
    used_names = {origin.tensor_name for origins in locator.origins.values() for origin in origins}
    for name in specs:
        if name not in used_names:
            skip_reasons[name.removesuffix(".weight")] = "the language model does not use it"
    return Inventory(matrices, skip_reasons, specs, skipped_weight_counts, model.config.model_type)


def build_inventory(source: SourceModel) -> Inventory:
    """List the encodable matrices of `source`, and validate their tensors.

    Raises:
        InputError: No decoder layer has an encodable matrix, or a tensor is missing, quantized or of the wrong size.
    """
    model = build_meta_model(source.directory)
    # If the source stores a tied weight twice, the checkpoint stores it once.
    duplicate_names = {
        alias
        for alias, original in model.all_tied_weights_keys.items()
        if alias in source.data
        and alias not in source.quantized_tensors
        and source.data[alias] == source.data.get(original)
    }
    inventory = find_matrices(model, {name: spec for name, spec in source.specs.items() if name not in duplicate_names})
    if not find_decoder_layers(model):
        raise InputError(
            f"The {inventory.model_type} model in {source.directory} has no stack of decoder layers outside its "
            "submodels, which have configs of their own and are treated as towers. Give a decoder-only model."
        )
    if not inventory.layer_matrix_names:
        raise InputError(
            f"The {inventory.model_type} model in {source.directory} has no decoder layers with linear modules that "
            "can be encoded. Give another model."
        )
    for matrix in inventory.matrices.values():
        if (dtype := source.specs[matrix.tensor].dtype) not in FLOAT_DTYPES:
            raise InputError(f"{matrix.tensor} is {dtype}, so it is already quantized. Give the original model.")
    return inventory
