"""Encoded modules that follow `Module.to`. Each device packs the weights differently, so a move packs them again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from tessera.checkpoint.decode import load_quantized_weight
from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.runtime import Target, validate_servable
from tessera.errors import CheckError
from tessera.kernels.linear import CodedExperts, CodedLinear, CodedModule, Mode, build_stage_backends
from tessera.kernels.weights import QuantizedWeight


class UnitReader:
    """Reads the units of a verified `checkpoint`, whose files it keeps mapped. A pickled copy opens them again."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> tuple[Path, str]:
        return self.checkpoint.directory.absolute(), self.checkpoint.digest

    def __setstate__(self, state: tuple[Path, str]) -> None:
        directory, digest = state
        self.checkpoint = Checkpoint(directory)
        if self.checkpoint.digest != digest:
            raise CheckError(f"{directory} has changed since the model was pickled. Load it with from_pretrained.")


@dataclass(frozen=True)
class ModuleSource:
    """What a module is built from.

    Attributes:
        reader: The checkpoint.
        units_by_expert: The names of each expert's units. A dense module is one expert.
        mode: `streamed` or `resident`.
        bias: [row_count], for a dense module that has one.
    """

    reader: UnitReader
    units_by_expert: Sequence[Sequence[str]]
    mode: Mode
    bias: Tensor | None = None

    def load_weights(self) -> list[list[QuantizedWeight]]:
        """Return each expert's weights, as views of the mapped files."""
        return [
            [load_quantized_weight(self.reader.checkpoint, name) for name in names] for names in self.units_by_expert
        ]

    def load_servable_weights(self, device: torch.device) -> list[list[QuantizedWeight]]:
        """Return `load_weights()`, or raise as `validate_servable` does if `device` cannot serve them."""
        rungs = self.reader.checkpoint.manifest.rungs
        unit_rungs = {name: rungs[name] for names in self.units_by_expert for name in names}
        validate_servable(unit_rungs, Target("torch", self.mode, device.type))
        return self.load_weights()


class MovableModule(CodedModule):
    """A `CodedModule` that is rebuilt from its `source` when it is moved."""

    source: ModuleSource

    def rebuild(self, device: torch.device) -> None:
        """Pack the weights on `device`, and release those on the previous one."""
        weights = self.source.load_servable_weights(device)
        is_routed = isinstance(self, CodedExperts)
        self.backends = build_stage_backends(weights, device, self.source.bias, self.mode == "resident", is_routed)
        self.device = self.backend.packed.row_scales.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the device to which `to`, `cuda` or `cpu` moves tensors with `fn`. The dtype follows the input."""
        if (device := fn(torch.empty(0, device=self.device)).device) != self.device:
            self.rebuild(device)
        return self


class MovableLinear(MovableModule, CodedLinear):
    """The `CodedLinear` of `source`, initially on `device`."""

    def __init__(self, source: ModuleSource, device: torch.device) -> None:
        CodedLinear.__init__(self, source.load_servable_weights(device)[0], source.mode, device, source.bias)
        self.source = source


class MovableExperts(MovableModule, CodedExperts):
    """The `CodedExperts` of `source`, initially on `device`."""

    def __init__(self, source: ModuleSource, device: torch.device) -> None:
        CodedExperts.__init__(self, source.load_servable_weights(device), source.mode, device)
        self.source = source
