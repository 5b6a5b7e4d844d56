"""Random units and checkpoints in tessera-quant's format. Any bits are a valid body, so no encoder is needed."""

import hashlib
import json
import struct
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tessera.checkpoint.decode import build_column_matrix
from tessera.checkpoint.original import INPUT_SCALE, SCHEMES
from tessera.format.original import parse_column_unit
from tessera.format.original_manifest import GRID_DESCRIPTORS, PLANE_TYPES, SCHEMA

VECTORS = Path(__file__).parents[3] / "shared/reference-v1/vectors"
DEFAULT_WINDOW_BITS = 8
ENCODER_IDENTITY = bytes(range(32))
SCALE_TABLE = bytes(range(0x28, 0x38))  # 16 ascending E4M3 values
GLOBAL_SCALE = Fraction(1, 16)
# For `convert_to_original_format`.
LLAMA_MODULES = {
    "model.layers.0.self_attn.qkv_proj": ("E4M3", 1088, ["q_proj", "k_proj", "v_proj"]),
    "model.layers.0.self_attn.o_proj": ("BF16", 1792, ["o_proj"]),
    "model.layers.1.mlp.gate_up_proj": ("E2M1x2", 896, ["gate_proj", "up_proj"]),
    "model.layers.1.mlp.down_proj": ("E2M1x2", 896, ["down_proj"]),
}


def pack_uints(*values):
    """Pack `values` as unsigned LEB128 varints."""
    return b"".join(
        bytes([value & 0x7F | 0x80]) + pack_uints(value >> 7) if value > 0x7F else bytes([value]) for value in values
    )


def pack_sequence(values):
    return pack_uints(len(values), *values)


def pack_blob(data):
    return pack_uints(len(data)) + data


def pack_ratio(value):
    """Pack a positive `value` as a zigzag-coded numerator and a denominator."""
    return pack_uints(2 * Fraction(value).numerator, Fraction(value).denominator)


def compute_sha256(data):
    return hashlib.sha256(data).digest()


