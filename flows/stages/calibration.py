"""The stage that collects each group's Hessian factors, and the inputs that the stages which use them share."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tessera.encoder.groups import Group
from tessera.encoder.hessian import HessianFactors
from tessera.encoder.identity import compute_encoder_identity
from tessera.encoder.recipe import Recipe
from tessera.encoder.statistics import HessianCollector
from tessera.flows.cache.run import Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.context import ModelContext
from tessera.flows.stages.text import TextResult, load_tokens
from tessera.flows.type_aliases import JsonObject
from tessera.gates.results import Record
from tessera.models.text.tokens import iterate_batches

MAX_PENDING_WRITES = 4  # of Hessian files, while the next factors are computed


class CalibrationOutput(Record):
    """`expert_tokens` gives, for each module of experts, the number of tokens that were routed to each expert."""

    tokens: int
    expert_tokens: dict[str, list[int]]


def _describe_text(text: TextResult) -> JsonObject:
    return {"text": text.output.text, "sampled": text.output.sampled}


@dataclass(frozen=True)
class Calibrate(Stage[CalibrationOutput]):
    """Collect the factors of every decoder layer, so that all plans share them, and of `vocabulary_modules`."""

    kind = "calibrate"
    output_type = CalibrationOutput

    model: ModelContext
    text: TextResult
    stripe_cells: int
    vocabulary_modules: list[str]

    def describe_inputs(self) -> JsonObject:
        settings = {"stripe_cells": self.stripe_cells, "ends": self.vocabulary_modules}
        return _describe_text(self.text) | settings | self.model.cache_identity

    def execute(self, workspace: Workspace) -> CalibrationOutput:
        model = self.model
        tokens = load_tokens(self.text)
        batches = list(iterate_batches(tokens.sequences, model.device, tokens.masks))
        names = model.inventory.layer_matrix_names + self.vocabulary_modules
        collector = HessianCollector(model.layerwise_model, model.inventory, names, batches, self.stripe_cells)
        workspace.require_disk_space(collector.scratch_bytes)
        writes: deque[Future[None]] = deque()
        with ThreadPoolExecutor(MAX_PENDING_WRITES) as executor:
            for group, factors in collector.collect_factors(workspace.scratch_directory, workspace.report_progress):
                if len(writes) == MAX_PENDING_WRITES:
                    writes.popleft().result()
                writes.append(factors.save(workspace.directory / f"{group}.safetensors", executor))
                del factors  # frees its memory before the next segment is backpropagated
        for write in writes:
            write.result()
        return CalibrationOutput(tokens=self.text.output.tokens, expert_tokens=collector.expert_token_counts)


@dataclass(frozen=True)
class CalibratedModel:
    """A source model with its Hessian factors and the encoder's recipe: all that quantizing a unit depends on."""

    model: ModelContext
    text: TextResult
    hessians: StageResult[CalibrationOutput]
    recipe: Recipe

    @property
    def encoder_identity(self) -> str:
        return compute_encoder_identity(self.recipe, self.model.device)

    def load_hessian(self, group: str) -> HessianFactors:
        """Read the factors of `group` onto the model's device."""
        return HessianFactors.load(self.hessians.directory / f"{group}.safetensors", self.model.device)

    def load_groups(self, members_by_group: Mapping[str, Sequence[str]]) -> list[Group]:
        """Read the weights and the factors of each group in `members_by_group` onto the model's device."""
        return [
            Group(self.model.read_weights(members), self.load_hessian(group), members)
            for group, members in members_by_group.items()
        ]

    def describe_inputs(self) -> JsonObject:
        """Return its part of a receipt's inputs."""
        encoder = {"encoder": self.encoder_identity, "recipe": self.recipe.to_dict()}
        statistics = {"statistics": self.hessians.files_digest}
        return _describe_text(self.text) | statistics | encoder | self.model.cache_identity


def calibrate_model(
    run: Run, model: ModelContext, text: TextResult, recipe: Recipe, unit_names: Sequence[str] = ()
) -> CalibratedModel:
    """Run the `Calibrate` stage.

    Args:
        run: The current run.
        model: The source model.
        text: The calibration text.
        recipe: The encoder's settings.
        unit_names: The units to be encoded. The head and the embedding are calibrated only if they are among them.
    """
    matrices = model.inventory.matrices
    max_column_count = max(matrix.columns for matrix in matrices.values())
    if text.output.tokens < max_column_count:
        run.progress.warn(
            f"Calibration has fewer tokens ({text.output.tokens:,}) than the widest matrix has columns "
            f"({max_column_count:,}), so its Hessian is singular before damping. More text will give a lower KL."
        )
    vocabulary_modules = sorted(name for name in unit_names if not matrices[name].is_in_layers)
    hessians = run.run_stage(Calibrate(model, text, recipe.stripe_cells, vocabulary_modules), "calibrate", [text])
    return CalibratedModel(model, text, hessians, recipe)
