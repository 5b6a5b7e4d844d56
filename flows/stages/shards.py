"""The files of the encode stage: each unit when it is finished, and each shard when its last unit is."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

from torch import Tensor

from tessera.checkpoint.decode import build_coded_matrix
from tessera.checkpoint.shard_writer import write_shard
from tessera.encoder.codebook import codebook
from tessera.encoder.drift import DriftCorrector
from tessera.encoder.encode import encode_groups
from tessera.encoder.groups import partition_into_batches
from tessera.encoder.regression import NO_CORRECTION
from tessera.encoder.retries import EncodedUnit
from tessera.flows.cache.stage import Workspace
from tessera.flows.stages.calibration import CalibratedModel
from tessera.flows.type_aliases import JsonObject
from tessera.format.accountant import compute_shard_layout
from tessera.format.digests import serialize_canonical_json
from tessera.format.plans import Assignment
from tessera.format.tensorfile import TensorFile
from tessera.format.unit import parse_unit, serialize_unit
from tessera.kernels.reference import CodedMatrix
from tessera.kernels.weights import dequantize_together
from tessera.ledger.storage.receipts import write_durably

# Drift is measured in BF16, whose rounding error is as large as the quantization error at 8 bits.
MAX_CORRECTED_Q256 = 8 * 256


class ShardEncoder:
    """Encodes groups into a stage's directory, so that a killed run resumes after the last batch with a report file.

    A unit has a file of its own until its shard is written.

    Args:
        calibrated: The model, its Hessians and the recipe.
        assignment: Each unit's rung.
        workspace: The encode stage's.
    """

    def __init__(self, calibrated: CalibratedModel, assignment: Assignment, workspace: Workspace) -> None:
        inventory = calibrated.model.inventory
        self.batches = partition_into_batches(inventory, list(assignment), calibrated.model.device)
        self.unit_reports: JsonObject = {}
        self._batch_by_group = {group: batch for batch in self.batches for group in batch}
        self._calibrated = calibrated
        self._assignment = assignment
        self._directory = workspace.directory
        self._report_progress = workspace.report_progress
        self._open_shard = lru_cache(1)(TensorFile)  # parsing its header for each of many small units is slow
        self._pending_shards = compute_shard_layout(inventory, assignment)
        self._shard_by_tensor = {tensor: shard for shard, specs in self._pending_shards.items() for tensor in specs}
        self._pending_unit_counts = Counter(self._shard_by_tensor[f"{name}.unit"] for name in assignment)

    def _write_unit(self, name: str, encoded: EncodedUnit) -> None:
        write_durably(self._directory / f"{name}.unit", serialize_unit(encoded.unit))

    def _write_units(self, batch: dict[str, list[str]], corrector: DriftCorrector | None) -> JsonObject:
        calibrated = self._calibrated
        groups = calibrated.load_groups(batch)
        names = [name for group in groups for name in group.names]
        rungs = [self._assignment[name] for name in names]
        correction = NO_CORRECTION
        if corrector and min(rung.q256 for rung in rungs) < MAX_CORRECTED_Q256:
            (group,) = groups
            correction = corrector(group.hessian)
            groups = [replace(group, shift=correction.shift)]
        encoded_units = encode_groups(groups, rungs, calibrated.recipe, calibrated.encoder_identity)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._write_unit, names, encoded_units))
        return {
            name: {
                "rung": str(encoded.unit.rung),
                "cells_by_bits": encoded.unit.cells_by_bits,
                "drift_ridge": correction.ridge,
                "drift_strength": correction.strength,
                **encoded.to_dict(),
            }
            for name, encoded in zip(names, encoded_units, strict=True)
        }

    def encode_batch(self, batch: dict[str, list[str]], corrector: DriftCorrector | None) -> None:
        """Write the unit files and the report of one of `batches`. Other processes may encode the others meanwhile."""
        report_path = self._directory / f"{next(iter(batch))}.json"
        if not report_path.exists():
            write_durably(report_path, serialize_canonical_json(self._write_units(batch, corrector)))
        self.unit_reports |= json.loads(report_path.read_bytes())
        self._report_progress(1 / len(self.batches))

    def encode(self, group: str, corrector: DriftCorrector | None) -> None:
        """Encode the batch that has `group`, unless it is finished, and write each shard that is now complete.

        Args:
            corrector: Fits the group's drift correction. It must be None if the batch has several groups.
        """
        batch = self._batch_by_group[group]
        if batch[group][0] in self.unit_reports:
            return
        self.encode_batch(batch, corrector)
        source = self._calibrated.model.source
        names = chain.from_iterable(batch.values())
        self._pending_unit_counts.subtract(self._shard_by_tensor[f"{name}.unit"] for name in names)
        for shard in [shard for shard in self._pending_shards if not self._pending_unit_counts[shard]]:
            specs = self._pending_shards.pop(shard)
            if not (self._directory / shard).exists():
                partial_path = self._directory / f".{shard}"
                write_shard(partial_path, specs, source, self._read_unit_bytes)
                partial_path.replace(self._directory / shard)
            for tensor in specs.keys() - source.specs.keys():
                (self._directory / tensor).unlink(missing_ok=True)

    def _read_unit_bytes(self, name: str) -> memoryview:
        tensor = f"{name}.unit"
        if (shard_path := self._directory / self._shard_by_tensor[tensor]).exists():
            return self._open_shard(shard_path).data[tensor]
        return memoryview(bytearray((self._directory / tensor).read_bytes()))

    def _load_matrices(self, names: Sequence[str]) -> list[CodedMatrix]:
        with ThreadPoolExecutor() as pool:
            units = pool.map(lambda name: parse_unit(self._read_unit_bytes(name), f"The cached unit {name}"), names)
        state_bits = self._calibrated.recipe.state_bits
        device = self._calibrated.model.device
        return [build_coded_matrix(unit, codebook(unit.rung.family, state_bits), device) for unit in units]

    def dequantize_groups(self, groups: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the float32 [row_count, column_count] weights of each unit in the batches of `groups`."""
        for first_group in dict.fromkeys(next(iter(self._batch_by_group[group])) for group in groups):
            names = list(chain.from_iterable(self._batch_by_group[first_group].values()))
            yield from zip(names, dequantize_together(self._load_matrices(names)), strict=True)


def copy_shards(source_directory: Path, output_directory: Path, allow_hard_links: bool) -> None:
    """Copy the shards in `source_directory`. Only a checkpoint in the cache may be hard-linked, never a user's."""
    for shard_path in source_directory.glob("model*.safetensors"):
        if allow_hard_links:
            with suppress(OSError):  # not every file system has hard links
                (output_directory / shard_path.name).hardlink_to(shard_path)
                continue
        shutil.copyfile(shard_path, output_directory / shard_path.name)
