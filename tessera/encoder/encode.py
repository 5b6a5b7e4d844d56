"""Encode a batch of groups: apply incoherence processing, allocate rates, and quantize the tiles with LDLQ."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tessera.encoder.codebook import codebook, get_distortions
from tessera.encoder.groups import Group, list_member_weights, split_by_group, split_by_member, stack_padded
from tessera.encoder.hessian import HessianFactors
from tessera.encoder.ldlq import predict_target_rms, quantize_tiles_ldlq
from tessera.encoder.packing import QuantizedTiles, pack_units
from tessera.encoder.rates import RateDistortionCurve, compute_loss_factors
from tessera.encoder.recipe import Recipe
from tessera.encoder.retries import Attempt, EncodedGroup, EncodedUnit, batch_first_attempt, encode_with_check
from tessera.encoder.scales import compute_activation_global_scale, transform_to_tile
from tessera.encoder.sensitivity import extract_sensitivities
from tessera.encoder.transform import IncoherenceTransform, compute_incoherence_transform, compute_weighted_errors
from tessera.format.rungs import Family, Rung
from tessera.kernels.code import CELL_SIZE
from tessera.kernels.reference import rotate_both_axes

# For ladders, tuned with benchmarks/ladder.py. The factor on the Hessian's off-diagonal entries, by stage:
FIRST_STAGE_FEEDBACK = 0.6
MIDDLE_STAGE_FEEDBACK = 0.85
# The factor on a stage's scales, interpolated by its bits per weight. The tables are designed for higher rates.
STAGE_BITS = 1, 2, 3, 4
STAGE_SCALE_FACTORS = 0.72, 0.86, 0.97, 1


class AssignedGroup(NamedTuple):
    """A group, and a rung for each of its members."""

    group: Group
    rungs: Sequence[Rung]


def _allocate_member_rates(
    transform: IncoherenceTransform, groups: Sequence[Group], rungs: Sequence[Rung], distortions: dict[int, float]
) -> tuple[Tensor, list[float]]:
    """Return uint8 [B, R / 64, C / 64] rates on the transform's device, and each member's predicted KL."""
    sensitivities = extract_sensitivities(transform, groups, rungs[0].family)
    allocations = [
        RateDistortionCurve(sensitivity.cell_costs, distortions).allocate_rates(rung.compute_rate_sum(*weight.shape))
        for sensitivity, rung, weight in zip(sensitivities, rungs, list_member_weights(groups), strict=True)
    ]
    rates = torch.from_numpy(np.concatenate([member_rates for member_rates, _ in allocations]))
    predicted_kls = [predicted_kl for _, predicted_kl in allocations]
    return rates.view(transform.cell_costs.shape).to(transform.U_H.device), predicted_kls


def _finalize_scales(
    transform: IncoherenceTransform, column_factors: Tensor, hessians: Sequence[HessianFactors], family: Family
) -> tuple[Tensor, Tensor]:
    """Return row and column scales rounded to bfloat16. The tile is computed from these, so rounding adds no error."""
    column_scales = transform.column_scales * column_factors
    global_scale: Tensor | int = 1
    if family.grid == "e2m1":
        input_peaks = torch.stack([hessian.input_peaks for hessian in hessians])
        global_scale = compute_activation_global_scale(input_peaks, column_scales, family.rotated)
    return (transform.row_scales / global_scale).bfloat16().float(), (column_scales * global_scale).bfloat16().float()


def _sum_by_member(block_values: Tensor, groups: Sequence[Group]) -> list[float]:
    """Sum `block_values` [B, R / 64] over each member's row blocks."""
    return [values.sum().item() for values in split_by_member(block_values.cpu(), groups)]


def _compute_squared_norms(matrices: Tensor, groups: Sequence[Group]) -> list[float]:
    """Return the squared norm of each member's part of `matrices` [B, R, C]."""
    blocks = matrices.unflatten(1, (-1, CELL_SIZE))
    return _sum_by_member(torch.linalg.vector_norm(blocks, dim=(2, 3), dtype=torch.float64).square(), groups)


