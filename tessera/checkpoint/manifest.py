"""A checkpoint's manifest: its provenance, its units, and digests that cover every byte of it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from tessera.errors import FormatError, InputError
from tessera.format.digests import digest_json, serialize_canonical_json
from tessera.format.inventory import EXPERT, ROLES, Matrix, find_uncovered_tensors, group_by_launch
from tessera.format.plans import Assignment, serialize_assignment
from tessera.format.rungs import Family, Rung
from tessera.format.tensorfile import TensorSpec
from tessera.format.unit import MAX_DIMENSION
from tessera.format.validation import get_typed_field

MANIFEST = "tessera.json"
SCHEMA = "tessera-platform.checkpoint"
VERSION = 1
MODEL_CARD = "README.md"  # copied from the source but not digested, so that users can edit it
# The section of a model card that reports evidence. It applies to one checkpoint, so derived ones drop it.
CARD_EVIDENCE = re.compile(r"<!-- tessera -->.*?<!-- /tessera -->\n*", re.DOTALL)
MAX_MANIFEST_BYTES = 2**29  # a unit takes about 500 bytes, and each of its slices about 130
MAX_RANK_COUNT = 1024
MAX_TENSOR_AXES = 8
ENCODABLE_DTYPES = ("BF16", "F16", "F32", "F64")
# What parsing or indexing raises when JSON has an unexpected structure.
MALFORMED_JSON_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Provenance:
    """The inputs from which a checkpoint was encoded. A value that the checkpoint does not record is empty.

    Attributes:
        source: The digest of the source model.
        calibration: The digest of the calibration tokens.
        calibration_sampled: Whether those tokens were sampled from the model.
        encoder: The encoder identity.
        recipe: The value of --recipe.
        effort: The value of --effort.
        seed: The value of --seed.
    """

    source: str
    calibration: str
    calibration_sampled: bool
    encoder: str
    recipe: str
    effort: str
    seed: int

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the manifest's `provenance`. The keys are part of the stored format."""
        return {
            "source": self.source,
            "calibration": self.calibration,
            "calibration_sampled": self.calibration_sampled,
            "encoder": self.encoder,
            "recipe": self.recipe,
            "effort": self.effort,
            "seed": self.seed,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Parse a `record` that `to_dict` wrote. A missing key raises KeyError, and a wrong type TypeError."""
        return cls(
            source=get_typed_field(record, "source", str),
            calibration=get_typed_field(record, "calibration", str),
            calibration_sampled=get_typed_field(record, "calibration_sampled", bool),
            encoder=get_typed_field(record, "encoder", str),
            recipe=get_typed_field(record, "recipe", str),
            effort=get_typed_field(record, "effort", str),
            seed=get_typed_field(record, "seed", int),
        )


@dataclass(frozen=True)
class Slicing:
    """How a checkpoint is sliced for tensor parallelism, and the whole checkpoint that it was sliced from.

    Attributes:
        ranks: The number of ranks.
        expert_parallel: Whether each rank has whole experts, rather than a slice of every expert.
        whole: The digest of the whole checkpoint.
        whole_rung: Its rung, or empty if its units have different rungs.
        whole_encoded_bytes: Its `Price.encoded_bytes`.
    """

    ranks: int
    expert_parallel: bool
    whole: str
    whole_rung: str
    whole_encoded_bytes: int

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the manifest's `slicing`. The keys are part of the stored format."""
        return {
            "ranks": self.ranks,
            "expert_parallel": self.expert_parallel,
            "whole": self.whole,
            "whole_rung": self.whole_rung,
            "whole_encoded_bytes": self.whole_encoded_bytes,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Parse a `record` that `to_dict` wrote. A missing key raises KeyError, and a wrong type TypeError."""
        return cls(
            ranks=get_typed_field(record, "ranks", int),
            expert_parallel=get_typed_field(record, "expert_parallel", bool),
            whole=get_typed_field(record, "whole", str),
            whole_rung=get_typed_field(record, "whole_rung", str),
            whole_encoded_bytes=get_typed_field(record, "whole_encoded_bytes", int),
        )


@dataclass(frozen=True)
class Manifest:
    """The contents of tessera.json.

    Attributes:
        provenance: The inputs of the encoding.
        rungs: The rung of each unit, by module name.
        matrices: The shape and source location of each unit, by module name.
        replaced: The specs of the source tensors that the units replace.
        headers: The digest of each safetensors file's header, by file name.
        tensors: The digest of each tensor. A unit's digest is its seal.
        files: The digest of every other file, except the model card.
        slicing: Present only in a checkpoint of rank slices.
    """

    provenance: Provenance
    rungs: dict[str, Rung]
    matrices: dict[str, Matrix]
    replaced: dict[str, TensorSpec]
    headers: dict[str, str]
    tensors: dict[str, str]
    files: dict[str, str]
    slicing: Slicing | None = None

    @property
    def ranks(self) -> int:
        """The number of ranks that the checkpoint is sliced for, or 1 if it is whole."""
        return self.slicing.ranks if self.slicing else 1

    @property
    def expert_parallel(self) -> bool:
        return self.slicing is not None and self.slicing.expert_parallel

    @property
    def structure(self) -> str:
        """The value "moe" if any expert is encoded, and otherwise "dense"."""
        return "moe" if any(matrix.role == EXPERT for matrix in self.matrices.values()) else "dense"

    @property
    def digest(self) -> str:
        """The checkpoint's digest, which identifies its exact bytes."""
        return digest_json(self.to_dict())

    @property
    def weights_digest(self) -> str:
        """A digest of the tensors alone. It includes the rungs, because a ladder's terminals share their seals."""
        return digest_json([self.tensors, serialize_assignment(self.rungs)])

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the `content` of tessera.json. The keys are part of the stored format."""
        return {
            "schema": SCHEMA,
            "version": VERSION,
            "provenance": self.provenance.to_dict(),
            "units": {
                name: matrix.to_dict() | {"rung": str(self.rungs[name])} for name, matrix in self.matrices.items()
            },
            "replaced": {name: spec.to_dict() for name, spec in self.replaced.items()},
            "headers": self.headers,
            "tensors": self.tensors,
            "files": self.files,
            **({"slicing": self.slicing.to_dict()} if self.slicing else {}),
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        """Parse the `content` of tessera.json. `read_manifest` validates the result."""
        units = content["units"]
        provenance = Provenance.from_dict(content["provenance"])
        headers, tensors, files = (
            {name: str(digest) for name, digest in content[key].items()} for key in ("headers", "tensors", "files")
        )
        return cls(
            provenance=provenance,
            rungs={name: Rung.parse_stored(unit["rung"], provenance.recipe) for name, unit in units.items()},
            matrices={name: Matrix.from_dict(unit) for name, unit in units.items()},
            replaced={name: TensorSpec.from_dict(spec) for name, spec in content["replaced"].items()},
            headers=headers,
            tensors=tensors,
            files=files,
            slicing=Slicing.from_dict(content["slicing"]) if "slicing" in content else None,
        )

    def to_bytes(self) -> bytes:
        """Serialize to the exact bytes of tessera.json."""
        return serialize_canonical_json({"content": self.to_dict(), "sha256": self.digest}) + b"\n"


def build_quantization_config(assignment: Assignment) -> dict[str, Any]:
    """Return the `quantization_config` entry of config.json for the units in `assignment`."""
    return {"quant_method": "tessera", "schema": SCHEMA, "version": VERSION, "units": serialize_assignment(assignment)}


def describe_malformed_json(error: Exception) -> str:
    """Return the cause to report for `error`. The message of a KeyError is only the key."""
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def validate_launches(manifest: Manifest) -> None:
    """Raise ValueError unless the matrices in `manifest` that are multiplied together are compatible.

    The experts of a launch must have the same shapes, the matrices of a module the same family and stage count, and
    the matrices of a group the same number of columns.
    """
    matrices = manifest.matrices
    for launch, experts in group_by_launch(matrices).items():
        shapes = {tuple((matrices[name].rows, matrices[name].columns) for name in members) for members in experts}
        if len(shapes) > 1:
            raise ValueError(f"the experts of {launch} differ in shape")
    encoding_by_module: dict[str, tuple[Family, int]] = {}
    columns_by_group: dict[str, int] = {}
    for name, matrix in matrices.items():
        encoding = (manifest.rungs[name].family, len(manifest.rungs[name].stages))
        if (
            encoding_by_module.setdefault(matrix.module, encoding) != encoding
            or columns_by_group.setdefault(matrix.group, matrix.columns) != matrix.columns
        ):
            raise ValueError(f"{name} differs from the rest of {matrix.module} in family, stage count or columns")


def _validate_coverage(manifest: Manifest) -> None:
    """Raise ValueError unless the units cover the tensors that they replace, without gaps or overlaps."""
    for name, matrix in manifest.matrices.items():
        has_valid_shape = 0 < matrix.rows <= MAX_DIMENSION and 0 < matrix.columns <= MAX_DIMENSION
        if matrix.role not in ROLES or not has_valid_shape:
            raise ValueError(f"{name} has an invalid role or shape in {matrix.tensor}")
    used_names = {matrix.tensor for matrix in manifest.matrices.values()}
    for name, spec in manifest.replaced.items():
        # The axis count bounds the cost of computing the element count below.
        has_valid_shape = 0 < len(spec.shape) <= MAX_TENSOR_AXES and min(spec.shape) > 0
        if name not in used_names or not has_valid_shape or spec.dtype not in ENCODABLE_DTYPES:
            raise ValueError(f"its units do not match the shape or dtype of {name}")
    if uncovered_names := find_uncovered_tensors(manifest.matrices.values(), manifest.replaced):
        raise ValueError(f"its units do not match the shape of {min(uncovered_names)}, or have an invalid offset")


def _validate_file_names(manifest: Manifest) -> None:
    for name in (*manifest.headers, *manifest.files):
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not name.isprintable():
            raise ValueError(f"the file name {name!r} is not a path inside the checkpoint")


def _parse_manifest(data: bytes) -> Manifest:
    document = json.loads(data)
    content = document["content"]
    if digest_json(content) != document["sha256"]:
        raise ValueError("it does not match its digest")
    if (content["schema"], content["version"]) != (SCHEMA, VERSION):
        raise ValueError(f"it is {content['schema']} {content['version']}; this release reads {SCHEMA} {VERSION}")
    manifest = Manifest.from_dict(content)
    if not manifest.matrices or manifest.to_bytes() != data:
        raise ValueError("its bytes are not in their canonical form, as happens when line endings are converted")
    if manifest.slicing and not 1 < manifest.ranks <= MAX_RANK_COUNT:
        raise ValueError(f"it is not sliced for 2 to {MAX_RANK_COUNT} ranks")
    _validate_coverage(manifest)
    validate_launches(manifest)
    _validate_file_names(manifest)
    return manifest


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest of the checkpoint in `directory`. No other file is read.

    Raises:
        FormatError: The manifest is missing, too large, corrupt or invalid.
    """
    path = directory / MANIFEST
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES or not path.is_file():
            raise ValueError(f"it is not a file of at most {MAX_MANIFEST_BYTES >> 20} MiB")
        return _parse_manifest(path.read_bytes())
    except (OSError, InputError, *MALFORMED_JSON_ERRORS) as error:
        raise FormatError(f"The manifest {path} cannot be used: {describe_malformed_json(error)}.") from error
