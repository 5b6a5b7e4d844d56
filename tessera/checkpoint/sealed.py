"""Reading a checkpoint in Tessera's own format, and verifying every byte against its manifest."""

import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tessera.checkpoint.contents import Contents, StoredUnit, merge_tensor_data, require_intact
from tessera.checkpoint.manifest import MANIFEST, Manifest, build_quantization_config, read_manifest
from tessera.errors import FormatError, InputError
from tessera.format.accountant import CODEBOOKS_FILE
from tessera.format.codebooks import digest_codebook, parse_codebook
from tessera.format.digests import digest_bytes, digest_file
from tessera.format.documents import read_json_object
from tessera.format.import_guard import remove_import_guard
from tessera.format.rungs import Family
from tessera.format.slices import gather_region, is_region_covered
from tessera.format.tensorfile import TensorFile
from tessera.format.unit import Unit, get_seal, parse_unit
from tessera.models.side_files import require_contained_file
from tessera.models.source import CONFIG_FILE, INDEX_FILE, list_weight_files

# Files that Transformers reads if they exist, so the manifest must list them. Others, such as notes, may be added.
LOADABLE_FILE_PATTERNS = (
    "*.safetensors",
    "*.jinja",
    "*/*.jinja",
    "*_config.json",
    "*token*.json",
    "*.model",
    "chat_template.json",
    "vocab.*",
    "merges.txt",
)
SLICE_NAME_PATTERN = re.compile(r"(.*)\.rank([0-9]{1,4})-[0-9]\.unit")


def format_rank_file_name(rank: int, rank_count: int) -> str:
    """Return the name of the file with the slices of `rank`, one of `rank_count`."""
    return f"rank-{rank}-of-{rank_count}.safetensors"


def format_slice_name(module: str, rank: int, index: int) -> str:
    """Return the tensor name of slice number `index` of `module` on `rank`."""
    return f"{module}.rank{rank}-{index}.unit"


def parse_unit_name(tensor: str) -> tuple[str, int | None]:
    """Return the module of a unit's `tensor`, and its rank if it is a slice. Any other name is returned unchanged."""
    if match := SLICE_NAME_PATTERN.fullmatch(tensor):
        return match[1], int(match[2])
    return tensor.removesuffix(".unit"), None


def validate_rank(directory: Path, stored_rank_count: int, rank: int, rank_count: int) -> None:
    """Raise InputError unless `rank` of `rank_count` can load the checkpoint in `directory`.

    A whole checkpoint (`stored_rank_count` of 1) suits any number of ranks, and a single rank can load any checkpoint.
    """
    if 1 in (stored_rank_count, rank_count):
        return
    if rank_count != stored_rank_count:
        raise InputError(
            f"{directory} is sliced for {stored_rank_count} ranks, not {rank_count}. "
            f"Serve it on {stored_rank_count}, or serve the whole checkpoint."
        )
    if rank not in range(rank_count):
        raise InputError(f"{directory} has ranks 0 to {rank_count - 1}, and no rank {rank}.")


def _list_skipped_ranks(directory: Path, manifest: Manifest, rank: tuple[int, int] | None) -> set[int]:
    """Return the ranks whose files are not read when `rank`, an (index, count) pair, opens the checkpoint."""
    if rank is None:
        return set()
    rank_index, rank_count = rank
    validate_rank(directory, manifest.ranks, rank_index, rank_count)
    return set() if 1 in (manifest.ranks, rank_count) else set(range(rank_count)) - {rank_index}


def _verify_files(directory: Path, manifest: Manifest, skipped_files: Collection[str]) -> None:
    """Check that the listed files exist, that no loadable file is unlisted, and that side files match their digests."""
    listed_files = {*manifest.files, *manifest.headers}
    for name in sorted({CONFIG_FILE, INDEX_FILE, CODEBOOKS_FILE} | listed_files):
        is_present = name in listed_files and (name in skipped_files or (directory / name).is_file())
        require_intact(is_present, f"{directory / name} is missing")
    for pattern in LOADABLE_FILE_PATTERNS:
        for path in directory.glob(pattern):
            if not path.name.startswith(".") and path.relative_to(directory).as_posix() not in listed_files:
                raise FormatError(
                    f"{path} is not part of the checkpoint, and a loader would read it. Move it elsewhere."
                )
    for name, expected_digest in manifest.files.items():
        digest = digest_file(require_contained_file(directory, name))
        require_intact(digest == expected_digest, f"{directory / name} does not match its digest")
    for path in list_weight_files(directory):
        require_intact(
            path.name in manifest.headers, f"{INDEX_FILE} names {path.name}, which is not part of the checkpoint"
        )


def _verify_headers(
    directory: Path, manifest: Manifest, files: Mapping[str, TensorFile], expected_tensors: Collection[str]
) -> None:
    """Check that `files` contain exactly `expected_tensors`, each slice in its rank's file, under intact headers."""
    file_by_tensor = {tensor: name for name, file in files.items() for tensor in file.specs}
    for tensor in sorted({*expected_tensors, *file_by_tensor}):
        module, rank = parse_unit_name(tensor)
        require_intact(tensor in file_by_tensor, f"The tensor {tensor} is missing from {directory}")
        is_unit = module != tensor
        is_declared = tensor in expected_tensors and (not is_unit or module in manifest.matrices)
        require_intact(is_declared and tensor not in manifest.replaced, f"The tensor {tensor} is not in the manifest")
        if rank is not None:
            expected_file = format_rank_file_name(rank, manifest.ranks)
            require_intact(
                rank < manifest.ranks and file_by_tensor[tensor] == expected_file, f"{tensor} is in a wrong file"
            )
    for name, file in files.items():
        is_intact = digest_bytes(file.header) == manifest.headers.get(name)
        require_intact(is_intact, f"The header of {directory / name} does not match its digest")


