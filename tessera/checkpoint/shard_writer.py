"""Writing one shard of a checkpoint, from units and from the source's other tensors."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from tessera.checkpoint.decode import get_tensor_bytes
from tessera.format.tensorfile import TensorSpec, write_tensors
from tessera.models.source import SourceModel
from tessera.models.weights import FLOAT_DTYPES, read_tensor


def write_shard(
    path: Path,
    specs: Mapping[str, TensorSpec],
    source: SourceModel,
    get_unit_data: Callable[[str], bytes | memoryview],
) -> None:
    """Write one shard of a checkpoint.

    Args:
        path: The safetensors file to write.
        specs: Its tensors, from `compute_shard_layout`.
        source: Supplies the tensors that are not encoded, which are dequantized if they are FP8 or MXFP4.
        get_unit_data: Returns the serialized unit for a module name.
    """

    def get_data(tensor: str) -> bytes | memoryview:
        source.release_pages()
        if tensor in source.quantized_tensors:
            dtype = FLOAT_DTYPES[specs[tensor].dtype]
            return get_tensor_bytes(read_tensor(source, tensor, torch.device("cpu"), dtype=dtype))
        return source.data[tensor] if tensor in source.specs else get_unit_data(tensor.removesuffix(".unit"))

    write_tensors(path, specs, get_data)