def make_random_planes(grid, q256, rows, columns, window_bits=DEFAULT_WINDOW_BITS, seed=0):
    """Return (element counts, bytes) for each plane by name, in stored order."""
    rng = np.random.default_rng(seed)
    run_boundaries = [*range(0, columns, 256), columns]
    if grid == "E2M1x2":
        bit_offsets = [rows * 15 // 4 * column for column in run_boundaries]
    else:
        bit_offsets = [rows * (column * q256 // 256) for column in run_boundaries]
    bit_count = bit_offsets[-1]
    body = bytearray(rng.bytes(-(-bit_count // 8)))
    body[-1] &= 0xFF00 >> (bit_count % 8 or 8)  # clears the padding bits
    planes = dict.fromkeys(PLANE_TYPES, ([0], b""))
    planes["COMPLETION"] = ([], b"")
    planes["BODY"] = (np.diff(bit_offsets).tolist(), bytes(body))
    if grid == "E2M1x2":
        alphabet = ([256], rng.permutation(256).astype("u1").tobytes())
        block_count = rows * columns // 16
        scale_indices = ([block_count], rng.bytes(block_count // 2))
        return planes | {"ALPHABET": alphabet, "DESCENDANT": alphabet, "SCALE_REFINE": scale_indices}
    values = torch.from_numpy(rng.standard_normal(2**window_bits))
    table = values.to(torch.bfloat16 if grid == "BF16" else torch.float8_e4m3fn).view(torch.uint8).numpy().tobytes()
    row_scales = rng.uniform(0.5, 1.5, rows).astype("<f2").tobytes()
    return planes | {"ALPHABET": ([len(table)], table), "DIAG_SV": ([rows], row_scales)}


def build_profile(grid, q256, window_bits):
    """Return the string that describes a unit's code and grid, whose digest its manifest stores."""
    if grid == "E2M1x2":
        code = "conv:m=6,g=0o133,0o171|forest:build_forest/value-order-dyadic|rates:7"
        return f"{SCHEMA}|{code}|grid:{GRID_DESCRIPTORS[grid]}|trellis:span=2|scale:lut"
    rates = ",".join(map(str, sorted({q256 // 256, -(-q256 // 256)})))
    reach = "|reach:channel_sigma=1.0" if grid == "BF16" else ""
    return f"{SCHEMA}|body:window,L={window_bits}|rates:{rates}|grid:{GRID_DESCRIPTORS[grid]}|scale:channel{reach}"


def pack_plane_descriptor(plane_type, counts, plane_digest):
    kind, index_domain, element_bits, granularity, element_type = plane_type
    # Inline storage (0), MSB-first bit order (0), and an alignment of 1.
    layout = pack_uints(kind, index_domain, 0, element_bits, 0, 1, granularity)
    offsets = [0, *accumulate(counts)][:-1]
    return layout + pack_sequence(counts) + pack_sequence(offsets) + pack_uints(element_type) + plane_digest


def build_unit_file(
    grid, q256, rows, columns, window_bits=DEFAULT_WINDOW_BITS, seed=0, planes=(), digest=compute_sha256, **overrides
):
    """Serialize a random unit.

    Args:
        planes: Replacements for entries of `make_random_planes`, applied before the digests are computed.
        digest: The hash function for the planes and the payload.
        overrides: Replacements for the packed fields of the manifest, by name.
    """
    is_window_code = grid != "E2M1x2"
    planes = make_random_planes(grid, q256, rows, columns, window_bits, seed) | dict(planes)
    payload = b"".join(data for _, data in planes.values())
    descriptors = {
        name: pack_plane_descriptor(PLANE_TYPES[name], counts, digest(data)) for name, (counts, data) in planes.items()
    }
    terminal = (
        pack_sequence([sum(counts) for counts, _ in planes.values()])
        + pack_uints(len(payload))
        + pack_ratio(Fraction(8 * len(payload), rows * columns))
        + digest(payload)
    )
    fields = {
        "schema": pack_blob(SCHEMA.encode()),
        "profile": compute_sha256(build_profile(grid, q256, window_bits).encode()),
        "name": pack_blob(b"unit"),
        "root": pack_uints(q256 if is_window_code else 1792),
        "rotation": pack_uints(0),
        "container": pack_uints(1),
        "shape": pack_uints(rows, columns),
        "geometry": pack_uints(256, 32, 16),
        "parameters": pack_uints(rows * columns),
        "arrangement": pack_uints(0),
        "plane_count": pack_uints(9),
        **descriptors,
        "terminals": pack_uints(1),
        "slot": pack_blob(b"t-nvfp4"),
        "clip": pack_uints(0),
        "terminal": terminal,
        "payload_digest": digest(payload),
        "span": pack_uints(1 if is_window_code else 2),
        "scale_kind": pack_uints(2) if is_window_code else pack_uints(1) + pack_blob(SCALE_TABLE),
        "scale": pack_ratio(GLOBAL_SCALE),
        "body_kind": pack_uints(1, window_bits) if is_window_code else pack_uints(0, 0),
        "shard": pack_uints(0),
        "reach": pack_uints(1, 0, 0, 1) + pack_ratio(1) if grid == "BF16" else pack_uints(0),
        "encoder": pack_uints(1) + ENCODER_IDENTITY,
    }
    manifest = b"".join((fields | overrides).values())
    return struct.pack("<8s2H3I", b"\x89TESSERA", 1, 7, 24, len(manifest), len(payload)) + manifest + payload


def build_frame_file(members):
    """Serialize a fused frame of `members`, each a tuple (name, rows, serialized unit)."""
    records = (struct.pack("<HIQ", len(name), rows, len(unit)) + name.encode() for name, rows, unit in members)
    return b"".join([b"TSRFUSE1", bytes([1, len(members)]), *records, *(unit for _, _, unit in members)])


def make_column_unit(*arguments, **options):
    """Return a random ColumnUnit. The arguments are those of `build_unit_file`."""
    return parse_column_unit(bytearray(build_unit_file(*arguments, **options)), "unit")


def make_column_matrix(*arguments, **options):
    """Return a random ColumnMatrix. The arguments are those of `build_unit_file`."""
    return build_column_matrix(make_column_unit(*arguments, **options))


def convert_to_original_format(directory, modules):
    """Replace modules of the model in `directory` by random frames, and return `directory`.

    Args:
        modules: For each fused module's name, a tuple (grid, q256, member roles).
    """
    tensors = load_file(directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    groups = {}
    for target, (grid, q256, roles) in modules.items():
        shapes = {role: tensors.pop(f"{target.rpartition('.')[0]}.{role}.weight").shape for role in roles}
        members = [
            (role, shapes[role][0], build_unit_file(grid, q256, *shapes[role], seed=index))
            for index, role in enumerate(roles)
        ]
        frame = bytearray(build_frame_file(members))
        tensors[f"{target}.wire_bytes"] = torch.frombuffer(frame, dtype=torch.uint8)
        if grid == "E2M1x2":
            tensors[f"{target}.{INPUT_SCALE}"] = torch.tensor([37.5])
        scheme = dict(zip(("family", "body", "plane"), SCHEMES[grid], strict=True)) | {
            "grid": grid,
            "q256": q256,
            "rows": sum(rows for _, rows, _ in members),
            "columns": shapes[roles[0]][1],
            "wire_bytes": len(frame),
            "roles": [(role, rows) for role, rows, _ in members],
        }
        groups[target] = {"targets": [target], "scheme": scheme}
    config["quantization_config"] = {"quant_method": "tessera", "config_groups": groups, "ignore": ["lm_head"]}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # they map the file to be overwritten
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def is_bitwise_equal(actual, expected):
    """Compare two float32 tensors by their bits, which distinguishes the signs of zero."""
    return actual.dtype == expected.dtype and torch.equal(actual.view(torch.int32), expected.view(torch.int32))
