"""The Hessian factors of routed experts, computed for one expert at a time from recorded activations.

A layer's accumulators can be far larger than its activations: 100 GB against 15 GB for DeepSeek-V3. And an expert gets
few tokens of each batch. So the backward pass only records the inputs and output gradients of the experts' module.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from tessera.encoder.hessian import HessianAccumulator
from tessera.models.activation_store import ActivationStore
from tessera.models.experts import Routing, StackedProjection
from tessera.models.grouped_experts import GroupedExperts
from tessera.models.precision import use_fast_matmul, use_mixed_precision

PRIOR_TOKEN_COUNT = 128  # the weight of the layer mean in each expert's factors
PRIOR_BATCH_COUNT = 8  # the layer mean is estimated from at least this many evenly spaced batches, if there are enough
CHUNK_ROW_COUNT = {"cpu": 2**11, "cuda": 2**15}  # an expert's tokens are collected until there are this many
# A chunk is padded to a multiple of this, since cuBLAS takes a millisecond to select a kernel for each new shape.
ROW_COUNT_MULTIPLE = {"cpu": 1, "cuda": 2**10}


class ExpertAccumulators(NamedTuple):
    """The accumulators of one expert's two groups."""

    up: HessianAccumulator
    down: HessianAccumulator


class _RecordedBatch(NamedTuple):
    """For each expert, the rows that it was selected for in the stored tensors of one batch, and their weights."""

    key: object
    row_indices: Sequence[Tensor]
    routing_weights: Sequence[Tensor]


def compute_usage_factor(token_counts: Sequence[int], expert_index: int) -> float:
    """Return the factor on an expert's sensitivity that stands for at least the mean of its layer's `token_counts`.

    Other text may select an expert that calibration rarely does, such as one that holds a memorized document. By its
    own tokens, such an expert would get little over one bit per weight.
    """
    return max((fmean(token_counts) + PRIOR_TOKEN_COUNT) / (token_counts[expert_index] + PRIOR_TOKEN_COUNT), 1)


def _make_isotropic(blocks: Tensor) -> Tensor:
    """Return the identity times the mean diagonal of `blocks`."""
    return torch.eye(blocks.shape[-1], device=blocks.device) * blocks.diagonal(dim1=-2, dim2=-1).mean()


def _convert_to_prior(pooled: ExpertAccumulators) -> None:
    """Scale the sums of all experts' `pooled` tokens to PRIOR_TOKEN_COUNT tokens, in place.

    The experts share only the space of the hidden states. On the side of the intermediate, the prior is isotropic.
    """
    pooled.up.G = _make_isotropic(pooled.up.G)
    pooled.down.H = _make_isotropic(pooled.down.H)
    for accumulator in pooled:
        prior_weight = PRIOR_TOKEN_COUNT / max(accumulator.token_count, 1)
        accumulator.H *= prior_weight
        accumulator.G *= prior_weight


def _apply_projection(x: Tensor, projection: StackedProjection, expert_index: int) -> Tensor:
    return linear(
        x, projection.weight[expert_index], None if projection.bias is None else projection.bias[expert_index]
    )


