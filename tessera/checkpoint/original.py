"""Reading a checkpoint of tessera-quant 0.1.0 into the same structures as a Tessera checkpoint.

That format has no checkpoint manifest, so one is derived from the config and the digests of the contents.
"""

import mmap
import struct
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tessera.checkpoint.contents import Contents, StoredUnit, merge_tensor_data, require_intact
from tessera.checkpoint.manifest import (
    MALFORMED_JSON_ERRORS,
    MODEL_CARD,
    Manifest,
    Provenance,
    describe_malformed_json,
    validate_launches,
)
from tessera.errors import FormatError, InputError
from tessera.format.column_unit import ORIGINAL_FAMILIES, ColumnUnit
from tessera.format.digests import digest_bytes, digest_file, digest_json
from tessera.format.documents import read_json_object
from tessera.format.inventory import EXPERT, LAYER, Matrix
from tessera.format.original import FRAME_MAGIC, SCHEMA_VERSION, UNIT_MAGIC, parse_column_unit, parse_frame
from tessera.format.rungs import Rung
from tessera.format.tensorfile import TensorFile, TensorSpec
from tessera.models.side_files import find_side_files
from tessera.models.source import CONFIG_FILE, list_weight_files

INPUT_SCALE = "trellis_input_global_scale"  # the name of an NVFP4 module's static activation scale
MIN_INPUT_SCALE = 2**-40
MAX_INPUT_SCALE = 2**40
RESERVED_SUFFIXES = (".wire_bytes", ".wire", f".{INPUT_SCALE}", ".unit")  # of tensors that the config must declare
SCHEMES = {  # for each grid, the config's family, body and plane
    "E4M3": ("TESSERA_FP8", "WINDOW", "CHANNEL"),
    "BF16": ("TESSERA_BF16", "WINDOW", "CHANNEL"),
    "E2M1x2": ("TESSERA_NVFP4", "TCQ", "LUT"),
}
# For each group of an expert in the config: its projections, each with its alternative name.
EXPERT_PROJECTIONS = {"w13": {"gate_proj": "w1", "up_proj": "w3"}, "w2": {"down_proj": "w2"}}
UNCHECKED_FIELDS_NOTE = "this format has no digest for a unit's name, global scale and scale table"
CONFIG_DTYPES = {"float32": "F32", "float16": "F16"}  # any other is BF16


class _Role(NamedTuple):
    """A member of a fused module, as its scheme lists it. `name` is a projection, such as "q_proj"."""

    name: str
    rows: int
    q256: int


@dataclass(frozen=True)
class _DeclaredMember:
    """A unit that the config declares. `role` is its name within its frame."""

    role: str
    module_name: str
    matrix: Matrix
    q256: int


@dataclass(frozen=True)
class _DeclaredFrame:
    """A tensor that the config declares to be a fused frame. `grid` is a key of `SCHEMES`."""

    tensor: str
    grid: str
    members: list[_DeclaredMember]

    @property
    def input_scale_tensor(self) -> str | None:
        """The tensor with the activation scale, which only NVFP4 has."""
        return f"{self.tensor.rpartition('.')[0]}.{INPUT_SCALE}" if self.grid == "E2M1x2" else None


def read_standalone_units(path: Path) -> dict[str, ColumnUnit]:
    """Read `path` if it is the file of one tessera-quant unit or frame.

    Returns:
        The units, keyed by the name of the tensor that each decodes to. Empty for any other kind of path.

    Raises:
        InputError: The file cannot be read.
        FormatError: The file has the magic bytes or the suffix of this format, but is invalid.
    """
    if not path.is_file():
        return {}
    try:
        with path.open("rb") as file:
            magic = file.read(len(UNIT_MAGIC))
            if magic not in (UNIT_MAGIC, FRAME_MAGIC) and path.suffix != ".tessera":
                return {}
            # An empty file cannot be mapped.
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if magic else b"")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if magic == FRAME_MAGIC:
        return {f"{name}.weight": unit for name, unit in parse_frame(data, f"The frame {path} cannot be used").items()}
    return {"weight": parse_column_unit(data, f"The unit {path} cannot be used")}


def is_original_checkpoint(directory: Path) -> bool:
    """Return whether `directory` has the config of a tessera-quant serving export.

    Raises:
        FormatError: It has tessera-quant's archival layout, which is not supported.
    """
    if (directory / "tessera_config.json").exists():
        raise FormatError(
            f"{directory} has tessera-quant's archival layout, which is not read. Use its serving export."
        )
    if not (directory / CONFIG_FILE).is_file():
        return False
    config = read_json_object(directory / CONFIG_FILE).get("quantization_config")
    return isinstance(config, dict) and config.get("quant_method") == "tessera" and "schema" not in config


