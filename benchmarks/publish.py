"""Time `publish` and `pull` on a synthetic checkpoint, beside `cp` and a SHA-256 of the same files.

    python benchmarks/publish.py --gigabytes 10 --directory /tmp

It needs twice that much free disk space, and deletes its files. Each command and function runs in a process of
its own, and is followed by an untimed `sync`. The units have random codes and a Llama-3-8B MLP's shape, and the verdict
is synthetic.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "tests/golden/v2"
ROW_COUNT = 14336
COLUMN_COUNT = 4096
TESSERA = [sys.executable, "-m", "tessera"]
HASH_SCRIPT = """
import hashlib, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    hashlib.file_digest(path.open("rb"), "sha256")
"""


def write_checkpoint(directory: Path, size_bytes: float) -> str:
    """Write a valid checkpoint of about `size_bytes` into `directory`, and return its digest."""
    import numpy as np

    from tessera.checkpoint.export import seal_checkpoint
    from tessera.checkpoint.reader import Checkpoint
    from tessera.format.accountant import CODEBOOKS_FILE, compute_shard_layout
    from tessera.format.inventory import Inventory, Matrix
    from tessera.format.tensorfile import TensorSpec, write_tensors
    from tessera.format.unit import serialize_unit
    from tessera.kernels.code import CELL_WORDS, count_cells

    template = Checkpoint(GOLDEN_DIRECTORY / "release")
    unit = template.get_unit(next(iter(template.units)))
    unit = replace(unit, rung=replace(unit.rung, q256=4 * 256), rows=ROW_COUNT, columns=COLUMN_COUNT)
    rate_sum = unit.rung.compute_rate_sum(ROW_COUNT, COLUMN_COUNT)
    cell_count = count_cells(ROW_COUNT) * count_cells(COLUMN_COUNT)
    rates = np.full(cell_count, rate_sum // cell_count, np.uint8)
    rates[: rate_sum % cell_count] += 1
    body = np.random.default_rng(0).integers(-(2**31), 2**31, rate_sum * CELL_WORDS, np.int32)
    row_scales = np.resize(unit.row_scales[:1], ROW_COUNT)
    column_scales = np.resize(unit.column_scales[:1], COLUMN_COUNT)
    data = serialize_unit(replace(unit, rates=rates, body=body, row_scales=row_scales, column_scales=column_scales))

    names = [f"model.layers.{index}.mlp.up_proj" for index in range(max(1, round(size_bytes / len(data))))]
    matrices = {name: Matrix(ROW_COUNT, COLUMN_COUNT, f"{name}.weight", 0, False, name, "layer") for name in names}
    replaced = {f"{name}.weight": TensorSpec("BF16", (ROW_COUNT, COLUMN_COUNT)) for name in names}
    rungs = dict.fromkeys(names, unit.rung)
    shards = compute_shard_layout(Inventory(matrices, {}, replaced), rungs)
    for file_name, specs in shards.items():
        write_tensors(directory / file_name, specs, lambda _: data)
    shutil.copyfile(template.directory / CODEBOOKS_FILE, directory / CODEBOOKS_FILE)
    manifest = replace(template.manifest, rungs=rungs, matrices=matrices, replaced=replaced)
    return seal_checkpoint(directory, manifest, shards, {CODEBOOKS_FILE: {}}, template.config, {}).digest


def create_release(home: Path, size_bytes: float) -> Path:
    """Release a synthetic checkpoint as `prod` in `home`, with the golden ledger's receipts. Return its directory."""
    from tessera.ledger import Ledger

    directory = home / "releases" / "new"
    directory.mkdir(parents=True)
    digest = write_checkpoint(directory, size_bytes)
    ledger = Ledger(home)
    ledger.merge(GOLDEN_DIRECTORY / "ledger.jsonl.gz")
    (row, *_) = ledger.sql("FROM releases JOIN standings USING (checkpoint) WHERE status = 'attested'")
    release = ledger.store.read(row["receipt"])
    chain = ledger.store.read_with_ancestors(release.parents[:1])
    verification = next(receipt for receipt in chain if receipt.kind == "verify")
    verification = ledger.append(replace(verification, inputs=verification.inputs | {"checkpoint": digest}))
    verdict = ledger.store.read(release.parents[0])
    inputs = verdict.inputs | {"checkpoint": digest, "rung": None}
    verdict = ledger.append(replace(verdict, inputs=inputs, parents=[*verdict.parents, verification.id]))
    inputs = release.inputs | {"alias": "prod", "checkpoint": digest, "previous": None}
    ledger.append(replace(release, inputs=inputs, parents=[verdict.id], supersedes=[]))
    ledger.publish()
    return directory.rename(directory.with_name(digest))


