"""Runs consecutive linear modules on a GPU, with a norm or a gate between each two.

One kernel computes a module's output transform, the norm or gate, and the next module's input transform.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from torch import Tensor

from tessera.kernels.code import CELL_SIZE
from tessera.kernels.cuda import fused_ops
from tessera.kernels.cuda.backend import CudaBackend
from tessera.kernels.cuda.device import DeviceProperties
from tessera.kernels.cuda.fused_ops import InputSource
from tessera.kernels.cuda.partial_sums import PartialSums, transform_output
from tessera.kernels.linear import CodedModule

MAX_FUSED_NORM_COLUMNS = 8192  # one program holds the whole row in registers
# At these counts fusion gains nothing, and is 6% slower if the GEMV leaves too few registers for a fused norm.
UNFUSED_TOKEN_COUNTS = range(9, 25)

type Linear = Callable[[Tensor], Tensor]


class RmsNorm(NamedTuple):
    """A norm of a module's output plus the residual stream. `weight` is contiguous [columns]."""

    weight: Tensor
    epsilon: float


def _get_fusable_backend(module: Linear) -> CudaBackend | None:
    """Return the backend of a `module` that has one stage on a GPU and no padding between its rows, or else None."""
    if not isinstance(module, CodedModule) or len(module.backends) > 1:
        return None
    backend = module.backend
    return backend if isinstance(backend, CudaBackend) and backend.packed.spanned_rows == module.rows else None


def _start_multiply(module: Linear, x: Tensor, source: InputSource | None) -> PartialSums | Tensor:
    backend = _get_fusable_backend(module)
    if backend is None:
        return module(x)
    route, product = backend.start_multiply(x, None, source)
    cast(CodedModule, module).routes[route] += 1
    return product if isinstance(product, PartialSums) else backend.packed.drop_padding(product)


def multiply_chain(
    x: Tensor,
    residual: Tensor | None,
    modules: Sequence[Linear],
    links: Sequence[RmsNorm | None],
    gpu: DeviceProperties,
) -> tuple[Tensor, Tensor | None]:
    """Apply `modules` in order, with `links` between them.

    Args:
        x: [token_count, columns].
        residual: [token_count, hidden_size] in the dtype of `x`. It may be None if no link is a norm.
        modules: Any that is not a `CodedLinear` runs without fusion.
        links: For each module but the first, the norm that gives its input, or None for SwiGLU.
        gpu: The current device.

    Returns:
        The last module's output [token_count, rows], and `residual` plus the input of each norm.
    """
    product = _start_multiply(modules[0], x, None)
    for module, norm in zip(modules[1:], links, strict=True):
        backend = _get_fusable_backend(module)
        column_count = backend.packed.columns if backend else 0
        is_supported = column_count <= MAX_FUSED_NORM_COLUMNS if norm else column_count % CELL_SIZE == 0
        source = None
        if backend and is_supported and isinstance(product, PartialSums) and len(x) not in UNFUSED_TOKEN_COUNTS:
            x = x.new_empty(len(x), column_count)
            if norm:
                assert residual is not None
                source, residual = fused_ops.create_norm_source(product, residual, *norm)
            else:
                source = fused_ops.create_swiglu_source(product)
        elif norm:
            x, residual = fused_ops.add_rms_norm(transform_output(product, gpu), residual, *norm, gpu)
        else:
            x = fused_ops.apply_swiglu(transform_output(product, gpu), gpu)
        product = _start_multiply(module, x, source)
    return transform_output(product, gpu), residual