def _parse_roles(scheme: Mapping[str, Any]) -> list[_Role]:
    entries = scheme["roles"]
    rates = scheme["q256"] if isinstance(scheme["q256"], list) else [scheme["q256"]] * len(entries)
    roles = [_Role(name, rows, q256) for (name, rows), q256 in zip(entries, rates, strict=True)]
    has_valid_types = all(list(map(type, (*role, scheme["columns"]))) == [str, int, int, int] for role in roles)
    if (
        not has_valid_types
        or sum(role.rows for role in roles) != scheme["rows"]
        or len({role.name for role in roles}) != len(roles)
    ):
        raise ValueError("the roles of a module are invalid, or their rows do not add up to the module's")
    return roles


def _parse_dense_frame(target: str, scheme: Mapping[str, Any], data: Mapping[str, memoryview]) -> _DeclaredFrame:
    """Return the frame that `scheme` declares for the dense module `target`."""
    tensor = f"{target}.wire_bytes"
    require_intact(tensor in data, f"The tensor {tensor} is missing")
    require_intact(
        len(data[tensor]) == scheme["wire_bytes"], f"The length of {tensor} differs from wire_bytes in {CONFIG_FILE}"
    )
    members = []
    for role in _parse_roles(scheme):
        name = ".".join([*target.split(".")[:-1], role.name])
        matrix = Matrix(
            role.rows, scheme["columns"], f"{name}.weight", offset=0, transposed=False, group=target, role=LAYER
        )
        members.append(_DeclaredMember(role.name, name, matrix, role.q256))
    return _DeclaredFrame(tensor, scheme["grid"], members)


def _parse_expert_frames(
    target: str, scheme: Mapping[str, Any], data: Mapping[str, memoryview]
) -> Iterator[_DeclaredFrame]:
    """Yield the frames that `scheme` declares for the routed experts `target`: one for each expert's projection."""
    groups = {key: scheme["groups"][key] for key in EXPERT_PROJECTIONS}
    roles = {key: _parse_roles(group) for key, group in groups.items()}
    intermediate_size = groups["w2"]["columns"]
    hidden_size = groups["w2"]["rows"]
    shapes = [(role.name, role.rows, groups[key]["columns"]) for key in groups for role in roles[key]]
    expected_shapes = [
        ("gate_proj", intermediate_size, hidden_size),
        ("up_proj", intermediate_size, hidden_size),
        ("down_proj", hidden_size, intermediate_size),
    ]
    if scheme["grid"] != "E4M3" or scheme["experts"] < 1 or shapes != expected_shapes:
        raise ValueError(f"{target} is not a stack of FP8 experts with gate, up and down projections")
    for key, group in groups.items():
        max_frame_bytes = 0
        for expert in (f"{target}.{index}" for index in range(scheme["experts"])):
            for role in roles[key]:
                name = f"{expert}.{role.name}"
                alternative_name = f"{expert}.{EXPERT_PROJECTIONS[key][role.name]}"
                stored_name = alternative_name if f"{alternative_name}.wire" in data else name
                tensor = f"{stored_name}.wire"
                require_intact(tensor in data, f"The tensor {tensor} is missing")
                max_frame_bytes = max(max_frame_bytes, len(data[tensor]))
                matrix = Matrix(
                    rows=role.rows,
                    columns=group["columns"],
                    tensor=f"{stored_name}.weight",
                    offset=0,
                    transposed=False,
                    group=f"{expert}.gate_up_proj" if key == "w13" else name,
                    role=EXPERT,
                )
                yield _DeclaredFrame(tensor, scheme["grid"], [_DeclaredMember(role.name, name, matrix, role.q256)])
        require_intact(
            max_frame_bytes == group["wire_stride"],
            f"The length of the longest frame of {target} differs from wire_stride in {CONFIG_FILE}",
        )


def _parse_declared_frames(
    quantization_config: Mapping[str, Any], data: Mapping[str, memoryview]
) -> Iterator[_DeclaredFrame]:
    """Yield each frame in `quantization_config`. A malformed config raises one of `MALFORMED_JSON_ERRORS`."""
    _, minor_version = SCHEMA_VERSION
    if quantization_config.get("schema_minor", minor_version) < minor_version:
        raise ValueError("it uses a feature that this release does not read (older schema)")
    listed_modules = set(quantization_config.get("ignore", ()))
    for group in quantization_config["config_groups"].values():
        scheme = group["scheme"]
        if SCHEMES.get(scheme["grid"]) != (scheme["family"], scheme["body"], scheme["plane"]):
            raise ValueError("a module's family, grid, body and plane are not those of FP8, BF16 or NVFP4")
        structure = scheme.get("structure", "dense")
        if structure not in ("dense", "routed_moe"):
            raise ValueError("a module's structure is neither dense nor routed_moe")
        for target in group["targets"]:
            if target in listed_modules:
                raise ValueError(f"{target} is listed twice in its targets and its ignore list")
            listed_modules.add(target)
            if structure == "dense":
                yield _parse_dense_frame(target, scheme, data)
            else:
                yield from _parse_expert_frames(target, scheme, data)