def measure_command(name: str, command: list[str | Path], home: Path) -> dict[str, float]:
    """Run `command` with TESSERA_HOME set to `home`. Print and return its wall time, CPU time and peak memory."""
    start_time = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | {"TESSERA_HOME": str(home)}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    result = {
        "seconds": round(time.perf_counter() - start_time, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_megabytes": round(usage.ru_maxrss * 1024 / 1e6),
    }
    if status:
        raise SystemExit(f"{name} failed")
    print(json.dumps({"command": name, **result}), flush=True)
    os.sync()
    return result


def time_function(name: str, *args: object, **kwargs: object) -> dict[str, float]:
    """Return the wall time and CPU time of `tessera.<name>(*args, **kwargs)`, without those of its imports."""
    import tessera.flows.releases.publication.publish
    import tessera.flows.releases.publication.pull
    import tessera.flows.releases.publication.signing

    function = getattr(tessera, name)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    function(*args, **kwargs)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    return {"seconds": round(seconds, 2), "cpu_seconds": round(cpu_seconds, 2)}


def measure_function(name: str, *args: object, **kwargs: object) -> dict[str, float]:
    """Call `time_function` in another process, and print and return its result."""
    with ProcessPoolExecutor(1) as executor:
        result = executor.submit(time_function, name, *args, **kwargs).result()
    print(json.dumps({"command": f"tessera.{name}", **result}), flush=True)
    os.sync()
    return result


def measure_transfers(directory: Path, gigabytes: float) -> None:
    """Run each command and function once in the empty `directory`, and print the ratios to a copy plus a hash."""
    home = directory / "home"
    key = directory / "signer.key"
    public_key = directory / "signer.pub"
    publication = directory / "publication"
    subprocess.run(["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key], check=True)
    subprocess.run(["openssl", "pkey", "-in", key, "-pubout", "-out", public_key], check=True)
    # In another process, because a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1) as executor:
        release = executor.submit(create_release, home, gigabytes * 1e9).result()
    print(json.dumps({"bytes": sum(path.stat().st_size for path in release.iterdir())}))

    copy = measure_command("cp", ["cp", "-r", "--reflink=never", release, directory / "copy"], home)
    shutil.rmtree(directory / "copy")
    digest = measure_command("hash", [sys.executable, "-c", HASH_SCRIPT, release], home)
    results = {"publish": measure_command("publish", [*TESSERA, "publish", "prod", publication, "--key", key], home)}
    shutil.rmtree(publication)
    results["tessera.publish"] = measure_function("publish", "prod", publication, key=key, home=home)
    shutil.rmtree(home)
    pull_command = [*TESSERA, "pull", publication, "--alias", "prod", "--public-key", public_key]
    results["pull"] = measure_command("pull", pull_command, home)
    shutil.rmtree(home)
    results["tessera.pull"] = measure_function("pull", publication, alias="prod", public_key=public_key, home=home)
    for name, result in results.items():
        ratios = {unit: round(result[unit] / (copy[unit] + digest[unit]), 2) for unit in ("seconds", "cpu_seconds")}
        print(json.dumps({"command": name, "ratio_to_copy_plus_hash": ratios}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=10, help="The checkpoint's size.")
    parser.add_argument("--directory", type=Path, help="Where to write. Default: the temporary directory.")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the files are deleted then too
    with TemporaryDirectory(dir=arguments.directory) as name:
        measure_transfers(Path(name), arguments.gigabytes)


if __name__ == "__main__":
    main()
