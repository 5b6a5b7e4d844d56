"""Recognize the FP8 and MXFP4 tensors of a quantized source, from its config and its tensors' names and shapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tessera.errors import InputError
from tessera.format.tensorfile import TensorSpec

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
SUPPORTED_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt")
REMEDY = "Tessera dequantizes FP8 and MXFP4 only. Give the original model."

FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
PACKED_DTYPES = ("U8", "I8")  # two E2M1 codes in each byte
EXPONENT_DTYPES = ("U8", "F8_E8M0")  # a scale of 2^(byte - 127)
UNQUANTIZED_DTYPES = ("F64", "F32", "BF16", "F16")
DEQUANTIZED_DTYPES = {"float32": "F32", "float16": "F16"}  # by the config's dtype. Any other gives BF16

DEFAULT_FP8_BLOCK = (128, 128)
MX_BLOCK = (1, 32)
# Each is a suffix of the codes' name, the suffix of their scales, and the suffix of the dequantized tensor.
NAMING_CONVENTIONS = (
    ("_blocks", "_scales", ""),
    (".weight_packed", ".weight_scale", ".weight"),
    (".weight", ".scale", ".weight"),
    (".weight", ".qscale_weight", ".weight"),
    ("", "_scale_inv", ""),  # despite its name, it multiplies the codes too
    ("", "_scale", ""),
    ("", ".scale", ""),
)
# The scales of activations and of the KV cache, which the dequantized model does not use.
ACTIVATION_SCALE_PATTERN = re.compile(r"[._](input_scale(_ub)?|activation_scale|qscale_act)$|\.(k|v|kv)_scale$")
# If one of these remains after the codes are paired with their scales, the weights are not just their product.
WEIGHT_MODIFIER_PATTERN = re.compile(
    r"weight_(scale(_inv|_2)?|global_scale|zero_point|g_idx|packed)$|\.pre_quant_scale$"
)

type BlockShape = tuple[int, int]


@dataclass(frozen=True)
class QuantizedTensor:
    """A matrix or a stack of matrices, in which each element is a code times the scale of its block.

    Attributes:
        codes_name: The stored tensor of FP8 codes, or of packed E2M1 codes with the low nibble first.
        scales_name: The stored tensor of scales.
        shape: [..., row_count, column_count] of the unpacked codes.
        scale_shape: The shape of the scales, with as many dimensions.
        block_shape: The rows and columns that share a scale. The last block of either axis may be partial.
        is_transposed: Whether the model's tensor is the transpose of each matrix of codes.
    """

    codes_name: str
    scales_name: str
    shape: tuple[int, ...]
    scale_shape: tuple[int, ...]
    block_shape: BlockShape
    is_transposed: bool

    @property
    def dequantized_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.is_transposed else self.shape


def remove_quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's `config` without the quantization settings that it or its sub-configs have."""
    return {
        key: remove_quantization_config(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if not (key in QUANTIZATION_KEYS and value)
    }


def list_quantization_configs(config: Mapping[str, Any]) -> list[Any]:
    """Return the quantization settings of a model's `config`, and then those of its sub-configs."""
    sub_configs = [value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)]
    own_configs = [config[key] for key in QUANTIZATION_KEYS if config.get(key)]
    return own_configs + [found for sub_config in sub_configs for found in list_quantization_configs(sub_config)]


def _read_block_shapes(settings: Mapping[str, Any]) -> list[BlockShape]:
    """Return the block shapes that the quantization config `settings` declares, and refuse other methods."""
    method = settings.get("quant_method")
    if method not in SUPPORTED_METHODS:
        raise InputError(f"The model is already quantized, with the method {str(method)[:80]!r}. {REMEDY}")
    if settings.get("transform_config"):
        raise InputError(f"The model is already quantized, with rotations in its transform_config. {REMEDY}")
    blocks = [settings.get("weight_block_size", DEFAULT_FP8_BLOCK if method == "fp8" else None)]
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            if weights.get("type") != "float":
                raise InputError(f"The model is already quantized, to integers. {REMEDY}")
            blocks += [weights.get("block_structure"), weights.get("group_size") and (1, weights["group_size"])]
    shapes = [(int(rows), int(columns)) for rows, columns in filter(None, blocks)]
    return [shape for shape in shapes if min(shape) > 0]


