"""External checkpoints: models in any format other than Tessera's. They can be measured, but never attested."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from tessera.checkpoint.manifest import MANIFEST
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import FormatError, InputError
from tessera.format.accountant import CODEBOOKS_FILE
from tessera.format.digests import digest_file, digest_json
from tessera.format.documents import read_json_object
from tessera.format.tensorfile import TensorFile
from tessera.models.quantized_source import list_quantization_configs
from tessera.models.source import CONFIG_FILE, INDEX_FILE, list_weight_files, locate_model

# vLLM reads the settings of older GPTQ, AWQ and ModelOpt checkpoints from these files.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
SCALE_PATTERN = re.compile(r"\.weight_scale(_inv)?$")


def read_quantization_config(directory: Path) -> dict[str, Any]:
    """Return the quantization settings of the model in `directory`, which are empty if it is not quantized."""
    for settings in list_quantization_configs(read_json_object(directory / CONFIG_FILE)):
        if isinstance(settings, dict):
            return settings
    paths = (directory / name for name in QUANTIZATION_FILES)
    return next((read_json_object(path) for path in paths if path.is_file()), {})


def is_tessera_checkpoint(directory: Path) -> bool:
    """Return whether `directory` holds a checkpoint of Tessera or of tessera-quant, even an incomplete one."""
    if any((directory / name).exists() for name in (MANIFEST, CODEBOOKS_FILE, "tessera_config.json")):
        return True
    return (directory / CONFIG_FILE).is_file() and read_quantization_config(directory).get("quant_method") == "tessera"


def _list_loaded_weight_files(directory: Path) -> list[Path]:
    """Without an index, vLLM loads every safetensors file, whatever its name."""
    indexed_paths = list_weight_files(directory)
    return (
        indexed_paths if (directory / INDEX_FILE).exists() else sorted(directory.glob("*.safetensors")) or indexed_paths
    )


class ExternalCheckpoint:
    """A safetensors model that an engine loads by its own means, such as BF16, FP8, AWQ, GPTQ or compressed-tensors.

    Args:
        directory: The model's directory.
        name: Identifies it in reports and receipts, so it must not contain a local path.

    Attributes:
        file_bytes: The size of the safetensors files.

    Raises:
        InputError: A file is missing or damaged.
    """

    def __init__(self, directory: Path, name: str) -> None:
        if not (directory / CONFIG_FILE).is_file():
            raise InputError(
                f"{directory} is not a checkpoint: it has no {CONFIG_FILE}. Give a checkpoint's directory."
            )
        self._settings = read_quantization_config(directory)
        weight_paths = _list_loaded_weight_files(directory)
        self._bytes_by_dtype: Counter[str] = Counter()
        for path in weight_paths:
            if not path.is_file():
                raise InputError(f"{directory} has no {path.name}. Tessera reads safetensors only, never pickles.")
            try:
                file = TensorFile(path)
            except FormatError as error:  # its exit status would read as a failed gate
                raise InputError(f"{error} Download the file again.") from error
            if not self._settings and (scale_name := next(filter(SCALE_PATTERN.search, file.specs), None)):
                raise InputError(
                    f"{path} has {scale_name}, and {CONFIG_FILE} has no quantization_config, so an engine would ignore "
                    "the scales. Restore the checkpoint's own config."
                )
            for tensor_name, spec in file.specs.items():
                self._bytes_by_dtype[spec.dtype] += len(file.data[tensor_name])
        self.directory = directory
        self.name = name
        self.file_bytes = sum(path.stat().st_size for path in weight_paths)
        settings_paths = (directory / filename for filename in (CONFIG_FILE, *QUANTIZATION_FILES))
        self._paths = [*weight_paths, *filter(Path.is_file, settings_paths)]
        self._modification_times = self._read_modification_times()

    def _read_modification_times(self) -> list[int | None]:
        return [path.stat().st_mtime_ns if path.exists() else None for path in self._paths]

    @property
    def is_modified(self) -> bool:
        """Whether a file that `digest` covers has been written since the checkpoint was opened."""
        return self._read_modification_times() != self._modification_times

    @cached_property
    def digest(self) -> str:
        """The digest of the names and contents of the weight files, the config and any quantization settings."""
        with ThreadPoolExecutor() as pool:
            digests = zip(self._paths, pool.map(digest_file, self._paths), strict=True)
            return digest_json({path.name: digest for path, digest in digests})

    @property
    def cache_identity(self) -> str:
        return self.digest

    @property
    def format(self) -> str:
        """The quantization method and its storage format or bit width, or else the dtype of most of the bytes."""
        if not (settings := self._settings):
            return max(self._bytes_by_dtype, key=self._bytes_by_dtype.__getitem__, default="empty")
        bit_width = f"{settings['bits']}-bit" if "bits" in settings else None
        parts = [settings.get("quant_method", "quantized"), bit_width or settings.get("format")]
        return " ".join(str(part) for part in parts if part)


type AnyCheckpoint = Checkpoint | ExternalCheckpoint


def open_any_checkpoint(argument: str) -> AnyCheckpoint:
    """Open a checkpoint of any format. Files that the hub cache lacks are downloaded.

    Args:
        argument: A directory, or a hub repository as `owner/name` or `owner/name@revision`.

    Raises:
        InputError: `argument` names no checkpoint.
        FormatError: It names a damaged Tessera checkpoint.
    """
    path = Path(argument).expanduser()
    if not path.exists() and "/" not in argument:  # a mistyped directory or alias is not sent to the hub
        raise InputError(
            f"{argument} does not exist. Give a checkpoint's directory, or a hub name such as owner/model."
        )
    directory = locate_model(argument, (MANIFEST, *QUANTIZATION_FILES))
    if is_tessera_checkpoint(directory):
        return Checkpoint(directory)
    return ExternalCheckpoint(directory, directory.name if path.is_dir() else argument)
