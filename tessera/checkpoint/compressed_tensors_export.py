"""Export of an unrotated checkpoint to compressed-tensors, with the same tiles and scales, for stock kernels."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tessera.checkpoint.decode import build_tensor_loader, get_tensor_bytes, load_quantized_weight, write_model
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import InputError
from tessera.format.codebooks import TABLE_DTYPES
from tessera.format.inventory import EXPERT, Matrix
from tessera.format.tensorfile import TensorSpec
from tessera.kernels.code import SCALE_BLOCK_SIZE, Grid
from tessera.kernels.reference import E4M3_MAX
from tessera.kernels.weights import decode_native_layout
from tessera.models.placement import find_loaded_names

FP8_ARGUMENTS = {"type": "float", "num_bits": 8, "symmetric": True}
INT8_ARGUMENTS = FP8_ARGUMENTS | {"type": "int"}
NVFP4_ARGUMENTS = FP8_ARGUMENTS | {"num_bits": 4, "strategy": "tensor_group", "group_size": SCALE_BLOCK_SIZE}
SCHEMES: dict[Grid, dict[str, Any]] = {
    "e4m3": {
        "format": "float-quantized",
        "weights": FP8_ARGUMENTS | {"strategy": "channel", "dynamic": False},
        "input_activations": FP8_ARGUMENTS | {"strategy": "token", "dynamic": True},
    },
    "int8": {
        "format": "int-quantized",
        "weights": INT8_ARGUMENTS | {"strategy": "channel", "dynamic": False},
        "input_activations": INT8_ARGUMENTS | {"strategy": "token", "dynamic": True},
    },
    "e2m1": {
        "format": "nvfp4-pack-quantized",
        "weights": NVFP4_ARGUMENTS | {"dynamic": False},
        "input_activations": NVFP4_ARGUMENTS | {"dynamic": "local"},
    },
}
GLOBAL_SCALE_PARAMETERS = ("weight_global_scale", "input_global_scale")
# The stacked tensors of experts that vLLM also loads separately, as `<prefix>.experts.<index>.<projection>.weight`.
STACKED_EXPERTS_PATTERN = re.compile(r"(?P<prefix>.+)\.(experts\.(gate_up|down)_proj|(input|output)_linear\.weight)")

type GroupParameters = dict[str, dict[str, Tensor]]  # matrix name -> parameter name -> value


def _build_parameter_specs(matrix: Matrix, grid: Grid) -> dict[str, TensorSpec]:
    """Return the parameters that replace the weight of `matrix` in compressed-tensors."""
    if grid != "e2m1":
        return {
            "weight": TensorSpec(TABLE_DTYPES[grid], (matrix.rows, matrix.columns)),
            "weight_scale": TensorSpec("F32", (matrix.rows, 1)),
        }
    return {
        "weight_packed": TensorSpec("U8", (matrix.rows, matrix.columns // 2)),
        "weight_scale": TensorSpec("F8_E4M3", (matrix.rows, matrix.columns // SCALE_BLOCK_SIZE)),
        **dict.fromkeys(GLOBAL_SCALE_PARAMETERS, TensorSpec("F32", (1,))),
    }


def _expand_nvfp4_group(checkpoint: Checkpoint, members: Sequence[str]) -> GroupParameters:
    """Decode the group `members` to stock NVFP4, which has no row scales and one global scale for the group.

    The plain recipe's row scales differ by powers of two, so they fold exactly into the block scales.
    """
    weights = [load_quantized_weight(checkpoint, name) for name in members]
    row_scale_parts, packed_weights, block_scale_parts = zip(*map(decode_native_layout, weights), strict=True)
    row_scales = torch.cat(row_scale_parts)
    max_row_scale = row_scales.max().clamp_min(1e-30)
    block_scales = torch.cat(block_scale_parts).view(torch.float8_e4m3fn).float()
    folded_scales = block_scales * (row_scales / max_row_scale)[:, None]
    # The largest power of two that keeps every scale within the range of E4M3.
    gain = (E4M3_MAX / folded_scales.max().clamp_min(1e-6)).log2().floor().exp2()
    stored_scales = (folded_scales * gain).to(torch.float8_e4m3fn)
    if not torch.equal(stored_scales.float(), folded_scales * gain):
        raise InputError(f"The scales of {members[0]} have no exact form in stock NVFP4. Use `tessera decode`.")
    global_scales = {
        "weight_global_scale": gain / max_row_scale,
        "input_global_scale": torch.tensor(weights[0].input_scale).float(),
    }
    member_scales = stored_scales.split([weight.rows for weight in weights])
    return {
        name: {"weight_packed": packed_weight, "weight_scale": scales, **global_scales}
        for name, packed_weight, scales in zip(members, packed_weights, member_scales, strict=True)
    }


def _expand_w8a8_group(checkpoint: Checkpoint, members: Sequence[str]) -> GroupParameters:
    """Decode the group `members` to FP8 or INT8 weights with a scale for each row."""
    parameters = {}
    for name in members:
        row_scales, tile = decode_native_layout(load_quantized_weight(checkpoint, name))
        parameters[name] = {"weight": tile, "weight_scale": row_scales}
    return parameters


def _validate_exportable(checkpoint: Checkpoint, name: str) -> None:
    """Raise InputError unless compressed-tensors can represent the unit `name`."""
    matrix = checkpoint.manifest.matrices[name]
    family = checkpoint.manifest.rungs[name].family
    if family.rotated or family.grid not in SCHEMES:
        raise InputError(
            f"{name} is {'rotated' if family.rotated else family.name}, which stock kernels cannot multiply. "
            "Encode at fp8, int8 or nvfp4 with --recipe plain, or use `tessera decode`."
        )
    if family.grid == "e2m1" and matrix.columns % SCALE_BLOCK_SIZE:
        raise InputError(
            f"{name} has {matrix.columns} columns, and stock NVFP4 needs a multiple of {SCALE_BLOCK_SIZE}."
        )


def _get_weight_name(checkpoint: Checkpoint, name: str) -> str:
    """Return the name of the exported weight of the unit `name`. Stacked experts become separate tensors.

    Raises:
        InputError: vLLM has no name under which it loads that matrix by itself.
    """
    matrix = checkpoint.manifest.matrices[name]
    is_whole_tensor = checkpoint.manifest.replaced[matrix.tensor].shape == (matrix.rows, matrix.columns)
    if is_whole_tensor and not matrix.transposed and matrix.tensor.endswith(".weight"):
        return matrix.tensor
    match = STACKED_EXPERTS_PATTERN.fullmatch(matrix.tensor) if matrix.role == EXPERT else None
    if match and not name.endswith("gate_up_proj"):
        return f"{match['prefix']}.experts{name.removeprefix(matrix.module)}.weight"
    cause = "has interleaved gate and up rows" if match else "is transposed or holds several matrices"
    raise InputError(f"{matrix.tensor} {cause}, so it has no stock form. Use `tessera decode`.")


def _build_quantization_config(
    checkpoint: Checkpoint, tensors_by_grid: Mapping[Grid, Sequence[str]], ignored_tensors: Sequence[str]
) -> dict[str, Any]:
    """Return the compressed-tensors config for the quantized `tensors_by_grid` and the other matrices."""
    loaded_names = find_loaded_names(checkpoint.directory, checkpoint.inventory.tensors)

    def list_module_names(tensors: Sequence[str]) -> list[str]:
        # vLLM matches a module by its name in the files, and Transformers by its name after renaming.
        aliases = {alias for tensor in tensors for alias in (tensor, *loaded_names.get(tensor, ()))}
        return sorted({alias.removesuffix(".weight") for alias in aliases})

    is_mixed = len(tensors_by_grid) > 1
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if is_mixed else SCHEMES[next(iter(tensors_by_grid))]["format"],
        "config_groups": {
            f"group_{index}": SCHEMES[grid] | {"targets": list_module_names(tensors) if is_mixed else ["Linear"]}
            for index, (grid, tensors) in enumerate(tensors_by_grid.items())
        },
        "ignore": list_module_names(["lm_head", *ignored_tensors]),
    }


def export_compressed_tensors(checkpoint: Checkpoint, output_directory: Path) -> int:
    """Write `checkpoint` to `output_directory` in the compressed-tensors format.

    An encoded head or embedding is dequantized to its source dtype.

    Returns:
        The total size of the safetensors files.

    Raises:
        InputError: A unit has no exact form in that format, or `output_directory` cannot be used.
    """
    inventory = checkpoint.inventory
    rungs = checkpoint.manifest.rungs
    groups = inventory.partition_by_group(inventory.layer_matrix_names)
    if not groups:
        raise InputError(f"{checkpoint.directory} has no encoded layers. Use `tessera decode`.")

    specs = dict(inventory.tensors)
    tensors_by_grid: dict[Grid, list[str]] = {}
    parameter_keys: dict[str, tuple[str, str]] = {}  # output tensor -> (matrix name, parameter name)
    for name in inventory.layer_matrix_names:
        _validate_exportable(checkpoint, name)
        matrix = inventory.matrices[name]
        grid = rungs[name].family.grid
        weight_name = _get_weight_name(checkpoint, name)
        specs.pop(matrix.tensor, None)
        tensors_by_grid.setdefault(grid, []).append(weight_name)
        for parameter, spec in _build_parameter_specs(matrix, grid).items():
            tensor = f"{weight_name.removesuffix('.weight')}.{parameter}"
            specs[tensor] = spec
            parameter_keys[tensor] = (name, parameter)

    load_source_tensor = build_tensor_loader(checkpoint, specs)
    # The file order separates the global scales from their weights. Retaining them avoids decoding a group twice.
    global_scales: dict[tuple[str, str], Tensor] = {}

    @lru_cache(2)  # tensors are written in name order, so o_proj comes between k_proj and q_proj
    def expand_group(group: str) -> GroupParameters:
        members = groups[group]
        expand = _expand_nvfp4_group if rungs[members[0]].family.grid == "e2m1" else _expand_w8a8_group
        parameters = expand(checkpoint, members)
        for name, values in parameters.items():
            global_scales.update({(name, key): values[key] for key in GLOBAL_SCALE_PARAMETERS if key in values})
        return parameters

    def get_data(tensor: str) -> memoryview:
        if tensor not in parameter_keys:
            return load_source_tensor(tensor)
        name, parameter = parameter_keys[tensor]
        if (name, parameter) in global_scales:
            return get_tensor_bytes(global_scales[name, parameter])
        return get_tensor_bytes(expand_group(inventory.matrices[name].group)[name][parameter])

    ignored_tensors = [name for name, spec in specs.items() if name not in parameter_keys and len(spec.shape) == 2]
    quantization_config = _build_quantization_config(checkpoint, tensors_by_grid, ignored_tensors)
    config = checkpoint.config | {"quantization_config": quantization_config}
    return write_model(checkpoint, output_directory, config, specs, get_data)
