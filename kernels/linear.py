"""The linear operation that every engine calls, and the choice of its kernel backend."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Protocol, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from tessera.kernels.check import RouteCheckError, check_routes
from tessera.kernels.columns import ColumnMatrix
from tessera.kernels.cpu.backend import CpuBackend
from tessera.kernels.footprint import Mode
from tessera.kernels.ladders import pack_resident_ladders
from tessera.kernels.original.cpu import ColumnCpuBackend
from tessera.kernels.original.layout import pack_column_matrices, pack_resident_nvfp4
from tessera.kernels.reference import GRID_DTYPES, CodedMatrix
from tessera.kernels.stack import PackedWeights, pack_matrices
from tessera.kernels.weights import Ladder, QuantizedWeight

__all__ = ["CodedExperts", "CodedLinear", "CodedModule", "Mode"]

ACTIVATION_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FALLBACK_DEVICES: set[torch.device] = set()  # on which the tuned kernels have failed to compile or launch


class KernelBackend(Protocol):
    """The kernels of one kind of device, bound to one module's packed weights."""

    @property
    def packed(self) -> PackedWeights:
        """The weights, in the layout that the kernels read."""

    @property
    def probe_token_counts(self) -> Sequence[int]:
        """Batch sizes that together exercise every kernel."""

    def multiply(self, x: Tensor, choices: Tensor | None) -> tuple[str, Tensor]:
        """Multiply `x` by the weights, on the route that suits the batch size.

        Args:
            x: [token_count, columns].
            choices: Flat expert indices, an equal number for each token in order. None for a dense module.

        Returns:
            The route's name, and [token_count or len(choices), spanned_rows or padded_rows] in the dtype of `x`.
        """


# Returns its argument, or raises RouteCheckError.
type BackendCheck = Callable[[KernelBackend], KernelBackend]


