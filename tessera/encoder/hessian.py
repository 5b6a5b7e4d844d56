"""The Kronecker-factored Fisher approximation of a group's Hessian: an error E adds about tr(G E H E^T) / 2 to KL."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad

from tessera.kernels.code import CELL_SIZE, count_cells
from tessera.models.devices import copy_to_device
from tessera.models.precision import COMPUTE_DTYPES, accumulate_products

CORRELATION_SCALE = 2**15 - 1  # the int16 that stores a correlation of 1


@dataclass(frozen=True)
class HessianFactors:
    """The Kronecker factors for one group, from each token's input x and output gradient g. All are float32.

    Attributes:
        H: [C, C], the input factor: sum |g| x x^T / sum |g| |x|^2.
        G: [stripe_count, stripe_rows, stripe_rows], the diagonal blocks of the output factor: mean |x|^2 g g^T.
        input_peaks: [C], the maximum magnitude of each input channel.
        token_weights: [token_count], |g| for each token, in batch order.
    """

    H: Tensor
    G: Tensor
    input_peaks: Tensor
    token_weights: Tensor

    def save(self, path: Path, executor: Executor) -> Future[None]:
        """Have `executor` write a safetensors file at `path`, with H and G compressed. Its keys are a stored format."""
        H_roots, H = _pack_symmetric(self.H[None])
        G_roots, G = _pack_symmetric(self.G)
        tensors = {
            "H_roots": H_roots,
            "H": H,
            "G_roots": G_roots,
            "G": G,
            "peaks": self.input_peaks,
            "token_weights": self.token_weights,
        }
        host_tensors = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        transfers = torch.cuda.current_stream(H.device).record_event() if H.is_cuda else None

        def write_file() -> None:
            if transfers is not None:
                transfers.synchronize()
            save_file(host_tensors, path)

        return executor.submit(write_file)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        """Read the file that `save` wrote at `path` onto `device`."""
        tensors = {name: copy_to_device(tensor, device) for name, tensor in load_file(path).items()}
        H = _unpack_symmetric(tensors["H_roots"], tensors["H"])
        G = _unpack_symmetric(tensors["G_roots"], tensors["G"])
        return cls(H[0], G, tensors["peaks"], tensors["token_weights"])


def _pack_symmetric(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Compress symmetric float32 `blocks` [block_count, n, n] to a quarter, with an error far below the damping.

    Returns:
        The square roots of the diagonals, [block_count, n], and int16 correlations [block_count, n / 2, n]. The left
        half holds one triangle of each diagonal quadrant, and the right half holds the upper right quadrant.
    """
    roots = blocks.diagonal(dim1=1, dim2=2).sqrt()
    half = blocks.shape[1] // 2
    inverse_roots = 1 / roots.clamp_min(1e-18)
    correlations = (blocks * inverse_roots[:, :, None]).mul_(inverse_roots[:, None] * CORRELATION_SCALE)
    correlations = correlations.round_().clamp_(-CORRELATION_SCALE, CORRELATION_SCALE).short()
    triangles = correlations[:, :half, :half].triu(1) + correlations[:, half:, half:].tril(-1)
    return roots.contiguous(), torch.cat([triangles, correlations[:, :half, half:]], 2)


def _unpack_symmetric(roots: Tensor, packed: Tensor) -> Tensor:
    """Invert `_pack_symmetric`."""
    triangles, upper_right = packed.chunk(2, 2)
    upper_left = triangles.triu(1)
    lower_right = triangles.tril(-1)
    correlations = torch.cat(
        [
            torch.cat([upper_left + upper_left.mT, upper_right], 2),
            torch.cat([upper_right.mT, lower_right + lower_right.mT], 2),
        ],
        1,
    )
    correlations.diagonal(dim1=1, dim2=2).fill_(CORRELATION_SCALE)
    return correlations.float().mul_(roots[:, :, None] / CORRELATION_SCALE).mul_(roots[:, None])


