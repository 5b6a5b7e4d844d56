"""Models of Llama 3's shapes and of smaller ones, with random weights."""

import json
from dataclasses import replace
from functools import cache

import torch
from matmul import STATE_BITS, build_random_matrix
from safetensors.torch import save_file
from transformers import LlamaConfig

from tessera.checkpoint.export import finalize_checkpoint
from tessera.checkpoint.manifest import Provenance
from tessera.checkpoint.shard_writer import write_shard
from tessera.encoder.codebook import codebook
from tessera.format.accountant import compute_price, compute_shard_layout
from tessera.format.codebooks import digest_codebook, serialize_codebook
from tessera.format.unit import Unit, serialize_unit
from tessera.models.placement import build_meta_model
from tessera.models.source import SourceModel
from tessera.models.structure import build_inventory

SIZE_FIELDS = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
SIZES = {
    "tiny": (512, 1024, 8, 8, 1024),
    "135M": (576, 1536, 9, 3, 49152),
    "1.3B": (2048, 6144, 32, 8, 49152),
    "8B": (4096, 14336, 32, 8, 128256),
    "70B": (8192, 28672, 64, 8, 128256),
}
PLACEHOLDER_DIGEST = "00" * 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_config(size, layer_count=32, **overrides):
    """Return the configuration with the dimensions of `SIZES[size]`, `layer_count` layers and `overrides`."""
    common_fields = {"max_position_embeddings": 8192, "dtype": "bfloat16", "architectures": ["LlamaForCausalLM"]}
    dimensions = dict(zip(SIZE_FIELDS, SIZES[size], strict=True))
    return LlamaConfig(num_hidden_layers=layer_count, **common_fields, **dimensions | overrides)


def sample_parameter(shape):
    """Return random float32 values of `shape`. Vectors, such as the gains of norms, are near 1."""
    return torch.randn(shape, device=DEVICE) * 0.02 + (len(shape) == 1)


def write_random_model(config, directory):
    """Write a bfloat16 model of `config` into `directory`, with one file for each tensor."""
    config.save_pretrained(directory)
    weight_map = {}
    for index, (name, parameter) in enumerate(build_meta_model(directory).named_parameters()):
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        weight_map[name] = f"{index}.safetensors"
        save_file({name: sample_parameter(parameter.shape).bfloat16()}, directory / weight_map[name])
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@cache
def serialize_random_unit(rung, row_count, column_count):
    """Return a unit of random bits at `rung`, whose cell rates vary as much as a real plan's."""
    family = rung.family
    codebook_digest = digest_codebook(family, serialize_codebook(family, codebook(family, STATE_BITS)))
    stages = []
    for stage_rung in rung.stages:
        matrix = build_random_matrix(stage_rung, row_count, column_count)
        row_scales = (matrix.row_scales / 16).view(torch.int16).numpy()
        column_scales = matrix.column_scales.view(torch.int16).numpy()
        planes = (
            matrix.rates.numpy().ravel(),
            row_scales,
            column_scales if family.rotated else column_scales[:1],
            matrix.words.numpy(),
            None if matrix.scale_indices is None else matrix.scale_indices.numpy().ravel(),
        )
        stages.append(Unit(stage_rung, row_count, column_count, PLACEHOLDER_DIGEST, codebook_digest, *planes))
    return serialize_unit(replace(stages[0], rung=rung, residual_stages=tuple(stages[1:])))


def write_random_checkpoint(model_directory, rung, output_directory, encode_head=False):
    """Write a checkpoint of the model in `model_directory` with random units at `rung`, and return its price."""
    source = SourceModel(str(model_directory))
    inventory = build_inventory(source)

    def get_unit_bytes(name):
        matrix = inventory.matrices[name]
        return serialize_random_unit(rung, matrix.rows, matrix.columns)

    output_directory.mkdir()
    assignment = dict.fromkeys(inventory.layer_matrix_names + ["lm_head"] * encode_head, rung)
    provenance = Provenance(
        source=PLACEHOLDER_DIGEST,
        calibration=PLACEHOLDER_DIGEST,
        calibration_sampled=False,
        encoder=PLACEHOLDER_DIGEST,
        recipe="default" if rung.family.rotated else "plain",
        effort="quick",
        seed=0,
    )
    for filename, specs in compute_shard_layout(inventory, assignment).items():
        write_shard(output_directory / filename, specs, source, get_unit_bytes)
    codebooks = {rung.family: codebook(rung.family, STATE_BITS)}
    finalize_checkpoint(output_directory, source, inventory, assignment, codebooks, provenance)
    return compute_price(inventory, assignment)
