"""A source model's directory: its location, tensors, side files and digest."""

import glob
import json
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from tessera.errors import FormatError, InputError, summarize_error
from tessera.format.digests import digest_bytes, digest_file, digest_json
from tessera.format.documents import read_json_object
from tessera.format.tensorfile import TensorFile
from tessera.models.quantized_source import build_dequantized_specs, find_quantized_tensors, remove_quantization_config
from tessera.models.side_files import VOCABULARY_FILE_PATTERN, find_side_files, is_side_file

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_WEIGHT_FILE = "model.safetensors"
WEIGHT_FILE_PATTERN = re.compile(r"[^/]+\.safetensors(\.index\.json)?")
SHARD_NAME_PATTERN = re.compile(r"[^/\0]+\.safetensors")  # Transformers would unpickle a file with another suffix
# What a cached snapshot must have besides the weights. Transformers caches few other files.
REQUIRED_FILE_GLOBS = ["*config.json", "token*.json", "chat_template.*"]


def _find_cached_snapshot(repository: str, revision: str | None, globs: list[str]) -> Path | None:
    """Return the cached snapshot, or None if it lacks a file that matches `globs` and that the cache lists."""
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=globs, ignore_patterns="*/*", local_files_only=True
            )
        )
    except (OSError, ValueError):
        return None


def _is_complete_snapshot(snapshot: Path) -> bool:
    has_tokenizer = any(VOCABULARY_FILE_PATTERN.fullmatch(path.name) and path.exists() for path in snapshot.iterdir())
    return has_tokenizer and all(path.exists() for path in (snapshot / CONFIG_FILE, *list_weight_files(snapshot)))


def _download_snapshot(repository: str, revision: str | None, extra_names: Collection[str]) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    # This raises without a connection, whereas `snapshot_download` would return an incomplete snapshot.
    names = list_repo_files(repository, revision=revision)
    globs = [glob.escape(name) for name in names if is_side_file(name) or WEIGHT_FILE_PATTERN.fullmatch(name)]
    globs += extra_names
    return Path(snapshot_download(repository, revision=revision, allow_patterns=globs))


