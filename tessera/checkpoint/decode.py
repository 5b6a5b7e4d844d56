"""Converting a checkpoint's units to torch weights, and dequantizing them to an ordinary checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tessera.checkpoint.contents import StoredUnit
from tessera.checkpoint.output_directory import stage_output_directory, write_side_files
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import InputError
from tessera.format.accountant import assign_shards
from tessera.format.column_unit import ROW_GROUP_SIZE, ColumnUnit
from tessera.format.rungs import Family
from tessera.format.tensorfile import TensorSpec, compute_file_bytes, write_tensors
from tessera.format.unit import Unit
from tessera.kernels.code import CELL_SIZE, SCALE_BLOCK_SIZE, Codebook, count_cells
from tessera.kernels.columns import ColumnMatrix
from tessera.kernels.footprint import Mode, module_bytes
from tessera.kernels.reference import CodedMatrix
from tessera.kernels.weights import Ladder, QuantizedWeight, dequantize_into, dequantize_weight
from tessera.models.source import SINGLE_WEIGHT_FILE
from tessera.models.weights import FLOAT_DTYPES, as_tensor, get_matrix_view

SAFETENSORS_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
WORD_BITS = 32
WORD_BYTES = 4


def build_coded_matrix(unit: Unit, codebook: Codebook, device: torch.device | None = None) -> CodedMatrix:
    """Wrap the first stage of `unit` and its `codebook` for the kernels.

    The tensors are views of the unit's planes, unless `device` is a GPU.
    """

    def to_tensor(plane: NDArray[Any]) -> Tensor:
        return torch.from_numpy(plane).to(device)

    row_block_count = count_cells(unit.rows)
    column_block_count = count_cells(unit.columns)
    rates = to_tensor(unit.rates).view(row_block_count, column_block_count)
    row_scales = to_tensor(unit.row_scales).view(torch.bfloat16)
    column_scales = to_tensor(unit.column_scales).view(torch.bfloat16)
    if not codebook.rotated:  # the plain recipe stores one scale for all columns
        column_scales = pad(column_scales.expand(unit.columns), (0, column_block_count * CELL_SIZE - unit.columns))
    scale_indices = None
    if unit.scale_indices is not None:
        scale_indices = to_tensor(unit.scale_indices).view(row_block_count * CELL_SIZE, -1)
    words = to_tensor(unit.body)
    return CodedMatrix(codebook, unit.rows, unit.columns, rates, words, row_scales, column_scales, scale_indices)


def build_column_matrix(unit: ColumnUnit) -> ColumnMatrix:
    """Convert the region that the tessera-quant `unit` selects for the kernels. Its columns' streams are copied."""
    rows, columns = (slice(axis.start, axis.stop) for axis in unit.region)
    row_group_bits = unit.rung.count_bits_before(np.arange(columns.start, columns.stop + 1))
    bit_offsets = unit.total_rows * row_group_bits // ROW_GROUP_SIZE  # of each column's stream, and the end of the last
    first_word = bit_offsets[0] // WORD_BITS
    body = unit.body[first_word * WORD_BYTES : (bit_offsets[-1] + 7) // 8]
    words = np.zeros(len(body) // WORD_BYTES + 1, np.int32)
    words.view(np.uint8)[: len(body)] = body
    words.byteswap(inplace=True)  # the stream is big-endian

    scale_indices = np.stack([unit.scale_indices >> 4, unit.scale_indices & 15], 1).reshape(unit.total_rows, -1)
    scale_blocks = slice(columns.start // SCALE_BLOCK_SIZE, columns.stop // SCALE_BLOCK_SIZE)
    table = torch.from_numpy(unit.table.copy())
    return ColumnMatrix(
        unit.rung.family.grid,
        unit.rows,
        unit.columns,
        unit.first_row,
        table.view(torch.bfloat16) if table.itemsize == 2 else table,
        torch.from_numpy(words),
        torch.from_numpy(bit_offsets[:-1] - first_word * WORD_BITS),
        torch.from_numpy(np.diff(row_group_bits)),
        torch.from_numpy(unit.row_scales[rows]),
        unit.input_scale,
        torch.from_numpy(scale_indices[rows, scale_blocks]),
        torch.from_numpy(unit.block_scales),
    )


def build_quantized_weight(unit: StoredUnit, codebooks: Mapping[Family, Codebook]) -> QuantizedWeight:
    """Convert a `unit` of either format, with all its stages, for the kernels. A ColumnUnit needs no `codebooks`."""
    if isinstance(unit, ColumnUnit):
        return build_column_matrix(unit)
    stages = tuple(build_coded_matrix(stage, codebooks[unit.rung.family]) for stage in unit.stages)
    return Ladder(unit.rows, unit.columns, stages) if unit.residual_stages else stages[0]


def load_quantized_weight(
    checkpoint: Checkpoint, name: str, rows: range | None = None, columns: range | None = None
) -> QuantizedWeight:
    """Return `checkpoint.get_unit(name, rows, columns)`, converted for the kernels."""
    return build_quantized_weight(checkpoint.get_unit(name, rows, columns), checkpoint.codebooks)


def compute_priced_bytes(experts: Sequence[Sequence[QuantizedWeight]], mode: Mode) -> int:
    """Return the memory that the accountant predicts for a module that is served in `mode`.

    Args:
        experts: The member matrices of each expert. A dense module is one expert.
        mode: Streamed or resident.
    """
    return module_bytes([[weight.extent for weight in members] for members in experts], experts[0][0].grid, mode)


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    """Return the bytes of a CPU `tensor` in row-major order, without a copy if it is contiguous."""
    return tensor.contiguous().flatten().view(torch.uint8).numpy().data


def _get_safetensors_dtype(dtype: str) -> str:
    if dtype not in SAFETENSORS_DTYPES:
        raise InputError(f"There is no dtype {dtype!r}. Use one of: {', '.join(SAFETENSORS_DTYPES)}.")
    return SAFETENSORS_DTYPES[dtype]


def write_decoded_units(
    units: Mapping[str, Sequence[StoredUnit]],
    codebooks: Mapping[Family, Codebook],
    output_directory: Path,
    dtype: str | None,
) -> int:
    """Dequantize units into one safetensors file.

    Args:
        units: For each output tensor, the units whose rows it concatenates.
        codebooks: The codebooks of their families.
        output_directory: A new or empty directory.
        dtype: A key of `SAFETENSORS_DTYPES`, or None for float32.

    Returns:
        The size of the file.
    """
    stored_dtype = _get_safetensors_dtype(dtype or "float32")
    specs = {
        name: TensorSpec(stored_dtype, (sum(part.rows for part in parts), parts[0].columns))
        for name, parts in units.items()
    }

    def decode_tensor(name: str) -> memoryview:
        weight = torch.cat([dequantize_weight(build_quantized_weight(part, codebooks)) for part in units[name]])
        return get_tensor_bytes(weight.to(FLOAT_DTYPES[stored_dtype]))

    file_bytes = compute_file_bytes(specs)
    with stage_output_directory(output_directory, file_bytes) as staging_directory:
        write_tensors(staging_directory / SINGLE_WEIGHT_FILE, specs, decode_tensor)
    return file_bytes


def write_model(
    checkpoint: Checkpoint,
    output_directory: Path,
    config: Mapping[str, Any],
    specs: Mapping[str, TensorSpec],
    get_data: Callable[[str], memoryview],
) -> int:
    """Write a model directory that loads without Tessera.

    Args:
        checkpoint: Supplies the side files.
        output_directory: A new or empty directory.
        config: The contents of config.json.
        specs: The tensors to write.
        get_data: Returns the bytes of a tensor in `specs`.

    Returns:
        The total size of the safetensors files.
    """
    shards = assign_shards(specs)
    file_bytes = sum(map(compute_file_bytes, shards.values()))
    with stage_output_directory(output_directory, file_bytes) as staging_directory:
        for file_name, shard_specs in shards.items():
            write_tensors(staging_directory / file_name, shard_specs, get_data)
        write_side_files(staging_directory, config, shards, checkpoint.side_files)
    return file_bytes


def build_tensor_loader(checkpoint: Checkpoint, specs: Mapping[str, TensorSpec]) -> Callable[[str], memoryview]:
    """Return a function from a source tensor's name to its bytes in the dtype that `specs` gives.

    The function dequantizes the tensor if `checkpoint` stores it as units.
    """
    matrices_by_tensor = defaultdict(list)
    for matrix_name, matrix in checkpoint.manifest.matrices.items():
        matrices_by_tensor[matrix.tensor].append((matrix_name, matrix))

    def load_tensor(name: str) -> memoryview:
        spec = specs[name]
        if name in matrices_by_tensor:
            tensor = torch.empty(spec.shape, dtype=FLOAT_DTYPES[spec.dtype])
            for matrix_name, matrix in matrices_by_tensor[name]:
                dequantize_into(get_matrix_view(tensor, matrix), load_quantized_weight(checkpoint, matrix_name))
            return get_tensor_bytes(tensor)
        if spec == checkpoint.specs[name]:
            return checkpoint.data[name]
        return get_tensor_bytes(as_tensor(checkpoint.data[name], checkpoint.specs[name]).to(FLOAT_DTYPES[spec.dtype]))

    return load_tensor


def _cast_specs(checkpoint: Checkpoint, dtype: str) -> dict[str, TensorSpec]:
    """Cast the source's floating-point specs to `dtype`, except what Transformers keeps in float32 (router biases)."""
    specs = checkpoint.inventory.tensors
    stored_dtype = _get_safetensors_dtype(dtype)
    float32_names = set()
    if stored_dtype != "F32":
        from tessera.models.placement import find_float32_tensors

        with suppress(InputError):  # a tessera-quant checkpoint may have an architecture that Transformers lacks
            float32_names = find_float32_tensors(checkpoint.directory, specs, FLOAT_DTYPES[stored_dtype])
    return {
        name: TensorSpec(stored_dtype, spec.shape) if spec.dtype in FLOAT_DTYPES and name not in float32_names else spec
        for name, spec in specs.items()
    }


def write_decoded_checkpoint(checkpoint: Checkpoint, output_directory: Path, dtype: str | None) -> int:
    """Dequantize `checkpoint` to an ordinary Hugging Face checkpoint.

    Args:
        checkpoint: The checkpoint to decode.
        output_directory: A new or empty directory.
        dtype: The type of floating-point tensors, as a key of `SAFETENSORS_DTYPES`. None keeps the source's types.

    Returns:
        The total size of the safetensors files.
    """
    specs = checkpoint.inventory.tensors if dtype is None else _cast_specs(checkpoint, dtype)
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    if dtype:
        config["dtype"] = dtype
        if "torch_dtype" in config:
            config["torch_dtype"] = dtype
    return write_model(checkpoint, output_directory, config, specs, build_tensor_loader(checkpoint, specs))
