"""The stage of `screen`, which compares recipes, rungs and scalar baselines by output error on some layers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from tessera.checkpoint.decode import build_coded_matrix
from tessera.encoder.codebook import codebook
from tessera.encoder.encode import encode_groups
from tessera.flows.cache.stage import Stage, Workspace
from tessera.flows.stages.calibration import CalibratedModel
from tessera.flows.stages.text import TextResult, load_tokens
from tessera.flows.type_aliases import JsonObject
from tessera.format.accountant import compute_encoded_bytes
from tessera.format.inventory import EXPERT
from tessera.format.rungs import Rung
from tessera.gates.baselines import Nvfp4Quantizer, RtnQuantizer, select_rtn_quantizer
from tessera.gates.results import Record
from tessera.gates.screening import (
    MeanErrors,
    OutputErrors,
    UnitErrors,
    compute_baseline_errors,
    compute_trellis_errors,
    summarize_methods,
)
from tessera.kernels.code import Grid
from tessera.models.state.store import StateStore


class ScreeningOutput(Record):
    methods: list[MeanErrors]
    units: list[UnitErrors]


def _build_row(unit: str, method: str, grid: Grid, size_bytes: int, errors: OutputErrors) -> UnitErrors:
    return UnitErrors(
        unit=unit, method=method, activations=grid, bytes=size_bytes, error=errors.exact, error_served=errors.served
    )


@dataclass(frozen=True)
class Screen(Stage[ScreeningOutput]):
    """Quantize the layers `layer_indices` at each of `rungs`, and measure their output error on `text`."""

    kind = "screen"
    output_type = ScreeningOutput

    calibrated: CalibratedModel
    text: TextResult
    rungs: list[Rung]
    layer_indices: list[int]

    def describe_inputs(self) -> JsonObject:
        return self.calibrated.model.cache_identity | {
            "rungs": [(str(rung), rung.family.recipe) for rung in self.rungs],
            "layers": self.layer_indices,
            "recipe": self.calibrated.recipe.to_dict(),
            "statistics": self.calibrated.hessians.files_digest,
            "text": self.text.output.text,
        }

    @cached_property
    def _unit_names(self) -> list[str]:
        model = self.calibrated.model
        select_modules = model.layerwise_model.select_layer_modules
        return [
            name for index in self.layer_indices for name in select_modules(index, model.inventory.layer_matrix_names)
        ]

    @cached_property
    def _baselines(self) -> list[tuple[RtnQuantizer, Grid]]:
        """For each rung, the smallest integer format that is no smaller. Then stock NVFP4."""
        inventory = self.calibrated.model.inventory
        matrices = [inventory.matrices[name] for name in self._unit_names]
        baselines: list[tuple[RtnQuantizer, Grid]] = []
        for rung in self.rungs:
            size_bytes = compute_encoded_bytes(inventory, dict.fromkeys(self._unit_names, rung))
            baselines.append((select_rtn_quantizer(matrices, size_bytes), rung.family.grid))
        return list(dict.fromkeys([*baselines, (Nvfp4Quantizer(), "e2m1")]))

    def _iterate_activations(self, scratch_directory: Path) -> Iterator[tuple[str, Tensor]]:
        """Yield each screened group that any token reaches, with its inputs [token_count, column_count].

        Only scored positions are kept, except for routed experts, whose input rows do not identify their positions.
        """
        context = self.calibrated.model
        model = context.layerwise_model
        text = load_tokens(self.text)
        activations = defaultdict(list)

        def record_inputs(group: str, is_routed: bool, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            rows = inputs[0].flatten(0, -2)
            activations[group].append(rows if is_routed or len(rows) != len(mask) else rows[mask.to(context.device)])

        with StateStore(scratch_directory, context.device) as store:
            batches = [sequence[None].to(context.device) for sequence in text.sequences]
            calls_by_layer = model.embed_batches(batches, store)[: self.layer_indices[-1] + 1]
            for layer_index, calls in enumerate(calls_by_layer):
                layer = model.load_layer(layer_index)
                relative_names = model.select_layer_modules(layer_index, self._unit_names)
                for group, members in context.inventory.partition_by_group(relative_names).items():
                    is_routed = context.inventory.matrices[members[0]].role == EXPERT
                    module = layer.get_submodule(relative_names[members[0]])
                    module.register_forward_pre_hook(partial(record_inputs, group, is_routed))
                for batch_index, call in enumerate(calls):
                    mask = text.masks[batch_index]
                    store.advance_batch(batch_index, [layer], [call])
                for group in list(activations):
                    yield group, torch.cat(activations.pop(group))

    def _measure_group(self, group: str, members: list[str], x: Tensor) -> Iterator[UnitErrors]:
        model = self.calibrated.model
        groups = self.calibrated.load_groups({group: members})
        weights = groups[0].weights
        for rung in self.rungs:
            recipe = replace(self.calibrated.recipe, name=rung.family.recipe)
            rung_codebook = codebook(rung.family, recipe.state_bits)
            units = encode_groups(groups, [rung] * len(members), recipe, self.calibrated.encoder_identity)
            for name, weight, encoded in zip(members, weights, units, strict=True):
                errors = compute_trellis_errors(
                    x, weight, build_coded_matrix(encoded.unit, rung_codebook, model.device)
                )
                size_bytes = compute_encoded_bytes(model.inventory, {name: rung})
                yield _build_row(name, f"{rung}, {recipe.name}", rung_codebook.grid, size_bytes, errors)
        for quantizer, grid in self._baselines:
            for name, weight in zip(members, weights, strict=True):
                size_bytes = quantizer.count_bytes([model.inventory.matrices[name]])
                for method, errors in compute_baseline_errors(x, weight, groups[0].hessian.H, quantizer, grid):
                    yield _build_row(name, method, grid, size_bytes, errors)

    def execute(self, workspace: Workspace) -> ScreeningOutput:
        inventory = self.calibrated.model.inventory
        groups = inventory.partition_by_group(self._unit_names)
        rows: list[UnitErrors] = []
        for group, x in self._iterate_activations(workspace.scratch_directory):
            rows += self._measure_group(group, groups[group], x)
            workspace.report_progress(1 / len(groups))
        return ScreeningOutput(methods=summarize_methods(rows, inventory.matrices), units=rows)
