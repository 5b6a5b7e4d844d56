"""The stages that encode a plan's units and export them as a checkpoint."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tessera.checkpoint.export import finalize_checkpoint
from tessera.checkpoint.manifest import Provenance
from tessera.encoder.codebook import codebook
from tessera.encoder.drift import encode_in_order
from tessera.encoder.transform import DAMPING
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.stages.calibration import CalibratedModel
from tessera.flows.stages.planning import digest_assignment
from tessera.flows.stages.shards import ShardEncoder, copy_shards
from tessera.flows.stages.text import load_token_batches
from tessera.flows.type_aliases import JsonObject
from tessera.format.accountant import compute_price, compute_shard_layout
from tessera.format.plans import Assignment
from tessera.gates.results import Record


class EncodingOutput(Record):
    """`units` has each unit's row of the ledger's `units` view."""

    units: dict[str, Any]
    predicted_kl: float
    damping: dict[str, Any]


@dataclass(frozen=True)
class Encode(Stage[EncodingOutput]):
    """Quantize every unit of a plan, and write the checkpoint's shards."""

    kind = "encode"
    output_type = EncodingOutput

    calibrated: CalibratedModel
    assignment: Assignment

    def describe_inputs(self) -> JsonObject:
        shard_count = len(compute_shard_layout(self.calibrated.model.inventory, self.assignment))
        return {"plan": digest_assignment(self.assignment), "shards": shard_count, **self.calibrated.describe_inputs()}

    def execute(self, workspace: Workspace) -> EncodingOutput:
        model = self.calibrated.model
        recipe = self.calibrated.recipe
        workspace.require_disk_space(compute_price(model.inventory, self.assignment).file_bytes)
        encoder = ShardEncoder(self.calibrated, self.assignment, workspace)
        if recipe.drift and not any(rung.ladder for rung in self.assignment.values()):
            batches = load_token_batches(self.calibrated.text, model.device)
            names = list(self.assignment)
            encode_in_order(
                model.layerwise_model, model.inventory, names, batches, encoder, workspace.scratch_directory
            )
        else:
            for group in model.inventory.partition_by_group(self.assignment):
                encoder.encode(group, None)
        predicted_kl = math.fsum(unit["predicted_kl"] for unit in encoder.unit_reports.values())
        return EncodingOutput(units=encoder.unit_reports, predicted_kl=predicted_kl, damping=DAMPING[recipe.name])

    def encode_partition(self, workspace: Workspace, partition_index: int, partition_count: int) -> None:
        """Encode every `partition_count`-th batch from `partition_index` on, so that `execute` finds them finished.

        A recipe with drift correction cannot be partitioned, because each group depends on those before it.
        """
        encoder = ShardEncoder(self.calibrated, self.assignment, workspace)
        for batch in encoder.batches[partition_index::partition_count]:
            encoder.encode_batch(batch, None)


@dataclass(frozen=True)
class OutputDirectory:
    """A directory outside the cache. What a stage writes there does not depend on its path."""

    cache_identity = "output directory"

    path: Path


class ExportOutput(Record):
    """`checkpoint` is the checkpoint's digest."""

    checkpoint: str


@dataclass(frozen=True)
class Export(Stage[ExportOutput]):
    """Complete the shards to a checkpoint, in `destination` or else in the stage's own directory."""

    kind = "export"
    output_type = ExportOutput

    encoding: Encode
    shards: StageResult[EncodingOutput]
    destination: OutputDirectory | None

    @property
    def is_reusable(self) -> bool:
        return self.destination is None

    def describe_inputs(self) -> JsonObject:
        model = self.encoding.calibrated.model
        return model.cache_identity | {
            "units": self.shards.files_digest,
            "encoded": self.shards.receipt.key,
            "side_files": model.source.side_files_digest,
            "cached": self.destination is None,
        }

    def execute(self, workspace: Workspace) -> ExportOutput:
        calibrated = self.encoding.calibrated
        assignment = self.encoding.assignment
        model = calibrated.model
        recipe = calibrated.recipe
        if self.destination:
            directory = self.destination.path
        else:
            directory = workspace.directory
            shutil.rmtree(directory)  # an export does not resume
            directory.mkdir()
        provenance = Provenance(
            source=model.source.digest,
            calibration=calibrated.text.output.text,
            calibration_sampled=calibrated.text.output.sampled,
            encoder=calibrated.encoder_identity,
            recipe=recipe.name,
            effort=recipe.effort,
            seed=recipe.seed,
        )
        families = {rung.family for rung in assignment.values()}
        codebooks = {family: codebook(family, recipe.state_bits) for family in families}
        copy_shards(self.shards.directory, directory, allow_hard_links=self.destination is None)
        manifest = finalize_checkpoint(directory, model.source, model.inventory, assignment, codebooks, provenance)
        return ExportOutput(checkpoint=manifest.digest)