class ExpertRecorder:
    """Records the backward passes through `module` in `store`, and then replays them for each expert.

    Args:
        stripe_cells: The maximum height of a diagonal block of G, in cells.

    Attributes:
        projection_names: The last component of the names of an expert's two groups.
    """

    def __init__(self, module: GroupedExperts, store: ActivationStore, stripe_cells: int) -> None:
        self._experts = module.normalized
        self.projection_names = [projection.name for projection in self._experts.projections]
        self._store = store
        self._stripe_cells = stripe_cells
        self._batches: list[_RecordedBatch] = []
        module.on_output = self._register_gradient_hook

    def _register_gradient_hook(self, hidden_states: Tensor, routing: Routing, output: Tensor) -> None:
        if output.requires_grad:
            routing = routing._replace(weights=routing.weights.detach())
            output.register_hook(partial(self._record_batch, hidden_states.detach(), routing))

    def _record_batch(self, hidden_states: Tensor, routing: Routing, gradient: Tensor) -> None:
        # Only selected rows are stored. In the layout of `infer_routing`, most are not.
        selected_rows, row_indices = (routing.selections // routing.weights.shape[1]).unique(return_inverse=True)
        key = object()
        self._store[key, "input"] = hidden_states[selected_rows]
        self._store[key, "gradient"] = gradient[selected_rows].to(hidden_states.dtype)
        weights = routing.weights.flatten()[routing.selections].to(hidden_states.dtype)
        counts = routing.token_counts
        self._batches.append(_RecordedBatch(key, row_indices.split(counts), weights.split(counts)))

    def _create_accumulators(self) -> ExpertAccumulators:
        accumulators = []
        for _, members, weight, _ in self._experts.projections:
            member_rows = [weight.shape[1] // len(members)] * len(members)
            accumulators.append(HessianAccumulator(member_rows, weight.shape[2], self._stripe_cells, weight.device))
        return ExpertAccumulators(*accumulators)

    def _split_into_chunks(
        self, expert_index: int, batches: Iterable[_RecordedBatch]
    ) -> Iterator[list[_RecordedBatch]]:
        """Partition those of `batches` that selected the expert, so that its tokens in a chunk fit in memory."""
        chunk = []
        row_count = 0
        for batch in batches:
            if batch_row_count := batch.row_indices[expert_index].numel():
                chunk.append(batch)
                row_count += batch_row_count
            if row_count >= CHUNK_ROW_COUNT[self._store.device.type]:
                yield chunk
                chunk = []
                row_count = 0
        if chunk:
            yield chunk

    def _gather_chunk(self, expert_index: int, chunk: Sequence[_RecordedBatch]) -> tuple[Tensor, Tensor]:
        """Return the expert's inputs and output gradients in `chunk`. Padding repeats an input, with no gradient."""
        inputs, gradients = (
            [self._store.gather_rows((key, name), rows[expert_index]) for key, rows, _ in chunk]
            for name in ("input", "gradient")
        )
        weights = torch.cat([batch.routing_weights[expert_index] for batch in chunk])
        padding_count = -len(weights) % ROW_COUNT_MULTIPLE[weights.device.type]
        x, gradient = (torch.cat([*parts, parts[0][:1].repeat(padding_count, 1)]) for parts in (inputs, gradients))
        return x, gradient.mul_(pad(weights, (0, padding_count))[:, None])

    @torch.enable_grad()
    def _replay_expert(self, expert_index: int, batches: Iterable[_RecordedBatch], sums: ExpertAccumulators) -> None:
        """Run the expert forward and backward on its tokens in `batches`, and add them to `sums`."""
        experts = self._experts
        for chunk in self._split_into_chunks(expert_index, batches):
            x, gradient = self._gather_chunk(expert_index, chunk)
            with use_mixed_precision(x.device):
                up_output = _apply_projection(x, experts.up, expert_index).requires_grad_()
                intermediate = experts.activation(up_output)
                output = down_output = _apply_projection(intermediate, experts.down, expert_index)
                if experts.post_norm:
                    output = experts.post_norm(down_output, torch.full((len(x),), expert_index, device=x.device))
            with use_fast_matmul():
                up_gradient, down_gradient = torch.autograd.grad(output, [up_output, down_output], gradient.to(output))
            sums.up.add_batch(x, up_gradient.chunk(len(experts.up.members), 1))
            sums.down.add_batch(intermediate, [down_gradient])

    def iterate_accumulators(self) -> Iterator[ExpertAccumulators]:
        """Yield each expert's accumulators, shrunk toward the layer mean, and then delete the recorded activations.

        An expert that received no tokens has only the prior. Its input peaks are at least the prior's.
        """
        expert_indices = range(len(self._experts.down.weight))
        prior = self._create_accumulators()
        for expert_index in expert_indices:
            self._replay_expert(expert_index, self._batches[:: max(len(self._batches) // PRIOR_BATCH_COUNT, 1)], prior)
        _convert_to_prior(prior)

        for expert_index in expert_indices:
            sums = self._create_accumulators()
            for accumulator, prior_accumulator in zip(sums, prior, strict=True):
                accumulator.H += prior_accumulator.H
                accumulator.G += prior_accumulator.G
                accumulator.input_peaks += prior_accumulator.input_peaks
            self._replay_expert(expert_index, self._batches, sums)
            yield sums
        for batch in self._batches:
            del self._store[batch.key, "input"], self._store[batch.key, "gradient"]
