"""Fuzz a parser with atheris, under a memory limit. Any exception but FormatError and InputError stops the run.

Most inputs are a unit's bytes, read with a digest that always matches, so that mutations reach the later checks.
The others select values to change in a checkpoint's manifest or config, which is then sealed again and inspected.
"""

import argparse
import json
import os
import resource
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import atheris
import psutil

with atheris.instrument_imports(include=["tessera.format", "tessera.checkpoint"]):
    from tessera.api.files import inspect
    from tessera.checkpoint.reader import Checkpoint
    from tessera.format import original, unit

import tessera
from tessera.checkpoint.decode import build_quantized_weight
from tessera.encoder.codebook import codebook
from tessera.errors import FormatError, InputError
from tessera.format.digests import digest_json, serialize_canonical_json
from tessera.format.rungs import FAMILIES, PLAIN_FAMILIES
from tessera.kernels.weights import dequantize_weight

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import original_units, random_units, tiny

HEADROOM_BYTES = 2**29  # of address space, beyond what the process has before the first input
VALUES = [None, True, 0, 1, -1, 2, 64, 2**31, 10**30, 0.5, "", "x", "../x", "a.0.b", "expert", "bf16@2", [], {}, [[]]]
# The first byte of an input selects its type.
UNIT_PREFIX = b"U"
DOCUMENT_PREFIX = b"F"
DEQUANTIZATION_PERIOD = 8  # one accepted input in this many is also dequantized, which is slow


class ZeroHash:
    """A replacement for `hashlib.sha256` whose digest is always zero."""

    def __init__(self, data: bytes) -> None:
        self.digest = lambda: bytes(32)
        self.hexdigest = lambda: "00" * 32


def build_native_seeds(directory: Path) -> tuple[list[bytes], list[Path]]:
    """Return valid units in Tessera's format, and checkpoints that are written under `directory`."""
    model = tiny.build_tiny_model(
        "qwen3_moe", num_hidden_layers=1, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=64
    )
    model.save_pretrained(directory / "model")
    tessera.encode(directory / "model", ladder="1,2", out=directory / "whole", calibration_tokens=256)
    tessera.shard(directory / "whole", ranks=2, expert_parallel=True, out=directory / "sliced")
    families = *FAMILIES.values(), *PLAIN_FAMILIES.values()
    rungs = [random_units.LADDER, *(family.get_nearest_rung(600) for family in families)]
    with patch.object(unit, "sha256", ZeroHash):
        units = [
            *map(random_units.serialize_last_cell, rungs),
            *(unit.serialize_unit(random_units.make_random_unit(rung, 3, 70)) for rung in rungs),
        ]
    return units, [directory / "whole", directory / "sliced"]


def build_original_seeds(directory: Path) -> tuple[list[bytes], list[Path]]:
    """Return valid units and frames in tessera-quant's format, and checkpoints that are written under `directory`."""
    units = []
    frames = []
    for grid, q256, row_count, *arguments in ("E4M3", 896, 5, 6, 4), ("BF16", 640, 3, 258, 3), ("E2M1x2", 896, 4, 16):
        data = original_units.build_unit_file(grid, q256, row_count, *arguments, digest=lambda _: bytes(32))
        units.append(data)
        frames.append(original_units.build_frame_file([("a", row_count, data), ("b", row_count, data)]))
    tiny.build_tiny_model().save_pretrained(directory / "dense")
    checkpoints = [original_units.convert_to_original_format(directory / "dense", original_units.LLAMA_MODULES)]
    if (moe_directory := original_units.VECTORS / "tiny-moe").is_dir():
        checkpoints.append(shutil.copytree(moe_directory, directory / "routed", copy_function=shutil.copyfile))
    return units + frames, checkpoints