def locate_model(model: str, extra_names: Collection[str] = ()) -> Path:
    """Return the local directory of a model. Files that the hub cache lacks are downloaded.

    Args:
        model: A directory, or a hub repository as `owner/name` or `owner/name@revision`.
        extra_names: Files to download besides the weights and the side files, if the repository has them.

    Raises:
        InputError: `model` is not a directory, and it is not a hub model that is cached or can be downloaded.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    repository, _, requested_revision = model.partition("@")
    if path.exists() or model.startswith((".", "/", "~")) or repository.count("/") > 1:
        raise InputError(f"{model} is not a directory. Give a model directory, or a hub name such as owner/model.")
    revision = requested_revision or None
    snapshot = _find_cached_snapshot(repository, revision, [*REQUIRED_FILE_GLOBS, *extra_names])
    if snapshot and _is_complete_snapshot(snapshot):
        return snapshot
    partial_snapshot = _find_cached_snapshot(repository, revision, [CONFIG_FILE])
    if partial_snapshot:
        revision = partial_snapshot.name  # download the missing files from the commit of the cached weights
    try:
        return _download_snapshot(repository, revision, extra_names)
    except Exception as error:  # the hub client's exceptions share no narrower base class
        if partial_snapshot:
            raise InputError(
                f"The cached {model} lacks its tokenizer or other files, and the hub did not provide them "
                f"({summarize_error(error)}). Connect to the hub, or give a directory with the complete model."
            ) from error
        raise InputError(
            f"{model} is not a directory, and downloading it from the hub failed ({summarize_error(error)}). "
            "Check the name."
        ) from error


def list_weight_files(directory: Path) -> list[Path]:
    """Return the paths of the safetensors files that the model in `directory` should have. They may be missing.

    Raises:
        InputError: The index names a file that is not a safetensors file in `directory`.
    """
    index_path = directory / INDEX_FILE
    if (directory / SINGLE_WEIGHT_FILE).exists() or not index_path.exists():
        return [directory / SINGLE_WEIGHT_FILE]
    weight_map = read_json_object(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(SHARD_NAME_PATTERN.fullmatch, map(str, weight_map.values()))):
        raise InputError(f"{index_path} must have a weight_map that names .safetensors files beside it.")
    return [directory / name for name in sorted(set(weight_map.values()))]


def _open_weight_files(directory: Path) -> list[TensorFile]:
    paths = list_weight_files(directory)
    if missing_names := [path.name for path in paths if not path.is_file()]:
        raise InputError(
            f"{directory} has no {missing_names[0]}. Tessera reads safetensors only, never pickles: "
            "download the missing file, or save the model again with save_pretrained."
        )
    try:
        return [TensorFile(path) for path in paths]
    except FormatError as error:
        raise InputError(f"{error} Download the file again.") from error


class SourceModel:
    """A Hugging Face model, with its weight files memory-mapped. An FP8 or MXFP4 model is described as if dequantized.

    Args:
        model: A directory or a hub repository, as for `locate_model`.
        private_paths: Resolved paths of the user's own files, which are never side files, whatever their names.

    Attributes:
        directory: The model's local directory.
        config: The parsed config.json, without its quantization settings.
        specs: The dtype and shape of each tensor after dequantization, by name. `read_tensor` reads any of them.
        quantized_tensors: Those that are stored as codes and scales.
        stored_specs: The dtype and shape of each tensor in the files, by name.
        data: The mapped bytes of each of those.
        file_bytes: The total size of the weight files.
        side_files: The path of each side file except config.json, by relative name.

    Raises:
        InputError: The model cannot be located, lacks a file, has a corrupt one, or has an unsupported quantization.
    """

    def __init__(self, model: str, private_paths: Collection[Path] = ()) -> None:
        self.directory = locate_model(model)
        if not (self.directory / CONFIG_FILE).is_file():
            raise InputError(f"{self.directory} has no {CONFIG_FILE}. Give the directory that save_pretrained wrote.")
        self._stored_config = read_json_object(self.directory / CONFIG_FILE)
        self.config = remove_quantization_config(self._stored_config)
        self._files = _open_weight_files(self.directory)
        self.stored_specs = {name: spec for file in self._files for name, spec in file.specs.items()}
        self.data = {name: data for file in self._files for name, data in file.data.items()}
        self.quantized_tensors = find_quantized_tensors(self._stored_config, self.stored_specs)
        self.specs = build_dequantized_specs(self.config, self.stored_specs, self.quantized_tensors)
        self.file_bytes = sum(len(file.header) + sum(map(len, file.data.values())) for file in self._files)
        self.side_files = {
            name: path
            for name, path in find_side_files(self.directory).items()
            if name != CONFIG_FILE and path.resolve() not in private_paths
        }

    @property
    def revision(self) -> str | None:
        """The commit hash, if `directory` is a snapshot in the hub cache."""
        return self.directory.name if self.directory.parent.name == "snapshots" else None

    def list_omitted_files(self) -> list[str]:
        """Return the entries of `directory` that no checkpoint includes. A subdirectory's name ends in a slash."""
        weight_names = [path.name for path in list_weight_files(self.directory)]
        used_entries = {name.partition("/")[0] for name in (CONFIG_FILE, INDEX_FILE, *self.side_files, *weight_names)}
        omitted_paths = [path for path in self.directory.iterdir() if path.name not in used_entries]
        return sorted(f"{path.name}/" if path.is_dir() else path.name for path in omitted_paths)

    def release_pages(self) -> None:
        """Release the resident pages of the mapped files. `data` stays valid."""
        for file in self._files:
            file.release_pages()

    def _digest_tensor(self, name: str) -> str:
        digest = digest_bytes(self.data[name])
        self.release_pages()
        return digest

    @cached_property
    def digest(self) -> str:
        """The digest of the config and the tensors, independent of JSON formatting and of sharding."""
        with ThreadPoolExecutor() as pool:
            digests = zip(self.stored_specs.items(), pool.map(self._digest_tensor, self.stored_specs), strict=True)
            tensors = {name: (spec.dtype, spec.shape, digest) for (name, spec), digest in digests}
        return digest_json({"config": json.dumps(self._stored_config, sort_keys=True), "tensors": tensors})

    @cached_property
    def side_files_digest(self) -> str:
        """The digest of the names and contents of `side_files`."""
        return digest_json({name: digest_file(path) for name, path in self.side_files.items()})
