"""Opening a checkpoint of either format. Opening verifies every byte, so later reads need no checks."""

import re
from pathlib import Path
from typing import cast

from tessera.checkpoint.contents import StoredUnit, merge_tensor_data
from tessera.checkpoint.manifest import MANIFEST, MODEL_CARD
from tessera.checkpoint.original import is_original_checkpoint, read_original_checkpoint
from tessera.checkpoint.sealed import read_sealed_checkpoint
from tessera.errors import FormatError, InputError
from tessera.format.accountant import CODEBOOKS_FILE, Price, build_price
from tessera.format.column_unit import ColumnUnit
from tessera.format.inventory import Inventory
from tessera.format.slices import gather_region, is_region_covered
from tessera.format.unit import Unit, is_aligned_range
from tessera.models.side_files import is_side_file, require_contained_file
from tessera.models.source import CONFIG_FILE, INDEX_FILE

# Matches the names of the tensors that either format adds to a model.
ENCODED_TENSOR_PATTERN = r"\.(unit|wire|wire_bytes|trellis_input_global_scale)$"


class Checkpoint:
    """A verified, memory-mapped checkpoint.

    Attributes:
        directory: The checkpoint's directory.
        is_sealed: True for Tessera's format, which stores a manifest, and False for tessera-quant's.
        manifest: The stored manifest, or one derived from a tessera-quant checkpoint.
        digest: The manifest's digest, which identifies the checkpoint.
        config: The model's config.json, without the import guard.
        units: By module name and then by tensor name: the module's whole unit, or the slices that were read.
        codebooks: The codebook of each family in use.
        data: The bytes of each tensor that was read.
        specs: The type and shape of each tensor that was read.
        codebook_tensor_names: The tensors in the codebooks file.
        kept_tensor_names: The source model's tensors that are not encoded.
    """

    def __init__(self, directory: Path, rank: tuple[int, int] | None = None) -> None:
        """Open and verify a checkpoint.

        Args:
            directory: The checkpoint's directory.
            rank: (rank index, rank count). Of a sliced checkpoint, only that rank's file and the common ones are read.

        Raises:
            InputError: `directory` is not a checkpoint, or `rank` does not match its slicing.
            FormatError: The checkpoint is damaged.
        """
        self.is_sealed = any((directory / name).exists() for name in (MANIFEST, CODEBOOKS_FILE))
        if not (self.is_sealed or is_original_checkpoint(directory)):
            if not directory.is_dir():
                cause = "is a file" if directory.exists() else "does not exist"
                raise InputError(f"{directory} {cause}. Give a checkpoint's directory.")
            raise InputError(
                f"{directory} is not a Tessera checkpoint: it has no {MANIFEST}. `tessera encode` makes one; "
                "the output of `decode` and `expand` is for other tools."
            )
        try:
            contents = (
                read_sealed_checkpoint(directory, rank) if self.is_sealed else read_original_checkpoint(directory)
            )
        except OSError as error:
            raise FormatError(f"A file of {directory} cannot be read: {str(error)[:200]}.") from error
        self.directory = directory
        self.manifest = contents.manifest
        self.digest = contents.manifest.digest
        self.config = contents.config
        self.units = contents.units
        self.codebooks = contents.codebooks
        self.data = merge_tensor_data(contents.files)
        self.specs = {name: spec for file in contents.files.values() for name, spec in file.specs.items()}
        self.codebook_tensor_names = list(contents.files[CODEBOOKS_FILE].specs) if self.is_sealed else []
        encoded_pattern = re.compile(r"\.unit$" if self.is_sealed else ENCODED_TENSOR_PATTERN)
        self.kept_tensor_names = [
            name for name in self.specs if not encoded_pattern.search(name) and name not in self.codebook_tensor_names
        ]
        self._file_bytes = sum((directory / name).stat().st_size for name in contents.files)

    def get_unit(self, name: str, rows: range | None = None, columns: range | None = None) -> StoredUnit:
        """Return a module's unit, or a region of it, assembled from slices if necessary.

        Args:
            name: The module's name.
            rows: Rows of the whole matrix, aligned to the rung's `slice_alignment`. None selects all.
            columns: Columns of the whole matrix, likewise.

        Raises:
            InputError: The region is not aligned, or the slices that were read do not cover it.
        """
        matrix = self.manifest.matrices[name]
        parts = list(self.units[name].values())
        rows = range(matrix.rows) if rows is None else rows
        columns = range(matrix.columns) if columns is None else columns
        axes = (("rows", rows, matrix.rows), ("columns", columns, matrix.columns))
        for (axis, indices, size), alignment in zip(axes, self.manifest.rungs[name].slice_alignment, strict=True):
            if not is_aligned_range(indices, size, alignment):
                raise InputError(
                    f"{name} cannot be sliced to {axis} {indices.start} to {indices.stop}: "
                    f"it has {size}, in blocks of {alignment}."
                )
        if not is_region_covered((part.region for part in parts), rows, columns):
            raise InputError(
                f"This rank's slices of {name} lack rows {rows.start} to {rows.stop} or columns {columns.start} to "
                f"{columns.stop}. Use expert parallelism in both `tessera shard` and the engine, or in neither; "
                "or serve the whole checkpoint."
            )
        if isinstance(parts[0], ColumnUnit):
            return parts[0].slice_region(rows, columns)
        return gather_region(cast(list[Unit], parts), rows, columns)

    @property
    def side_files(self) -> dict[str, Path]:
        """The files that a derived checkpoint copies from this one, by relative name."""
        names = sorted({*self.manifest.files, MODEL_CARD} - {CONFIG_FILE, INDEX_FILE, *self.extra_files})
        return {
            name: require_contained_file(self.directory, name) for name in names if (self.directory / name).is_file()
        }

    @property
    def extra_files(self) -> list[str]:
        """Sealed files that are not side files, and may be private. Tessera 0.1.0 copied every file of a source."""
        return sorted(name for name in self.manifest.files if name != INDEX_FILE and not is_side_file(name))

    @property
    def inventory(self) -> Inventory:
        """The encoded matrices, and the specs of all source tensors, which decoding restores."""
        kept_specs = {name: self.specs[name] for name in self.kept_tensor_names}
        return Inventory(self.manifest.matrices, {}, kept_specs | self.manifest.replaced)

    def compute_price(self) -> Price:
        """Return the checkpoint's Price. Disk sizes are measured, and memory sizes are computed from shapes."""
        table_bytes = sum(len(self.data[name]) for name in self.codebook_tensor_names)
        kept_bytes = sum(len(self.data[name]) for name in self.kept_tensor_names)
        encoded_bytes = sum(map(len, self.data.values())) - table_bytes - kept_bytes
        absent_bytes = sum(unit.absent_bytes for parts in self.units.values() for unit in parts.values())
        return build_price(
            self.inventory,
            self.manifest.rungs,
            encoded_bytes=encoded_bytes,
            bundle_bytes=encoded_bytes + absent_bytes,
            table_bytes=table_bytes,
            file_bytes=self._file_bytes,
        )