def _add_shifts(W: Tensor, groups: Sequence[Group]) -> Tensor:
    """Return the targets of `groups`: their weights `W` [B, R, C] plus any shifts. Without one, it is `W` itself."""
    if all(group.shift is None for group in groups):
        return W
    target = W.clone()
    for matrix, group in zip(target, groups, strict=True):
        if group.shift is not None:
            matrix += stack_padded(group.shift.split([len(weight) for weight in group.weights]), [group])[0]
    return target


def _run_attempt(
    recipe: Recipe, identity: str, scale_factor: float, batch: Sequence[AssignedGroup], attempt: Attempt
) -> list[EncodedGroup]:
    """Run one `attempt` at one stage, with `scale_factor` on its scales. `encode_groups` documents the rest."""
    groups = [group for group, _ in batch]
    hessians = [group.hessian for group in groups]
    rungs = [rung for _, group_rungs in batch for rung in group_rungs]
    family = rungs[0].family
    family_codebook = codebook(family, recipe.state_bits)
    distortions = get_distortions(family, recipe.state_bits)
    W = stack_padded(list_member_weights(groups), groups)
    target = _add_shifts(W, groups)

    # Damp, scale, rotate and factor. The pivots then determine the rates.
    transform = compute_incoherence_transform(target, hessians, family_codebook, recipe.seed, attempt.damping_factor)
    rates, predicted_kls = _allocate_member_rates(transform, groups, rungs, distortions)

    # Error feedback adds variance to the targets. Widen the column scales to cancel that, and rescale U_H to match.
    losses = torch.from_numpy(compute_loss_factors(distortions)).to(W)[rates.long()]
    column_factors = predict_target_rms(transform.U_H, transform.U_G, losses / (1 + losses))
    column_factors = column_factors.repeat_interleave(CELL_SIZE, 1)
    column_factors *= scale_factor * attempt.scale_factor
    if not family.rotated:
        column_factors = column_factors.mean(1, keepdim=True).expand_as(column_factors)
    row_scales, column_scales = _finalize_scales(transform, column_factors, hessians, family)
    transform.U_H.mul_(column_factors[:, :, None]).div_(column_factors[:, None])

    # Sweep. The tiles and the LDL factors are freed before the self-check allocates its copies of H and G.
    fields, error, scale_indices = quantize_tiles_ldlq(
        transform_to_tile(target, row_scales, column_scales, family.rotated),
        transform.U_H,
        transform.U_G,
        rates,
        family_codebook,
    )
    del transform

    # Measure the error in the original basis: from the target for the self-check, and from W for the residual.
    error = rotate_both_axes(error) if family.rotated else error
    error.mul_(row_scales[:, :, None]).mul_(column_scales[:, None])
    block_errors = compute_weighted_errors(error, hessians, family.rotated, attempt.check_damping_factor)
    residual = error if target is W else error.add_(W - target)
    squared_norms = zip(_compute_squared_norms(residual, groups), _compute_squared_norms(W, groups), strict=True)
    relative_errors = [residual_norm / (weight_norm or 1) for residual_norm, weight_norm in squared_norms]

    tiles = QuantizedTiles(rates, fields, row_scales, column_scales, scale_indices)
    units = pack_units(tiles, groups, rungs, recipe.state_bits, identity)
    members = [
        EncodedUnit(unit, predicted_kl, relative_error, weighted_error, predicted_weighted_error=predicted_kl)
        for unit, predicted_kl, relative_error, weighted_error in zip(
            units, predicted_kls, relative_errors, _sum_by_member(block_errors, groups), strict=True
        )
    ]
    return [EncodedGroup(*pair) for pair in zip(split_by_group(members, groups), residual, strict=True)]


