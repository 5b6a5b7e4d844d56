"""Writing a checkpoint, and checking that its size equals its price."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tessera.checkpoint.manifest import MANIFEST, MODEL_CARD, Manifest, Provenance, build_quantization_config
from tessera.checkpoint.output_directory import write_side_files
from tessera.errors import FormatError
from tessera.format.accountant import CODEBOOKS_FILE, Layout, compute_checkpoint_layout, compute_price
from tessera.format.codebooks import serialize_codebook
from tessera.format.digests import digest_bytes, digest_file
from tessera.format.import_guard import add_import_guard
from tessera.format.inventory import EMBEDDING, HEAD, Inventory
from tessera.format.plans import Assignment
from tessera.format.rungs import Family
from tessera.format.tensorfile import TensorFile, write_tensors
from tessera.format.unit import get_seal
from tessera.kernels.code import Codebook
from tessera.models.source import CONFIG_FILE, INDEX_FILE, SourceModel


def seal_checkpoint(
    directory: Path,
    manifest: Manifest,
    indexed_files: Layout,
    unindexed_files: Layout,
    config: Mapping[str, Any],
    side_files: Mapping[str, Path],
) -> Manifest:
    """Complete a checkpoint with its config, index and side files, and a manifest with the digests of everything.

    Args:
        directory: Already contains all safetensors files.
        manifest: The manifest, whose `headers`, `tensors` and `files` are ignored.
        indexed_files: The safetensors files to list in the index. Loaders read only these as weights.
        unindexed_files: The other safetensors files: the codebooks and any rank slices.
        config: The model's config, to which the quantization config and the import guard are added.
        side_files: The files to copy, by their names in the checkpoint.

    Returns:
        The manifest as written.
    """
    header_digests = {}
    tensor_digests = {}
    for file_name in indexed_files | unindexed_files:
        file = TensorFile(directory / file_name)
        header_digests[file_name] = digest_bytes(file.header)
        for tensor, data in file.data.items():
            tensor_digests[tensor] = get_seal(data) if tensor.endswith(".unit") else digest_bytes(data)
            file.release_pages()
    config = add_import_guard({**config, "quantization_config": build_quantization_config(manifest.rungs)})
    write_side_files(directory, config, indexed_files, side_files)
    file_digests = {
        name: digest_file(directory / name) for name in (CONFIG_FILE, INDEX_FILE, *side_files) if name != MODEL_CARD
    }
    manifest = replace(manifest, headers=header_digests, tensors=tensor_digests, files=file_digests)
    (directory / MANIFEST).write_bytes(manifest.to_bytes())
    return manifest


def _build_model_config(source: SourceModel, inventory: Inventory) -> dict[str, Any]:
    """Return the config of `source`, marked as untied if `inventory` has a separate head and embedding.

    A source may declare its head tied, yet store one that differs. Transformers then uses it, and vLLM would not.
    """
    if not {EMBEDDING, HEAD} <= {matrix.role for matrix in inventory.matrices.values()}:
        return source.config
    untied = {"tie_word_embeddings": False}
    config = source.config | untied
    if isinstance(text_config := config.get("text_config"), dict):
        config["text_config"] = text_config | untied
    return config


def finalize_checkpoint(
    directory: Path,
    source: SourceModel,
    inventory: Inventory,
    assignment: Assignment,
    codebooks: Mapping[Family, Codebook],
    provenance: Provenance,
) -> Manifest:
    """Turn a directory of shards into a checkpoint, by adding the codebooks and sealing it.

    Args:
        directory: Contains only the files that `write_shard` wrote.
        source: Supplies the config and the side files.
        inventory: The inventory of `source`.
        assignment: The rung of each unit in the shards.
        codebooks: The codebook of each family in `assignment`.
        provenance: What the manifest records about the encoding.

    Returns:
        The manifest as written.

    Raises:
        FormatError: The total size of the safetensors files differs from the price.
    """
    indexed_files = compute_checkpoint_layout(inventory, assignment)
    codebook_specs = indexed_files.pop(CODEBOOKS_FILE)
    codebook_data: dict[str, bytes] = {}
    for family, codebook in codebooks.items():
        codebook_data |= serialize_codebook(family, codebook)
    write_tensors(directory / CODEBOOKS_FILE, codebook_specs, codebook_data.__getitem__)

    matrices = {name: inventory.matrices[name] for name in assignment}
    replaced = {matrix.tensor: inventory.tensors[matrix.tensor] for matrix in matrices.values()}
    manifest = seal_checkpoint(
        directory,
        Manifest(provenance, dict(assignment), matrices, replaced, headers={}, tensors={}, files={}),
        indexed_files,
        {CODEBOOKS_FILE: codebook_specs},
        _build_model_config(source, inventory),
        source.side_files,
    )
    priced_bytes = compute_price(inventory, assignment).file_bytes
    written_bytes = sum((directory / name).stat().st_size for name in manifest.headers)
    if written_bytes != priced_bytes:
        raise FormatError(f"The checkpoint was priced at {priced_bytes} bytes, but {written_bytes} were written.")
    return manifest