def _read_frame(
    frame: _DeclaredFrame, data: Mapping[str, memoryview], specs: Mapping[str, TensorSpec]
) -> list[ColumnUnit]:
    """Parse the tensor of `frame`, check it against the declaration, and return its units with any input scale."""
    units = parse_frame(data[frame.tensor], f"The frame {frame.tensor} cannot be used")
    actual = [(role, unit.rung.family, unit.rung.q256, unit.rows, unit.columns) for role, unit in units.items()]
    expected = [
        (member.role, ORIGINAL_FAMILIES[frame.grid], member.q256, member.matrix.rows, member.matrix.columns)
        for member in frame.members
    ]
    require_intact(actual == expected, f"{frame.tensor} and {CONFIG_FILE} disagree")
    scale_tensor = frame.input_scale_tensor
    if scale_tensor is None:
        return list(units.values())
    spec = specs.get(scale_tensor)
    require_intact(spec and spec.dtype == "F32" and spec.element_count == 1, f"The tensor {scale_tensor} is missing")
    (input_scale,) = struct.unpack("<f", data[scale_tensor])
    require_intact(
        MIN_INPUT_SCALE <= input_scale <= MAX_INPUT_SCALE,
        f"{scale_tensor} is {input_scale:g}, which is not a positive number from {MIN_INPUT_SCALE:.1g} to "
        f"{MAX_INPUT_SCALE:.1g}",
    )
    return [replace(unit, input_scale=input_scale) for unit in units.values()]


def _build_provenance(frame_units: Sequence[Sequence[ColumnUnit]]) -> Provenance:
    """This format records only each unit's encoder. If they differ, the identity is the digest of their list."""
    encoders = sorted({unit.encoder for units in frame_units for unit in units})
    encoder = encoders[0] if len(encoders) == 1 else digest_json(encoders)
    return Provenance(
        source="", calibration="", calibration_sampled=False, encoder=encoder, recipe="", effort="", seed=0
    )


def read_original_checkpoint(directory: Path) -> Contents:
    """Read the tessera-quant checkpoint in `directory`, with every check that the format allows.

    Raises:
        FormatError: The checkpoint is damaged or inconsistent, or uses an unsupported feature.
    """
    config_path = directory / CONFIG_FILE
    config = read_json_object(config_path)
    paths = list_weight_files(directory)
    for path in paths:
        require_intact(path.is_file(), f"{path} is missing")
    files = {path.name: TensorFile(path) for path in paths}
    data = merge_tensor_data(files)
    specs = {name: spec for file in files.values() for name, spec in file.specs.items()}
    try:
        frames = list(_parse_declared_frames(config["quantization_config"], data))
        dtype = CONFIG_DTYPES.get(config.get("dtype") or config.get("torch_dtype", ""), "BF16")
    except MALFORMED_JSON_ERRORS as error:
        cause = describe_malformed_json(error)
        raise FormatError(f"The quantization_config in {config_path} cannot be used: {cause}.") from error
    require_intact(frames, f"{config_path} declares no encoded module")

    scale_tensors = {frame.input_scale_tensor for frame in frames}
    other_tensors = sorted(data.keys() - {frame.tensor for frame in frames})
    for name in other_tensors:
        is_allowed = name in scale_tensors or not name.endswith(RESERVED_SUFFIXES)
        require_intact(is_allowed, f"{CONFIG_FILE} does not declare {name}")
    with ThreadPoolExecutor() as pool:
        frame_units = list(pool.map(lambda frame: _read_frame(frame, data, specs), frames))
        other_digests = pool.map(digest_bytes, (data[name] for name in other_tensors))
        tensor_digests = dict(zip(other_tensors, other_digests, strict=True))

    units: dict[str, dict[str, StoredUnit]] = {}
    matrices: dict[str, Matrix] = {}
    rungs: dict[str, Rung] = {}
    for frame, member_units in zip(frames, frame_units, strict=True):
        tensor_digests[frame.tensor] = digest_json([unit.digest for unit in member_units])
        for member, unit in zip(frame.members, member_units, strict=True):
            name = member.module_name
            require_intact(
                name not in units and member.matrix.tensor not in data, f"{member.matrix.tensor} is stored twice"
            )
            units[name] = {frame.tensor: unit}
            matrices[name] = member.matrix
            rungs[name] = unit.rung
    manifest = Manifest(
        provenance=_build_provenance(frame_units),
        rungs=rungs,
        matrices=matrices,
        replaced={matrix.tensor: TensorSpec(dtype, (matrix.rows, matrix.columns)) for matrix in matrices.values()},
        headers={name: digest_bytes(file.header) for name, file in files.items()},
        tensors=tensor_digests,
        files={name: digest_file(path) for name, path in find_side_files(directory).items() if name != MODEL_CARD},
    )
    try:
        validate_launches(manifest)
    except ValueError as error:
        raise FormatError(f"The modules of {directory} cannot be used: {error}.") from error
    return Contents(manifest, config, files, units, codebooks={})