def select_backend(
    device: torch.device, create_backend: Callable[[bool], KernelBackend], check: BackendCheck
) -> KernelBackend:
    """Return a checked backend with the tuned kernels, or warn and fall back to the portable kernels.

    Args:
        device: A CUDA device. After one failure, later modules on it skip the tuned kernels.
        create_backend: Takes whether the tuned kernels, which are written in Gluon, may be used.
        check: Launches every kernel of a backend.

    Raises:
        RouteCheckError: A kernel ran and gave a wrong result. That does not cause a fallback.
    """
    if device not in FALLBACK_DEVICES:
        try:
            return check(create_backend(True))
        except (RouteCheckError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Gluon is experimental, and Triton's compiler passes raise errors of many types
            FALLBACK_DEVICES.add(device)
            warnings.warn(f"Using the slower portable kernels, as the tuned kernels failed: {error!r}", stacklevel=2)
    return check(create_backend(False))


def build_backend(packed: PackedWeights, resident: bool, check: BackendCheck) -> KernelBackend:
    """Return a backend that has passed `check`, on the device of `packed`. If `resident`, it decodes the tile now."""
    device = packed.row_scales.device
    if device.type == "cpu":
        return CpuBackend(packed, resident).run_check(check)

    # Triton is installed on Linux only.
    from tessera.kernels.cuda.backend import CudaBackend
    from tessera.kernels.cuda.device import get_device_properties

    properties = get_device_properties(device)

    def create_backend(allow_tuned_kernels: bool) -> KernelBackend:
        use_tuned_kernels = allow_tuned_kernels and properties.use_tuned_kernels
        return CudaBackend(packed, resident, replace(properties, use_tuned_kernels=use_tuned_kernels))

    return select_backend(device, create_backend, check)


def build_column_backend(
    experts: Sequence[Sequence[ColumnMatrix]],
    device: torch.device,
    bias: Tensor | None,
    resident: bool,
    check: BackendCheck,
) -> KernelBackend:
    """Return a backend for the column matrices of `experts` that has passed `check`.

    Only streamed column matrices need kernels of their own. If `resident`, they are decoded to an ordinary tile.
    """
    grid = experts[0][0].grid
    if resident and grid == "e2m1":
        return build_backend(pack_resident_nvfp4(experts, device, bias), True, check)

    packed = pack_column_matrices(experts, device, bias)
    if device.type == "cpu":
        backend = ColumnCpuBackend(packed, False)
        if resident:
            return build_backend(packed.with_tile(backend.dequantize_tile(GRID_DTYPES[grid])), True, check)
        return check(backend)

    from tessera.kernels.cuda.device import get_device_properties
    from tessera.kernels.original.gpu import ColumnCudaBackend

    device = packed.row_scales.device  # has an index, which the argument may lack
    create_backend = partial(ColumnCudaBackend, packed, get_device_properties(device))
    if resident:
        return build_backend(packed.with_tile(create_backend(False).dequantize_tile(GRID_DTYPES[grid])), True, check)
    return select_backend(device, create_backend, check)


def build_stage_backends(
    experts: Sequence[Sequence[QuantizedWeight]],
    device: torch.device,
    bias: Tensor | None,
    resident: bool,
    routed: bool,
) -> list[KernelBackend]:
    """Return the checked backends whose outputs sum to the module's: one per stage for a streamed ladder, else one.

    Args:
        experts: The members of each expert. A dense module is one expert.
        bias: [sum of an expert's member rows].
        resident: Whether to decode the weights now, instead of in each call.
        routed: Whether calls pass expert choices. The load-time check then probes the last expert.

    Raises:
        ValueError: The weights differ in format, stage count or shape.
        RouteCheckError: A route differs from the reference.
    """

    @torch.no_grad()
    def check_backend(members: Sequence[QuantizedWeight], bias: Tensor | None, backend: KernelBackend) -> KernelBackend:
        expert_index = len(experts) - 1 if routed else None
        multiply = partial(_multiply_unpadded, backend)
        check_routes(
            multiply, backend.probe_token_counts, members, expert_index, bias, backend.packed.row_scales.device
        )
        return backend

    formats = {(type(member), len(member.stages)) for members in experts for member in members}
    if len(formats) > 1:
        descriptions = sorted(f"{weight_type.__name__} ({stage_count})" for weight_type, stage_count in formats)
        raise ValueError(
            f"The matrices of one module must have the same format and as many stages, not {', '.join(descriptions)}."
        )
    weight_type, stage_count = formats.pop()

    check = partial(check_backend, experts[-1], bias)
    if weight_type is ColumnMatrix:
        return [build_column_backend(cast(Sequence[Sequence[ColumnMatrix]], experts), device, bias, resident, check)]
    if weight_type is Ladder and resident:
        return [build_backend(pack_resident_ladders(experts, device, bias), True, check)]

    backends = []
    for stage_index in range(stage_count):
        stage = [[cast(CodedMatrix, member.stages[stage_index]) for member in members] for members in experts]
        stage_bias = bias if stage_index == 0 else None
        packed = pack_matrices(stage, device, stage_bias, resident)
        backends.append(build_backend(packed, resident, partial(check_backend, stage[-1], stage_bias)))
    return backends


def _multiply_unpadded(backend: KernelBackend, x: Tensor, choices: Tensor | None) -> tuple[str, Tensor]:
    route, y = backend.multiply(x, choices)
    return route, backend.packed.drop_padding(y)


class CodedModule(nn.Module):
    """The base of `CodedLinear` and `CodedExperts`. It stays on the device that it was built for.

    Args:
        experts: The members of each expert. A dense module is one expert.
        mode: "streamed" holds the compressed bits, and "resident" a tile that is decoded at load.
        device: A CPU or a CUDA device.
        bias: [sum of an expert's member rows].
        routed: Whether calls pass expert choices.

    Attributes:
        routes: The number of calls on each route. A CUDA graph counts when it is captured, not when it is replayed.

    Raises:
        ValueError: `mode` or `device` is unsupported, or the weights cannot form one module.
        RouteCheckError: A route differs from the reference.
    """

    def __init__(
        self,
        experts: Sequence[Sequence[QuantizedWeight]],
        mode: Mode,
        device: torch.device,
        bias: Tensor | None,
        routed: bool,
    ) -> None:
        super().__init__()
        if mode not in ("streamed", "resident"):
            raise ValueError(f"mode must be 'streamed' or 'resident', not {mode!r}.")
        if torch.device(device).type not in ("cpu", "cuda"):
            raise ValueError(f"device must be a CPU or a CUDA device, not {device}.")
        self.backends = build_stage_backends(experts, torch.device(device), bias, mode == "resident", routed)
        packed = self.backend.packed
        self.mode = mode
        self.device = packed.row_scales.device
        self.rows = sum(packed.member_rows)
        self.columns = packed.columns
        self.routes: Counter[str] = Counter()
        self._register_handle()

    def _register_handle(self) -> None:
        self.handle = next(HANDLE_COUNTER)
        MODULES_BY_HANDLE[self.handle] = self

    def __setstate__(self, state: dict[str, object]) -> None:
        nn.Module.__setstate__(self, state)
        self._register_handle()  # a copy may outlive its original

    @property
    def backend(self) -> KernelBackend:
        """The first stage's backend, which is the only one except in a streamed ladder."""
        return self.backends[0]

    @property
    def held_bytes(self) -> int:
        """The measured device memory of the weights, excluding the bias and shared tables."""
        return sum(backend.packed.held_bytes for backend in self.backends)

    def _flatten_input(self, x: Tensor) -> Tensor:
        """Validate `x` [..., columns], and reshape it to [token_count, columns]."""
        if x.shape[-1] != self.columns or x.dtype not in ACTIVATION_DTYPES or x.device != self.device:
            raise ValueError(
                f"Expected x of shape [..., {self.columns}] in float32, bfloat16 or float16 on {self.device}, "
                f"not {list(x.shape)} in {x.dtype} on {x.device}."
            )
        return x.reshape(-1, self.columns)

    def extra_repr(self) -> str:
        return f"{self.rows} x {self.columns}, {self.backend.packed.codebook.grid}, {self.mode}"


# A custom op takes only tensors and scalars, so it looks its module up by an integer handle.
HANDLE_COUNTER = count()
MODULES_BY_HANDLE: WeakValueDictionary[int, CodedModule] = WeakValueDictionary()


@torch.library.custom_op("tessera::linear", mutates_args=())
def run_linear(x: Tensor, choices: Tensor | None, handle: int, rows: int) -> Tensor:
    """Multiply by a module's weights. The op chooses the route, so one compiled graph serves every batch size.

    Args:
        x: [token_count, columns].
        choices: Flat expert indices, or None for a dense module.
        handle: The module's key in MODULES_BY_HANDLE.
        rows: The module's output width, for shape inference.

    Returns:
        [token_count or len(choices), rows] in the dtype of `x`.
    """
    if x.numel() == 0 or (choices is not None and choices.numel() == 0):
        return x.new_empty(0, rows)
    module = MODULES_BY_HANDLE[handle]
    results = [_multiply_unpadded(backend, x.detach(), choices) for backend in module.backends]
    routes, products = zip(*results, strict=True)
    module.routes.update(set(routes))
    y: Tensor = sum(products[1:], products[0])
    return y


@run_linear.register_fake
def _create_fake_output(x: Tensor, choices: Tensor | None, handle: int, rows: int) -> Tensor:
    return x.new_empty((x if choices is None else choices).shape[0], rows)


class CodedLinear(CodedModule):
    """A linear layer whose weight is `members` concatenated by rows. They share a codebook and column scales.

    `CodedModule` documents the other arguments.
    """

    def __init__(
        self, members: Sequence[QuantizedWeight], mode: Mode, device: torch.device, bias: Tensor | None = None
    ) -> None:
        super().__init__([members], mode, device, bias, routed=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [..., columns], in float32, bfloat16 or float16, to [..., rows] in the same dtype."""
        y: Tensor = run_linear(self._flatten_input(x), None, self.handle, self.rows)
        return y.view(*x.shape[:-1], self.rows)


class CodedExperts(CodedModule):
    """One projection of a mixture of experts. Each of `experts` lists its members, and may have its own column scales.

    `CodedModule` documents the other arguments.
    """

    def __init__(self, experts: Sequence[Sequence[QuantizedWeight]], mode: Mode, device: torch.device) -> None:
        super().__init__(experts, mode, device, None, routed=True)
        self.expert_count = len(experts)

    def forward(self, x: Tensor, choices: Tensor) -> Tensor:
        """Multiply each token by the weights of its top-k experts.

        Args:
            x: [token_count, columns] or [token_count, k, columns], in float32, bfloat16 or float16.
            choices: Integer expert indices [token_count, k]. An index out of range, such as -1, gives zeros.

        Returns:
            [token_count, k, rows] in the dtype of `x`.
        """
        if choices.dim() != 2 or x.shape[:-1] not in (choices.shape[:1], choices.shape):
            raise ValueError(
                f"choices must have shape [token_count, k] to match x of shape {list(x.shape)}, "
                f"not {list(choices.shape)}."
            )
        if choices.is_floating_point() or choices.device != self.device:
            raise ValueError(f"choices must be integers on {self.device}, not {choices.dtype} on {choices.device}.")
        y: Tensor = run_linear(self._flatten_input(x), choices.reshape(-1), self.handle, self.rows)
        return y.view(*choices.shape, self.rows)
