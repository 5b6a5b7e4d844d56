"""`sweep --dry-run`: the stages, disk space and time that a campaign would take in an empty home."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from tessera.checkpoint.reader import Checkpoint
from tessera.encoder.hessian import choose_stripe_cells
from tessera.errors import TesseraError
from tessera.flows.context import ModelContext
from tessera.flows.options.campaigns import describe_arm
from tessera.flows.options.model_commands import PromoteOptions, PromotionRequest
from tessera.flows.options.selection import BudgetSelection, FixedSelection, Selection
from tessera.flows.pipelines.comparison import PromotionInputs, load_promotion_inputs
from tessera.flows.type_aliases import Report
from tessera.format.accountant import compute_price
from tessera.format.inventory import EXPERT, Inventory, Matrix
from tessera.format.plans import Assignment, get_uniform_rung
from tessera.gates.control import build_uniform_control
from tessera.kernels.code import CELL_SIZE, count_cells

# In seconds. The CPU's are for one core, from the demo. The GPU's are fitted to the figures in the benchmarks.
# For each token and each weight that it is multiplied by:
SECONDS_PER_PRODUCT = {
    "cpu": {"sample": 7.4e-11, "calibrate": 5.8e-11, "drift": 7.4e-11, "forward": 2.6e-11},
    "cuda": {"sample": 4e-14, "calibrate": 2.35e-14, "drift": 4.3e-14, "forward": 5e-14},
}
# For each weight. `load` covers reading it in every pass, and storing its share of the Hessians. `offload` covers
# moving the head and the embedding to the host and back.
SECONDS_PER_WEIGHT = {
    "cpu": {"load": 0, "offload": 0, "allocate": 4e-8, "quick": 3e-7, "best": 1e-6},
    "cuda": {"load": 2e-9, "offload": 6.3e-9, "allocate": 2e-9, "quick": 6e-9, "best": 1.2e-8},
}
CALIBRATION_SECONDS_PER_GROUP = 0.008  # Python's overhead, which counts for many small experts
EXPORT_BYTES_PER_SECOND = 1e9
RTN_FORWARD_FACTOR = 1.5  # evaluating round-to-nearest also quantizes each layer
STORED_BYTES_PER_TOKEN = 16


class StageEstimate(NamedTuple):
    """Stages of one model with the same `kind` and `key` are executed once."""

    kind: str
    key: Hashable
    seconds: float
    disk_bytes: int


def _approximate_assignment(inventory: Inventory, selection: Selection) -> Assignment:
    """A budget's plan is not known yet. The highest uniform rung within the budget has nearly the same bytes."""
    if isinstance(selection, FixedSelection):
        return selection.assignment
    family = selection.families[0]

    def assign_rate(q256: int) -> Assignment:
        return dict.fromkeys(selection.unit_names, family.get_nearest_rung(q256))

    def count_bytes(q256: int) -> int:
        return selection.budget.compute_spent_bytes(inventory, assign_rate(q256))

    return assign_rate(family.min_q256 + bisect_right(family.q256_range, selection.budget.limit, key=count_bytes) - 1)


def _count_active_weights(model: ModelContext, names: Sequence[str]) -> float:
    """Return the number of weights in the matrices `names` that one token is multiplied by."""
    matrices = model.inventory.matrices
    expert_names = [name for name in names if matrices[name].role == EXPERT]
    expert_count = max(len({matrices[name].expert_index for name in expert_names}), 1)
    active_fraction: float = getattr(model.config.get_text_config(), "num_experts_per_tok", 1) / expert_count
    return model.inventory.count_weights(names) - (1 - active_fraction) * model.inventory.count_weights(expert_names)


def _estimate_hessian_bytes(groups: Iterable[Sequence[Matrix]], stripe_cells: int, token_count: int) -> int:
    total_bytes = 0
    for members in groups:
        row_block_count = sum(count_cells(member.rows) for member in members)
        output_cell_count = row_block_count * choose_stripe_cells(row_block_count, stripe_cells)
        total_bytes += CELL_SIZE**2 * (count_cells(members[0].columns) ** 2 + output_cell_count)
        if members[0].role != EXPERT:  # token weights, of which an expert has few
            total_bytes += 4 * token_count
    return total_bytes


