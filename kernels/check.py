"""The load-time comparison of each module's routes with the torch reference."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tessera.kernels.code import CELL_SIZE, count_cells
from tessera.kernels.weights import QuantizedWeight

# Relative error. An activation that rounds differently changes a short row by up to 1%, and one wrong cell in a
# thousand gives 4%.
TOLERANCE = 0.02
# Rotated inputs of this size neither underflow nor saturate in NVFP4, whose global scale is in the column scales.
PROBE_MAGNITUDE = 4


class RouteCheckError(RuntimeError):
    """A route's result differs from the reference on this device."""


def _generate_probe_input(weight: QuantizedWeight, token_count: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(token_count, weight.columns, generator=generator, device=device, dtype=torch.float32)
    x *= PROBE_MAGNITUDE / weight.input_scale
    # Triton compiles a kernel for each input dtype, so a GPU is probed with the dtype that it will serve.
    return x.bfloat16() if device.type == "cuda" else x


def check_routes(
    multiply: Callable[[Tensor, Tensor | None], tuple[str, Tensor]],
    token_counts: Sequence[int],
    members: Sequence[QuantizedWeight],
    expert_index: int | None,
    bias: Tensor | None,
    device: torch.device,
) -> None:
    """Multiply at each batch size, and compare the last row block of every member with the reference.

    The reference is too slow for more. That block depends on every earlier offset, and contains the padding.

    Args:
        multiply: Takes the input and the expert choices, and returns the route's name and the unpadded output.
        token_counts: The batch sizes to probe.
        members: The members of the expert that is probed.
        expert_index: The expert that all tokens are routed to, or None for a dense module.
        bias: [sum of the members' rows].
        device: The device that `multiply` runs on.

    Raises:
        RouteCheckError: A relative error exceeds TOLERANCE, or is NaN.
    """
    x = _generate_probe_input(members[0], max(token_counts), device)
    last_blocks = [
        member.slice_rows(CELL_SIZE * (count_cells(member.rows) - 1), CELL_SIZE).to(device) for member in members
    ]
    member_ends = list(accumulate(member.rows for member in members))
    spans = [slice(end - block.rows, end) for end, block in zip(member_ends, last_blocks, strict=True)]
    with torch.autocast(device.type, enabled=False):
        expected = torch.cat([block.apply_linear(x.float()) for block in last_blocks], 1)
    if bias is not None:
        expected += torch.cat([bias[span] for span in spans]).to(device)

    routes = []
    norms = []
    for token_count in token_counts:
        choices = None if expert_index is None else torch.full((token_count,), expert_index, device=device)
        route, y = multiply(x[:token_count], choices)
        actual = torch.cat([y[:, span] for span in spans], 1)
        routes.append(route)
        norms += [(actual - expected[:token_count]).norm(), expected[:token_count].norm()]

    norm_pairs = torch.stack(norms).view(-1, 2).tolist()  # synchronizes with the device once
    for route, token_count, (error_norm, expected_norm) in zip(routes, token_counts, norm_pairs, strict=True):
        if not error_norm <= TOLERANCE * expected_norm:
            raise RouteCheckError(
                f"Route {route} on {device} differs from the reference by {error_norm:.3g} in a norm of "
                f"{expected_norm:.3g}, for {token_count} tokens and a {member_ends[-1]} x {members[0].columns} weight. "
                "Do not serve from this device."
            )
