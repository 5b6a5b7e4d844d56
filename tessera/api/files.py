"""The commands that work on a checkpoint's files alone. Each returns what the command prints with --json."""

from collections.abc import Collection

from tessera.checkpoint import derive
from tessera.checkpoint.contents import StoredUnit
from tessera.checkpoint.manifest import MANIFEST, read_manifest
from tessera.checkpoint.original import UNCHECKED_FIELDS_NOTE, read_standalone_units
from tessera.checkpoint.ranks import TensorParallelPartitioner, compute_rank_price, list_stored_units
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import InputError
from tessera.flows.options.base import expand_path
from tessera.flows.options.file_commands import (
    DecodeOptions,
    ExpandOptions,
    InspectOptions,
    RepackOptions,
    ShardOptions,
    TruncateOptions,
    VerifyOptions,
)
from tessera.flows.options.signatures import bind_options
from tessera.flows.type_aliases import Report, StrPath
from tessera.format.accountant import compute_price
from tessera.format.plans import get_uniform_rung

TERMINAL_COLUMNS = ("bits_per_weight", "encoded_bytes", "file_bytes", "streamed_bytes", "resident_bytes")


def _open_checkpoint(path: StrPath, rank: int | None = None) -> Checkpoint:
    """`path` may be the checkpoint's directory, or one of its files."""
    expanded = expand_path(path)
    directory = expanded.parent if expanded.is_file() else expanded
    if rank is None:
        return Checkpoint(directory)
    if not (directory / MANIFEST).is_file() or (rank_count := read_manifest(directory).ranks) == 1:
        raise InputError(f"{path} is not a checkpoint in rank slices. Leave out --rank, or run `tessera shard`.")
    return Checkpoint(directory, (rank, rank_count))


def _describe_checkpoint(checkpoint: Checkpoint) -> Report:
    return {"checkpoint": str(checkpoint.directory), "digest": checkpoint.digest}


def _describe_unit(name: str, unit: StoredUnit, slices: Collection[StoredUnit]) -> Report:
    encoded_bytes = sum(unit_slice.terminal_bytes[-1] for unit_slice in slices)
    return {
        "name": name,
        "rung": str(unit.rung),
        "rows": unit.rows,
        "columns": unit.columns,
        "encoded_bytes": encoded_bytes,
        "bits_per_weight": 8 * encoded_bytes / (unit.rows * unit.columns),
        **unit.describe_rates(),
    }


def _describe_terminals(checkpoint: Checkpoint) -> list[Report]:
    """Return a ladder's size at each terminal, including those that `truncate` has removed."""
    rung = get_uniform_rung(checkpoint.manifest.rungs)
    if rung is None or not rung.ladder or checkpoint.manifest.ranks > 1:
        return []
    rows = []
    for terminal in rung.terminals:
        price = compute_price(checkpoint.inventory, dict.fromkeys(checkpoint.units, terminal)).to_dict()
        state = "selected" if terminal == rung else "held" if terminal.q256 < rung.q256 else "cut off"
        rows.append(
            {"terminal": terminal.q256 / 256, "state": state} | {name: price[name] for name in TERMINAL_COLUMNS}
        )
    return rows


def _describe_ranks(
    checkpoint: Checkpoint, rank_count: int | None = None, expert_parallel: bool = False
) -> list[Report]:
    if (stored_rank_count := checkpoint.manifest.ranks) > 1:
        if rank_count not in (None, stored_rank_count):
            raise InputError(f"{checkpoint.directory} is sliced for {stored_rank_count} ranks. Leave out --ranks.")
        return [compute_rank_price(checkpoint, rank, None) for rank in range(stored_rank_count)]
    if rank_count is None:
        return []
    partitioner = None if rank_count == 1 else TensorParallelPartitioner(checkpoint, rank_count, expert_parallel)
    return [compute_rank_price(checkpoint, rank, partitioner) for rank in range(rank_count)]


@bind_options(VerifyOptions)
def verify(options: VerifyOptions) -> Report:
    """Check every byte of a checkpoint against its digests, or only the bytes that one rank reads."""
    path = expand_path(options.path)
    if options.rank is None and (units := read_standalone_units(path)):
        counts = {"units": len(units), "file_bytes": path.stat().st_size}
        return {"ok": True, "file": str(options.path), **counts, "unchecked": UNCHECKED_FIELDS_NOTE}
    checkpoint = _open_checkpoint(options.path, options.rank)
    report = {
        "ok": True,
        **_describe_checkpoint(checkpoint),
        "units": sum(map(bool, checkpoint.units.values())),
        "file_bytes": checkpoint.compute_price().file_bytes,
    }
    if not checkpoint.is_sealed:
        report["unchecked"] = f"{UNCHECKED_FIELDS_NOTE}, and all that is not in a unit"
    if checkpoint.extra_files:
        report["extra_files"] = checkpoint.extra_files
    return report


