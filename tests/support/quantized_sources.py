"""Quantize a saved model to FP8 or MXFP4 as publishers do, and write the weights that the result defines.

The expected weights are computed block by block from the definition, without Tessera's or Transformers' code.
"""

import itertools
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.tiny import edit_json

E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PROJECTION_PATTERN = re.compile(r"layers\..*(proj\w*|\.w[123])(\.weight)?$")
EXPERT_PATTERN = re.compile(r"layers\..*\.experts\.")


def quantize_fp8(weight, block_shape, has_exponent_scales=False):
    """Return E4M3 codes, a float32 scale for each block, and their products. None in `block_shape` is a whole axis."""
    sizes = weight.shape[-2:]
    block_shape = [block or size for block, size in zip(block_shape, sizes, strict=True)]
    starts = [range(0, size, block) for size, block in zip(sizes, block_shape, strict=True)]
    codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty(*weight.shape[:-2], *map(len, starts))
    expected = torch.empty(weight.shape)
    for (row_index, row), (column_index, column) in itertools.product(*map(enumerate, starts)):
        block = (..., slice(row, row + block_shape[0]), slice(column, column + block_shape[1]))
        scale = weight[block].float().abs().amax((-2, -1), keepdim=True) / 448
        scale *= 1 + 7 * torch.rand_like(scale)  # the scales differ, so that a wrong block index changes the weights
        if has_exponent_scales:
            scale = scale.log2().ceil().exp2()
        codes[block] = (weight[block] / scale).to(codes.dtype)
        scales[..., row_index, column_index] = scale[..., 0, 0]
        expected[block] = codes[block].float() * scale
    return codes, scales, expected


def quantize_mxfp4(weight):
    """Return packed E2M1 codes [..., rows, columns / 2], E8M0 bytes [..., rows, columns / 32], and their products."""
    blocks = weight.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    magnitude_codes = ((blocks.abs() / 2**exponents)[..., None] - E2M1_MAGNITUDES).abs().argmin(-1)
    expected = blocks.sign() * E2M1_MAGNITUDES[magnitude_codes] * 2**exponents
    codes = (magnitude_codes + 8 * (blocks < 0)).flatten(-2)
    packed = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return packed, (exponents[..., 0] + 127).to(torch.uint8), expected.flatten(-2)


def _store_fp8_block(name, weight):
    codes, scales, expected = quantize_fp8(weight, (128, 128))
    return {name: codes, f"{name}_scale_inv": scales}, expected


def _store_fp8_tensor(name, weight):
    codes, scales, expected = quantize_fp8(weight, (None, None))
    input_scale_name = name.removesuffix(".weight") + ".input_scale"
    return {name: codes, f"{name}_scale": scales[..., 0, 0], input_scale_name: torch.tensor(0.1)}, expected


def _store_compressed_fp8(block_shape):
    def store(name, weight):
        codes, scales, expected = quantize_fp8(weight, block_shape)
        return {name: codes, f"{name}_scale": scales}, expected

    return store


def _store_compressed_mxfp4(name, weight):
    codes, scales, expected = quantize_mxfp4(weight)
    return {f"{name}_packed": codes, f"{name}_scale": scales}, expected


def _store_mxfp4_experts(name, weight):
    if not EXPERT_PATTERN.search(name):
        return {name: weight}, weight
    codes, scales, expected = quantize_mxfp4(weight.mT)
    return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, expected.mT


def _store_fp8_with_fp4_experts(name, weight):
    """As DeepSeek V4 does: all scales are E8M0, and the experts' codes are E2M1 in int8 tensors."""
    if EXPERT_PATTERN.search(name):
        codes, scales, expected = quantize_mxfp4(weight)
        codes = codes.view(torch.int8)
        scales = scales.view(torch.float8_e8m0fnu)
    else:
        codes, scales, expected = quantize_fp8(weight, (128, 128), has_exponent_scales=True)
        scales = scales.to(torch.float8_e8m0fnu)
    return {name: codes, name.removesuffix(".weight") + ".scale": scales}, expected


def build_compressed_tensors_config(**weights):
    """Return a compressed-tensors `quantization_config` whose one group has the settings `weights`."""
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# For each scheme: a function from a tensor's name and value to its stored tensors and expected value, and the config.
SCHEMES = {
    "fp8_block": (_store_fp8_block, FP8_CONFIG),
    "fp8_tensor": (_store_fp8_tensor, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8_with_fp4_experts": (_store_fp8_with_fp4_experts, FP8_CONFIG | {"scale_fmt": "ue8m0"}),
    "mxfp4": (_store_mxfp4_experts, {"quant_method": "mxfp4"}),
    "compressed_fp8_channel": (_store_compressed_fp8((1, None)), build_compressed_tensors_config(strategy="channel")),
    "compressed_fp8_block": (
        _store_compressed_fp8((64, 96)),
        build_compressed_tensors_config(strategy="block", block_structure=[64, 96]),
    ),
    "compressed_mxfp4": (_store_compressed_mxfp4, build_compressed_tensors_config(num_bits=4, group_size=32)),
}


def quantize_model(directory, scheme, reference_directory=None):
    """Quantize the projections of the model in `directory` in place, and return `directory`.

    Args:
        scheme: A key of SCHEMES.
        reference_directory: If given, receives an unquantized model with the expected weights in float32.
    """
    store, quantization_config = SCHEMES[scheme]
    torch.manual_seed(0)
    stored_tensors = {}
    expected_tensors = {}
    for name, weight in load_file(directory / "model.safetensors").items():
        is_projection = PROJECTION_PATTERN.search(name) and weight.dim() > 1 and not name.endswith("bias")
        tensors, expected_tensors[name] = store(name, weight) if is_projection else ({name: weight}, weight)
        stored_tensors |= tensors
    if reference_directory:
        shutil.copytree(directory, reference_directory)
        _save_tensors(expected_tensors, reference_directory)
    _save_tensors(stored_tensors, directory)
    edit_json(directory / "config.json", quantization_config=quantization_config)
    return directory


def _save_tensors(tensors, directory):
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    (directory / "model.safetensors").unlink()  # the loaded tensors still map the old file
    save_file(copies, directory / "model.safetensors", {"format": "pt"})