def _encode_stage(
    batch: Sequence[AssignedGroup], recipe: Recipe, identity: str, scale_factor: float = 1
) -> list[EncodedGroup]:
    """Encode one stage of each group of `batch`, and retry each group that fails its self-check alone."""
    attempt_functions = batch_first_attempt(partial(_run_attempt, recipe, identity, scale_factor), batch)
    pairs = zip(attempt_functions, batch, strict=True)
    return [encode_with_check(run_attempt, group.names) for run_attempt, (group, _) in pairs]


def _scale_off_diagonal(blocks: Tensor, factor: float) -> Tensor:
    scaled = blocks * factor
    scaled.diagonal(dim1=-2, dim2=-1).copy_(blocks.diagonal(dim1=-2, dim2=-1))
    return scaled


def _merge_stages(stages: Sequence[EncodedUnit], ladder_rung: Rung) -> EncodedUnit:
    """Combine one member's `stages` into a unit at `ladder_rung`, with the last stage's weighted error."""
    first, *residual_stages = (stage.unit for stage in stages)
    return replace(
        stages[-1],
        unit=replace(first, rung=ladder_rung, residual_stages=tuple(residual_stages)),
        relative_error=math.prod(stage.relative_error for stage in stages),
        attempts=max(stage.attempts for stage in stages),
    )


def _extract_residuals(group: Group, residual: Tensor) -> list[Tensor]:
    """Return each member's part of `residual` [R, C], without its padding."""
    parts = split_by_member(residual[None], [group])
    return [part[: len(weight), : weight.shape[1]] for part, weight in zip(parts, group.weights, strict=True)]


def _encode_ladder(groups: Sequence[Group], ladder_rung: Rung, recipe: Recipe, identity: str) -> list[EncodedUnit]:
    """Encode each stage of `ladder_rung` on the residual of the stages before it.

    LDLQ concentrates a stage's error in the least sensitive directions, which costs the next stage bits. So all stages
    but the last use weaker feedback. Each stage has new random signs, which make the residual Gaussian again.
    """
    targets = [group.weights for group in groups]
    stages = []
    for index, rung in enumerate(ladder_rung.stages):
        if index == len(ladder_rung.ladder) - 1:
            feedback = 1.0
        else:
            feedback = FIRST_STAGE_FEEDBACK if index == 0 else MIDDLE_STAGE_FEEDBACK
        batch = []
        for group, weights in zip(groups, targets, strict=True):
            H, G = (_scale_off_diagonal(factor, feedback) for factor in (group.hessian.H, group.hessian.G))
            stage_group = Group(weights, replace(group.hessian, H=H, G=G), group.names)
            batch.append(AssignedGroup(stage_group, [rung] * len(weights)))
        scale_factor = float(np.interp(rung.q256 / 256, STAGE_BITS, STAGE_SCALE_FACTORS))
        results = _encode_stage(batch, replace(recipe, seed=recipe.seed + index), identity, scale_factor)
        stages.append([member for result in results for member in result.members])
        targets = [_extract_residuals(group, result.residual) for group, result in zip(groups, results, strict=True)]
    return [_merge_stages(member_stages, ladder_rung) for member_stages in zip(*stages, strict=True)]


@torch.no_grad()
def encode_groups(groups: Sequence[Group], rungs: Sequence[Rung], recipe: Recipe, identity: str) -> list[EncodedUnit]:
    """Encode a batch of groups on the device of their Hessians, and return a unit for each member.

    Args:
        groups: Their shapes are equal.
        rungs: One for each member of each group. They share a family, or else are all the same ladder.
        recipe: The encoder's settings.
        identity: The encoder's identity as a hexadecimal digest, which each unit records.

    Raises:
        CheckError: No attempt at a group passed the self-check.
    """
    if rungs[0].ladder:
        return _encode_ladder(groups, rungs[0], recipe, identity)
    batch = [AssignedGroup(*pair) for pair in zip(groups, split_by_group(rungs, groups), strict=True)]
    return [member for result in _encode_stage(batch, recipe, identity) for member in result.members]