def _flatten_and_pad(x: Tensor) -> Tensor:
    """Return `x` [..., width] as [token_count, width padded to whole cells], in its device's compute dtype."""
    x = x.flatten(0, -2).to(COMPUTE_DTYPES[x.device.type])
    return pad(x, (0, -x.shape[1] % CELL_SIZE)) if x.shape[1] % CELL_SIZE else x


def _compute_row_norms(matrix: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
    return norms


def choose_stripe_cells(row_block_count: int, max_stripe_cells: int) -> int:
    """Return the height of a stripe in cells: the largest divisor of `row_block_count` up to `max_stripe_cells`."""
    return max(size for size in range(1, max_stripe_cells + 1) if row_block_count % size == 0)


class HessianAccumulator:
    """The running sums behind one group's HessianFactors.

    Args:
        member_rows: The row count of each member.
        column_count: The width of the members' shared input.
        stripe_cells: The maximum height of a stripe, in cells.
        device: Holds the sums.
    """

    def __init__(self, member_rows: Sequence[int], column_count: int, stripe_cells: int, device: torch.device) -> None:
        row_block_count = sum(map(count_cells, member_rows))
        padded_columns = count_cells(column_count) * CELL_SIZE
        blocks_per_stripe = choose_stripe_cells(row_block_count, stripe_cells)
        stripe_rows = CELL_SIZE * blocks_per_stripe
        self.H = torch.zeros(padded_columns, padded_columns, device=device)
        self.G = torch.zeros(row_block_count // blocks_per_stripe, stripe_rows, stripe_rows, device=device)
        self.input_peaks = torch.zeros(padded_columns, device=device)
        self.token_weights = [torch.zeros(0, device=device)]

    @torch.no_grad()
    def add_batch(self, x: Tensor, gradients: Sequence[Tensor]) -> None:
        """Accumulate the input `x` [..., column_count] and each member's output `gradients` [..., row_count]."""
        x = _flatten_and_pad(x)
        g = torch.cat([_flatten_and_pad(gradient) for gradient in gradients], 1)
        # The exact Fisher weights a token by |g|^2, but then a few tokens dominate H: for q, k and v, about 1 in 100.
        token_weights = _compute_row_norms(g)
        weighted_x = x * token_weights.sqrt().to(x.dtype)[:, None]
        weighted_g = g.mul_(_compute_row_norms(x).to(g.dtype)[:, None])
        accumulate_products(self.H[None], weighted_x, weighted_x)
        accumulate_products(self.G, weighted_g, weighted_g)
        torch.maximum(self.input_peaks, x.abs().amax(0), out=self.input_peaks)
        self.token_weights.append(token_weights)

    @torch.no_grad()
    def add_embedding_batch(self, tokens: Tensor, gradients: Sequence[Tensor]) -> None:
        """Accumulate an embedding, as if it were a head whose input is its gradient and whose gradient is one-hot.

        Args:
            tokens: int64 token ids, of any shape.
            gradients: One tensor [*tokens.shape, column_count], the gradient of the embedding's output.
        """
        g = _flatten_and_pad(*gradients)
        accumulate_products(self.H[None], g, g)
        diagonal = self.G.diagonal(dim1=1, dim2=2)
        # Only the CPU's bincount adds in a deterministic order.
        row_sums = tokens.flatten().cpu().bincount(_compute_row_norms(g).square().cpu(), diagonal.numel())
        diagonal += row_sums.to(diagonal).view(diagonal.shape)

    @property
    def token_count(self) -> int:
        """The number of accumulated tokens with a nonzero gradient, which excludes padding."""
        return int(torch.cat(self.token_weights).count_nonzero())

    def compute_factors(self, token_count: int) -> HessianFactors:
        """Normalize the sums in place, and return them. G is averaged over the whole text's `token_count`."""
        H = self.H.div_(self.H.trace().clamp_min(1e-30))
        return HessianFactors(H, self.G.div_(token_count), self.input_peaks, torch.cat(self.token_weights))