@bind_options(InspectOptions)
def inspect(options: InspectOptions) -> Report:
    """Describe a checkpoint: its provenance, its bytes, each unit, and any terminals and ranks."""
    if units := read_standalone_units(expand_path(options.path)):
        modules = [_describe_unit(name, unit, [unit]) for name, unit in units.items()]
        summary = {key: value for key, value in modules[0].items() if key != "name"} if len(units) == 1 else {}
        return {"file": str(options.path), **summary, "encoder": next(iter(units.values())).encoder, "modules": modules}
    checkpoint = _open_checkpoint(options.path)
    provenance = checkpoint.manifest.provenance.to_dict()
    tables = {
        "modules": [
            _describe_unit(name, checkpoint.get_unit(name), slices.values())
            for name, slices in checkpoint.units.items()
        ],
        "terminals": _describe_terminals(checkpoint),
        "ranks": _describe_ranks(checkpoint, options.ranks, options.expert_parallel),
    }
    return {
        **_describe_checkpoint(checkpoint),
        **{name: value for name, value in provenance.items() if checkpoint.is_sealed or value},
        **checkpoint.compute_price().to_dict(),
        **{name: rows for name, rows in tables.items() if rows},
    }


@bind_options(DecodeOptions)
def decode(options: DecodeOptions) -> Report:
    """Write an ordinary checkpoint with the dequantized weights. For a unit file or one rank, write only those."""
    rank = options.rank
    units = {} if rank is not None else read_standalone_units(expand_path(options.path))
    checkpoint = None if units else _open_checkpoint(options.path, rank)
    output_directory = expand_path(options.out)
    from tessera.checkpoint.decode import write_decoded_checkpoint, write_decoded_units  # imports torch

    if checkpoint is None:
        file_bytes = write_decoded_units(
            {name: [unit] for name, unit in units.items()}, {}, output_directory, options.dtype
        )
    elif rank is None:
        file_bytes = write_decoded_checkpoint(checkpoint, output_directory, options.dtype)
    else:
        slices = {f"{name}.weight": list_stored_units(checkpoint, name, rank) for name in checkpoint.units}
        slices = {name: stored_units for name, stored_units in slices.items() if stored_units}
        file_bytes = write_decoded_units(slices, checkpoint.codebooks, output_directory, options.dtype)
    return {"checkpoint": str(options.out), "file_bytes": file_bytes}


@bind_options(RepackOptions)
def repack(options: RepackOptions) -> Report:
    """Copy a checkpoint without the files that no loader needs. The copy has another digest, and no evidence."""
    from tessera.ledger import Ledger  # imports DuckDB
    from tessera.ledger.storage.receipts import Receipt

    checkpoint = _open_checkpoint(options.path)
    manifest = derive.repack(checkpoint, expand_path(options.out))
    ledger = Ledger(options.home)
    for digest in (checkpoint.digest, manifest.digest):  # so that revoking either revokes both
        ledger.append(Receipt("repack", {"checkpoint": digest}, {"weights_digest": manifest.weights_digest}))
    ledger.publish()
    return _describe_checkpoint(_open_checkpoint(options.out)) | {"omitted_files": checkpoint.extra_files}


@bind_options(TruncateOptions)
def truncate(options: TruncateOptions) -> Report:
    """Truncate a ladder to one of its terminals, without encoding."""
    derive.truncate(_open_checkpoint(options.path), expand_path(options.out), options.bits)
    truncated = _open_checkpoint(options.out)
    return _describe_checkpoint(truncated) | truncated.compute_price().to_dict()


@bind_options(ShardOptions)
def shard(options: ShardOptions) -> Report:
    """Write one file of slices for each tensor-parallel rank, without encoding."""
    checkpoint = _open_checkpoint(options.path)
    derive.slice_for_ranks(checkpoint, expand_path(options.out), options.ranks, options.expert_parallel)
    sliced = _open_checkpoint(options.out)
    return _describe_checkpoint(sliced) | sliced.compute_price().to_dict() | {"ranks": _describe_ranks(sliced)}


@bind_options(ExpandOptions)
def expand(options: ExpandOptions) -> Report:
    """Write a `plain` fp8, int8 or nvfp4 checkpoint as compressed-tensors, which vLLM serves without the plugin."""
    checkpoint = _open_checkpoint(options.path)
    from tessera.checkpoint.compressed_tensors_export import export_compressed_tensors  # imports torch

    return {
        "checkpoint": str(options.out),
        "file_bytes": export_compressed_tensors(checkpoint, expand_path(options.out)),
    }