def _read_unit(
    tensor: str, data: memoryview, path: Path, manifest: Manifest, codebook_digests: Mapping[Family, str]
) -> Unit:
    """Parse `data`, the unit `tensor` of the file at `path`, and check it against `manifest` and its codebook."""
    module, rank = parse_unit_name(tensor)
    unit = parse_unit(data, f"The unit {tensor} is damaged, in {path}")
    require_intact(get_seal(data) == manifest.tensors[tensor], f"{tensor} is not the unit that was exported, in {path}")
    matrix = manifest.matrices[module]
    whole = unit.origin or unit
    require_intact(
        unit.rung == manifest.rungs[module]
        and (whole.rows, whole.columns) == (matrix.rows, matrix.columns)
        and (unit.origin is None) == (rank is None)
        and unit.codebook == codebook_digests[unit.rung.family],
        f"{tensor} and {MANIFEST} disagree",
    )
    return unit


def _verify_unit_consistency(manifest: Manifest, units: Mapping[str, Mapping[str, Unit]], has_all_ranks: bool) -> None:
    """Check that each module's slices form one unit, and that the matrices of a group share their column scales."""
    group_column_scales: dict[tuple[str, range], bytes] = {}
    for name, matrix in manifest.matrices.items():
        parts = list(units[name].values())
        rows = range(matrix.rows)
        columns = range(matrix.columns)
        require_intact(
            not has_all_ranks or is_region_covered((part.region for part in parts), rows, columns),
            f"The tensor {name}.unit is missing, or some of its slices are",
        )
        origin_seals = {part.origin.seal if part.origin else None for part in parts}
        require_intact(len(origin_seals) <= 1, f"{name} has slices of different units")
        if has_all_ranks and sum(part.rows * part.columns for part in parts) > matrix.rows * matrix.columns:
            gather_region(parts, rows, columns)  # raises if the slices differ where they overlap
        for part in parts:
            _, part_columns = part.region
            scales = b"".join(stage.column_scales.tobytes() for stage in part.stages)
            expected_scales = group_column_scales.setdefault((matrix.group, part_columns), scales)
            require_intact(scales == expected_scales, f"{name} lacks the column scales of {matrix.group}")


def read_sealed_checkpoint(directory: Path, rank: tuple[int, int] | None) -> Contents:
    """Read and verify a checkpoint, using all cores.

    Args:
        directory: The checkpoint's directory.
        rank: (rank index, rank count), to skip the files of other ranks. None reads all files.

    Raises:
        FormatError: The checkpoint is damaged.
        InputError: `rank` does not match the checkpoint's slicing.
    """
    manifest = read_manifest(directory)
    skipped_ranks = _list_skipped_ranks(directory, manifest, rank)
    skipped_files = {format_rank_file_name(skipped_rank, manifest.ranks) for skipped_rank in skipped_ranks}
    _verify_files(directory, manifest, skipped_files)
    config = read_json_object(directory / CONFIG_FILE)
    require_intact(
        config.get("quantization_config") == build_quantization_config(manifest.rungs),
        f"{CONFIG_FILE} and {MANIFEST} list different units",
    )

    files = {name: TensorFile(directory / name) for name in sorted({CODEBOOKS_FILE, *manifest.headers} - skipped_files)}
    data = merge_tensor_data(files)
    expected_tensors = {tensor for tensor in manifest.tensors if parse_unit_name(tensor)[1] not in skipped_ranks}
    _verify_headers(directory, manifest, files, expected_tensors)
    paths = {tensor: directory / name for name, file in files.items() for tensor in file.specs}
    file_by_tensor = {tensor: file for file in files.values() for tensor in file.specs}
    families = {rung.family for rung in manifest.rungs.values()}

    def verify_tensor(tensor: str) -> None:
        is_intact = digest_bytes(data[tensor]) == manifest.tensors[tensor]
        require_intact(is_intact, f"The tensor {tensor} does not match its digest, in {paths[tensor]}")
        file_by_tensor[tensor].release_tensor_pages(tensor)

    def read_unit(tensor: str) -> Unit:
        unit = _read_unit(tensor, data[tensor], paths[tensor], manifest, codebook_digests)
        file_by_tensor[tensor].release_tensor_pages(tensor)
        return unit

    units: dict[str, dict[str, Unit]] = {name: {} for name in manifest.matrices}
    with ThreadPoolExecutor() as pool:
        list(pool.map(verify_tensor, (tensor for tensor in data if not tensor.endswith(".unit"))))
        codebooks = {family: parse_codebook(family, files[CODEBOOKS_FILE]) for family in families}
        codebook_digests = {family: digest_codebook(family, data) for family in families}
        unit_tensors = sorted(tensor for tensor in data if tensor.endswith(".unit"))
        for tensor, unit in zip(unit_tensors, pool.map(read_unit, unit_tensors), strict=True):
            module, _ = parse_unit_name(tensor)
            units[module][tensor] = unit
    _verify_unit_consistency(manifest, units, has_all_ranks=not skipped_ranks)
    stored_units: dict[str, dict[str, StoredUnit]] = {name: dict(parts) for name, parts in units.items()}
    return Contents(manifest, remove_import_guard(config), files, stored_units, codebooks)
