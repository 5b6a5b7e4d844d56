"""Read a source model's tensors from its memory-mapped files, one at a time, and dequantize them if necessary."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tessera.errors import InputError
from tessera.format.inventory import Matrix
from tessera.format.tensorfile import TensorSpec
from tessera.kernels.columns import E2M1_VALUES
from tessera.models.devices import copy_to_device
from tessera.models.quantized_source import BlockShape
from tessera.models.source import SourceModel

# By their names in a safetensors header.
FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES = FLOAT_DTYPES | {
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
# The two values in each byte of packed codes.
E2M1_PAIRS = torch.tensor([(low, high) for high in E2M1_VALUES for low in E2M1_VALUES], device="cpu")


def as_tensor(data: memoryview, spec: TensorSpec) -> Tensor:
    """View `data` as a tensor with the dtype and shape of `spec`, without copying it."""
    if not spec.element_count:
        return torch.empty(spec.shape, dtype=DTYPES[spec.dtype])
    return torch.frombuffer(data, dtype=DTYPES[spec.dtype]).view(spec.shape)


def get_matrix_view(tensor: Tensor, matrix: Matrix) -> Tensor:
    """Return the [rows, columns] view of `matrix` in `tensor`, the contiguous source tensor that holds it."""
    return tensor.view(-1)[matrix.offset :].as_strided((matrix.rows, matrix.columns), matrix.strides)


def _dequantize_blocks(codes: Tensor, scales: Tensor, block_shape: BlockShape) -> Tensor:
    """Return float32 [row_count, column_count]: each code times the scale of its block.

    Args:
        codes: FP8 [row_count, column_count], or packed E2M1 bytes [row_count, column_count / 2].
        scales: [row_block_count, column_block_count], floating-point or E8M0 bytes.
    """
    if codes.is_floating_point():
        values = codes.float()
    else:
        byte_values = codes.view(torch.uint8).flatten().int()
        values = E2M1_PAIRS.to(codes.device).index_select(0, byte_values).view(len(codes), -1)
    if not scales.is_floating_point():
        scales = scales.view(torch.float8_e8m0fnu)
    block_rows, block_columns = block_shape
    row_scales = scales.float()[torch.arange(len(values), device=values.device) // block_rows]
    whole_count = values.shape[1] // block_columns
    whole_width = whole_count * block_columns
    values[:, :whole_width].unflatten(1, (whole_count, block_columns)).mul_(row_scales[:, :whole_count, None])
    values[:, whole_width:].mul_(row_scales[:, -1:])
    return values


def _dequantize_slice(source: SourceModel, name: str, index: int, device: torch.device) -> Tensor:
    """Dequantize the 2-D slice `index` of the tensor `name` on `device`, to float32. A 2-D tensor has one slice."""
    tensor = source.quantized_tensors[name]
    codes, scales = (
        as_tensor(source.data[stored_name], source.stored_specs[stored_name])
        for stored_name in (tensor.codes_name, tensor.scales_name)
    )
    slice_count = math.prod(tensor.shape[:-2])
    codes = codes.view(slice_count, tensor.shape[-2], -1)[index]
    scales = scales.view(-1, *tensor.scale_shape[-2:]).expand(slice_count, -1, -1)[index]
    values = _dequantize_blocks(copy_to_device(codes, device), copy_to_device(scales, device), tensor.block_shape)
    return values.T if tensor.is_transposed else values


def _read_quantized_tensor(
    source: SourceModel, name: str, device: torch.device, matrix: Matrix | None, dtype: torch.dtype
) -> Tensor:
    shape = source.specs[name].shape
    slice_size = math.prod(shape[-2:])
    if matrix:
        index, offset = divmod(matrix.offset, slice_size)
        values = _dequantize_slice(source, name, index, device).contiguous()
        return get_matrix_view(values, replace(matrix, offset=offset)).to(dtype)
    if len(shape) == 2:
        return _dequantize_slice(source, name, 0, device).to(dtype)
    tensor = torch.empty(shape, dtype=dtype, device=device)
    for index, output in enumerate(tensor.flatten(0, -3)):
        output.copy_(_dequantize_slice(source, name, index, device))
    return tensor


def read_tensor(
    source: SourceModel,
    name: str,
    device: torch.device,
    matrix: Matrix | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Copy a source tensor to `device`, and dequantize it there if it is quantized.

    Args:
        source: The model's files.
        name: A key of `source.specs`.
        device: The device of the result.
        matrix: If given, only this matrix of the tensor is read, as [rows, columns].
        dtype: The dtype of the result, unless the tensor holds integers.

    Raises:
        InputError: The tensor has an unsupported dtype.
    """
    spec = source.specs[name]
    if spec.dtype not in DTYPES:
        raise InputError(f"{name} has the unsupported dtype {spec.dtype}. Give the original model.")
    if name in source.quantized_tensors:
        tensor = _read_quantized_tensor(source, name, device, matrix, dtype)
    else:
        mapped_tensor = as_tensor(source.data[name], spec)
        tensor = copy_to_device(get_matrix_view(mapped_tensor, matrix) if matrix else mapped_tensor, device)
    source.release_pages()
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def validate_finite_weights(source: SourceModel, device: torch.device) -> None:
    """Scan every floating-point tensor of `source` on `device`, after dequantization.

    Raises:
        InputError: A tensor contains a NaN or an infinity.
    """
    for name, spec in source.specs.items():
        if spec.dtype in FLOAT_DTYPES and spec.element_count:
            if name in source.quantized_tensors:
                parts = (_dequantize_slice(source, name, index, device) for index in range(math.prod(spec.shape[:-2])))
                extremes = [extreme for part in parts for extreme in torch.aminmax(part)]
            else:
                extremes = list(torch.aminmax(as_tensor(source.data[name], spec).to(device)))
            source.release_pages()
            if not torch.stack(extremes).isfinite().all():
                raise InputError(
                    f"{name} in {source.directory} contains a NaN or an infinity. "
                    "Repair the source, or download it again."
                )