def parse_units(module: Any, data: bytes) -> None:
    """Parse `data` with `module`, which is `unit` or `original`. A unit that is accepted must dequantize."""
    units: list[Any]
    with patch.object(module, "sha256", ZeroHash):
        if module is unit:
            units = [unit.parse_unit(bytearray(data), "unit")]
        elif data.startswith(b"T"):  # a frame's magic number
            units = list(original.parse_frame(bytearray(data), "frame").values())
        else:
            units = [original.parse_column_unit(bytearray(data), "unit")]
    if zlib.crc32(data) % DEQUANTIZATION_PERIOD:
        return
    for parsed in units:
        codebooks = {parsed.rung.family: codebook(parsed.rung.family, 8)} if module is unit else {}
        assert parsed.describe_rates()
        assert dequantize_weight(build_quantized_weight(parsed, codebooks)).shape == (parsed.rows, parsed.columns)


def iterate_entries(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (container, key) for each entry of each object and array in the JSON `value`."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_entries(value[key])


def mutate_entry(content: Any, provider: Any) -> None:
    """Delete, rename or overwrite one entry of the JSON `content`, as the FuzzedDataProvider `provider` selects."""
    entries = list(iterate_entries(content))
    container, key = provider.PickValueInList(entries)
    donor, donor_key = provider.PickValueInList(entries)
    candidates = [*VALUES, *[donor[donor_key]] * 10, *[donor_key] * 3]
    value = json.loads(json.dumps(provider.PickValueInList(candidates)))
    action = provider.ConsumeIntInRange(0, 5)  # 0 deletes, 1 renames, and the rest overwrite
    if action > 1:
        container[key] = value
        return
    removed = container.pop(key)
    if action == 1 and removed is not None and isinstance(container, dict):
        container[str(value)] = removed


def inspect_mutated_checkpoint(documents: dict[Path, str], data: bytes) -> None:
    """Write one of `documents`, which maps a path to its valid JSON, with the mutations in `data`, and inspect it."""
    provider = atheris.FuzzedDataProvider(data)
    path, text = provider.PickValueInList(list(documents.items()))
    document = json.loads(text)
    for _ in range(provider.ConsumeIntInRange(1, 3)):
        mutate_entry(document.get("content") or document, provider)
    if "content" in document:
        document["sha256"] = digest_json(document["content"])
    path.write_bytes(serialize_canonical_json(document) + b"\n")
    inspect(path.parent, ranks=2, expert_parallel=provider.ConsumeBool())
    Checkpoint(path.parent, (1, 2)).compute_price()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=["ours", "original"])
    parser.add_argument("--seconds", type=int, default=600)
    options = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="tessera-fuzz-"))
    os.environ["TESSERA_HOME"] = str(directory / "home")
    is_native = options.format == "ours"
    module = unit if is_native else original
    seeds, checkpoints = (build_native_seeds if is_native else build_original_seeds)(directory)
    document_paths = [checkpoint / ("tessera.json" if is_native else "config.json") for checkpoint in checkpoints]
    documents = {path: path.read_text() for path in document_paths}
    corpus_directory = directory / "corpus"
    corpus_directory.mkdir()
    for index, seed in enumerate([*(UNIT_PREFIX + seed for seed in seeds), DOCUMENT_PREFIX + bytes(24)]):
        (corpus_directory / str(index)).write_bytes(seed)

    def test_one_input(data: bytes) -> None:
        with suppress(FormatError, InputError):
            if data.startswith(DOCUMENT_PREFIX):
                inspect_mutated_checkpoint(documents, data[1:])
            else:
                parse_units(module, data[1:])

    for seed in seeds:
        parse_units(module, seed)
    for checkpoint in checkpoints:  # starts the thread pools now, so that the limit excludes their memory
        inspect(checkpoint)
    limit_bytes = psutil.Process().memory_info().vms + HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
    flags = [f"-max_total_time={options.seconds}", "-timeout=20", "-max_len=8192", f"-artifact_prefix={directory}/"]
    atheris.Setup([sys.argv[0], *flags, "-print_final_stats=1", str(corpus_directory)], test_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
