"""The source model that stages compute with."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tessera.flows.type_aliases import StrPath
from tessera.format.inventory import Inventory
from tessera.kernels.cpu.backend import HAS_FAST_BF16
from tessera.models.devices import choose_device, get_memory_bytes
from tessera.models.forward_check import validate_layerwise_execution
from tessera.models.layerwise import LayerwiseModel
from tessera.models.loading import load_config, load_source_model
from tessera.models.sampling.sampler import generate_greedy
from tessera.models.source import SourceModel
from tessera.models.structure import build_inventory
from tessera.models.weights import read_tensor
from tessera.serving.identity import get_architecture

SAMPLING_DTYPES = {"cpu": torch.bfloat16 if HAS_FAST_BF16 else torch.float32, "cuda": torch.bfloat16}
MAX_SAMPLING_MEMORY_FRACTION = 0.6  # of the device's memory, for the whole model's weights


class ModelContext:
    """A source model on a device. Its weights are loaded only when a stage that is not cached needs them.

    Args:
        source: The model's files.
        inventory: Its matrices.
        config: Its Transformers configuration.
        device: The device to compute on.
    """

    def __init__(
        self, source: SourceModel, inventory: Inventory, config: PreTrainedConfig, device: torch.device
    ) -> None:
        self.source = source
        self.inventory = inventory
        self.config = config
        self.device = device

    @cached_property
    def cache_identity(self) -> dict[str, str]:
        """The source's digest, and the device's architecture, on which floating-point results depend."""
        return {"source": self.source.digest, "architecture": get_architecture(self.device.type)}

    @cached_property
    def layerwise_model(self) -> LayerwiseModel:
        """Raises InputError if running the model one layer at a time would change its output."""
        with torch.inference_mode(False):  # with cached teacher states, the first use is within an evaluation
            model = LayerwiseModel(self.source, self.device)
            validate_layerwise_execution(model)
        return model

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def sampling_bytes(self) -> int:
        """The memory that the weights take in `load_whole_model`."""
        element_count = sum(spec.element_count for spec in self.source.specs.values())
        return element_count * SAMPLING_DTYPES[self.device.type].itemsize

    @property
    def max_sampling_bytes(self) -> float:
        return MAX_SAMPLING_MEMORY_FRACTION * get_memory_bytes(self.device)

    @property
    def can_sample(self) -> bool:
        """Whether all weights fit in the device's memory. Sampling reads all of them for each token."""
        return self.sampling_bytes <= self.max_sampling_bytes

    def load_whole_model(self) -> PreTrainedModel:
        """Load every layer at once, in the device's sampling dtype. Raises InputError if the model cannot generate."""
        # Opening the layer-wise model first validates the source's tensors.
        model = load_source_model(self.layerwise_model.source, self.device, SAMPLING_DTYPES[self.device.type])
        with self.layerwise_model.refuse_on_error("generate text with"):
            generate_greedy(model, [0], 2)
        return model

    def read_weights(self, names: Sequence[str]) -> list[Tensor]:
        """Read the matrices `names` onto the device, each as [row_count, column_count]."""
        matrices = [self.inventory.matrices[name] for name in names]
        return [read_tensor(self.source, matrix.tensor, self.device, matrix) for matrix in matrices]


def load_model_context(model: StrPath, device_name: str | None, private_paths: Collection[Path] = ()) -> ModelContext:
    """Locate a source model and read its structure, without reading a weight.

    Args:
        model: A directory, a hub name, or NAME@REVISION.
        device_name: `cpu`, `cuda`, or None for the default.
        private_paths: Files that must not be copied from the model's directory into a checkpoint.

    Raises:
        InputError: The device or the model cannot be used.
    """
    device = choose_device(device_name)
    source = SourceModel(str(model), set(private_paths))
    return ModelContext(source, build_inventory(source), load_config(source.directory), device)