def _estimate_stages(inputs: PromotionInputs, selection: Selection, assignment: Assignment) -> Iterator[StageEstimate]:
    model = inputs.model
    recipe = inputs.recipe
    calibration = inputs.evaluation.calibration
    evaluation = inputs.evaluation.evaluation
    core_count = torch.get_num_threads() if model.device.type == "cpu" else 1
    single_core_costs = SECONDS_PER_PRODUCT[model.device.type] | SECONDS_PER_WEIGHT[model.device.type]
    costs = {name: seconds / core_count for name, seconds in single_core_costs.items()}
    inventory = model.inventory
    layer_names = inventory.layer_matrix_names
    groups = [
        [inventory.matrices[name] for name in names] for names in inventory.partition_by_group(layer_names).values()
    ]
    total_weights = inventory.count_weights(inventory.matrices)
    active_weights = _count_active_weights(model, list(inventory.matrices))
    calibration_seconds = costs["calibrate"] * active_weights * calibration.token_count
    calibration_seconds += costs["load"] * total_weights + CALIBRATION_SECONDS_PER_GROUP * len(groups)
    drift_seconds = costs["drift"] * _count_active_weights(model, layer_names) * calibration.token_count
    drift_seconds += costs["offload"] * (total_weights - inventory.count_weights(layer_names))
    forward_seconds = costs["forward"] * active_weights * evaluation.token_count
    price = compute_price(model.inventory, assignment)

    for text in (calibration, evaluation):
        is_sampled = model.can_sample and not text.file_tokens
        seconds = is_sampled * costs["sample"] * active_weights * text.token_count
        yield StageEstimate("text", text.purpose, seconds, STORED_BYTES_PER_TOKEN * text.token_count)
    hessian_bytes = _estimate_hessian_bytes(groups, recipe.stripe_cells, calibration.token_count)
    yield StageEstimate("calibrate", None, calibration_seconds, hessian_bytes)
    hidden_state_bytes = 4 * evaluation.token_count * model.config.get_text_config().hidden_size
    yield StageEstimate("teach", None, forward_seconds, hidden_state_bytes)

    arm_keys: list[Hashable] = [frozenset(assignment.items())]
    uniform_assignment = assignment
    if isinstance(selection, BudgetSelection):
        arm_keys.append((selection.budget, tuple(selection.families)))
        yield StageEstimate("allocate", arm_keys[-1], costs["allocate"] * price.weights, 0)
    elif not selection.is_uniform:
        uniform_assignment = build_uniform_control(model.inventory, assignment)
        arm_keys.append(frozenset(uniform_assignment.items()))
    encoding_seconds = costs[recipe.effort] * price.weights + (drift_seconds if recipe.drift else 0)
    for key in arm_keys:
        yield StageEstimate("encode", key, encoding_seconds, price.file_bytes)
        yield StageEstimate("export", key, price.file_bytes / EXPORT_BYTES_PER_SECOND, 0)  # it hard-links the shards
        yield StageEstimate("evaluate", (key, inputs.evaluation.target.mode), forward_seconds, 0)
    if rung := get_uniform_rung(uniform_assignment):
        yield StageEstimate("evaluate", rung, RTN_FORWARD_FACTOR * forward_seconds, 0)


def estimate_campaign(arms: Sequence[PromoteOptions]) -> Report:
    """Estimate the cost of each of `arms`. A stage that several arms share is charged to the first."""
    rows = []
    counted_stages = set()
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for arm in arms:
        try:
            inputs = load_promotion_inputs(PromotionRequest(options=arm))
        except TesseraError as error:
            rows.append(describe_arm(arm) | {"error": str(error)})
            continue
        assert not isinstance(inputs.candidate, Checkpoint)
        assignment = _approximate_assignment(inputs.model.inventory, inputs.candidate)
        arm_cost = Counter({"disk_bytes": 0, "seconds": 0})
        for stage in _estimate_stages(inputs, inputs.candidate, assignment):
            if (key := (arm.model, stage.kind, stage.key)) in counted_stages:
                totals[stage.kind].update(shared=1)
                continue
            counted_stages.add(key)
            cost = {"disk_bytes": stage.disk_bytes, "seconds": round(stage.seconds)}
            arm_cost.update(cost)
            totals[stage.kind].update(cost, runs=1)
        price = compute_price(inputs.model.inventory, assignment)
        sizes = {"encoded_bytes": price.encoded_bytes, "file_bytes": price.file_bytes}
        rows.append(describe_arm(arm) | sizes | dict(arm_cost))
    stages = [
        {"stage": kind} | {name: total[name] for name in ("runs", "shared", "disk_bytes", "seconds")}
        for kind, total in totals.items()
    ]
    campaign_cost = {name: sum(total[name] for total in totals.values()) for name in ("disk_bytes", "seconds")}
    return {"ok": not any("error" in row for row in rows), "arms": rows, "stages": stages, **campaign_cost}