def _describe_tensor(
    codes_name: str, scales_name: str, specs: Mapping[str, TensorSpec], declared_blocks: list[BlockShape]
) -> QuantizedTensor:
    codes = specs[codes_name]
    scales = specs[scales_name]
    shape = codes.shape
    is_transposed = codes_name.endswith("_blocks") and len(shape) == 4  # [expert, row, block, byte]
    if is_transposed:
        shape = (*shape[:2], shape[2] * shape[3])
    has_exponent_scales = scales.dtype in EXPONENT_DTYPES
    is_fp4 = codes.dtype in PACKED_DTYPES and has_exponent_scales
    is_fp8 = codes.dtype in FP8_DTYPES and (has_exponent_scales or scales.dtype in UNQUANTIZED_DTYPES)
    if not (is_fp4 or is_fp8) or len(shape) < 2 or 0 in shape:
        raise InputError(f"{codes_name} is already quantized, as {codes.dtype} with {scales.dtype} scales. {REMEDY}")
    if is_fp4:
        shape = (*shape[:-1], 2 * shape[-1])

    *stack_shape, row_count, column_count = shape
    scale_shape = (1,) * len(shape) if scales.element_count == 1 else scales.shape
    scale_shape += (1,) * (len(shape) - len(scale_shape))
    # The block shape cannot be inferred by dividing the two shapes, because the last block may be partial.
    tensor_and_channel_blocks = [(row_count, column_count), (1, column_count), (row_count, 1)]
    blocks = [] if is_fp4 else [*declared_blocks, *tensor_and_channel_blocks]
    for block in [*blocks, *[MX_BLOCK] * has_exponent_scales]:
        grid = (-(-row_count // block[0]), -(-column_count // block[1]))
        if scale_shape in ((*stack_shape, *grid), (*[1] * len(stack_shape), *grid)):
            return QuantizedTensor(codes_name, scales_name, shape, scale_shape, block, is_transposed)
    raise InputError(
        f"{scales_name} has the shape {scales.shape}, which is not one scale per tensor, channel or declared block "
        f"of {shape} weights. Check the model's files against its quantization_config."
    )


def find_quantized_tensors(config: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> dict[str, QuantizedTensor]:
    """Pair the codes of a source with their scales.

    Args:
        config: The source's config.json.
        specs: Its stored tensors by name.

    Returns:
        The quantized tensors, by the names that they have in an unquantized model.

    Raises:
        InputError: The source is quantized in another way, or its scales do not match its codes.
    """
    try:
        blocks = [block for settings in list_quantization_configs(config) for block in _read_block_shapes(settings)]
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"The model's quantization_config is malformed: {error}. Correct it.") from error
    tensors = {}
    for name, spec in specs.items():
        if spec.dtype in UNQUANTIZED_DTYPES:
            continue
        for codes_suffix, scales_suffix, suffix in NAMING_CONVENTIONS:
            stem = name.removesuffix(codes_suffix)
            if name.endswith(codes_suffix) and stem + scales_suffix in specs:
                tensors[stem + suffix] = _describe_tensor(name, stem + scales_suffix, specs, blocks)
                break
    return tensors


def build_dequantized_specs(
    config: Mapping[str, Any], specs: Mapping[str, TensorSpec], quantized: Mapping[str, QuantizedTensor]
) -> dict[str, TensorSpec]:
    """Return the tensors that a source would have if it were not quantized.

    Args:
        config: The source's config.json, which gives their dtype.
        specs: Its stored tensors by name.
        quantized: The result of `find_quantized_tensors`.

    Raises:
        InputError: Codes lack their scales, or a tensor that modifies the weights is unaccounted for.
    """
    paired_names = {name for tensor in quantized.values() for name in (tensor.codes_name, tensor.scales_name)}
    other_specs = {name: spec for name, spec in specs.items() if name not in paired_names}
    for name, spec in other_specs.items():
        if spec.dtype in FP8_DTYPES:
            raise InputError(f"{name} is {spec.dtype}, but the model has no scales for it. Download the model again.")
    if not quantized:
        return other_specs
    for name in other_specs:
        if WEIGHT_MODIFIER_PATTERN.search(name):
            raise InputError(f"The model is already quantized, in a format that has {name}. {REMEDY}")
    dtype = DEQUANTIZED_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "BF16")
    return {name: spec for name, spec in other_specs.items() if not ACTIVATION_SCALE_PATTERN.search(name)} | {
        name: TensorSpec(dtype, tensor.dequantized_shape) for name, tensor in quantized.items()
    }
