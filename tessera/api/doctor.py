"""The `doctor` command: what this installation can run, and what to install for the rest."""

import platform
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from typing import get_args

import torch

from tessera.contracts.runtime import Target, load_runtime_contract
from tessera.encoder.codebook import codebook
from tessera.errors import TesseraError
from tessera.flows.options.evidence_commands import DoctorOptions
from tessera.flows.options.signatures import bind_options
from tessera.flows.type_aliases import Report
from tessera.format.rungs import FAMILIES
from tessera.home import resolve_home
from tessera.kernels.code import count_cells
from tessera.kernels.footprint import Mode
from tessera.kernels.linear import CodedLinear
from tessera.kernels.synthetic import random_matrix
from tessera.models.devices import choose_device, get_memory_bytes
from tessera.serving.identity import get_architecture, get_runtime_identity

PROBE_SIZE = 256  # rows and columns
PROBE_HALF_BITS = 8
PROBE_STATE_BITS = 8
PROBE_TOKEN_COUNTS = (1, 64, 512)
EXTRAS = (  # the arguments of `_probe_extra`
    ("Ray", "ray", "prefect_ray", "ray"),
    ("tasks", "tasks", "lm_eval", "lm-eval"),
    ("baselines", "baselines", "compressed_tensors", "compressed-tensors"),
)


def _probe_routes(family: str, mode: Mode, device: torch.device) -> Report:
    """Run the multiplies, so that each route in the result has just been compared with the reference."""
    rates = torch.full((count_cells(PROBE_SIZE), count_cells(PROBE_SIZE)), PROBE_HALF_BITS)
    matrix = random_matrix(codebook(family, PROBE_STATE_BITS), PROBE_SIZE, PROBE_SIZE, rates)
    try:
        module = CodedLinear([matrix], mode, device)
        for token_count in PROBE_TOKEN_COUNTS:
            module(torch.zeros(token_count, PROBE_SIZE, device=device))
    except Exception as error:  # a driver or a compiler can raise anything
        return {"family": family, "mode": mode, "routes": [], "native": [], "error": f"{type(error).__name__}: {error}"}
    is_native = Target("torch", mode, device.type).get_allowed_routes(family)
    routes = list(module.routes)
    return {
        "family": family,
        "mode": mode,
        "routes": routes,
        "native": list(filter(is_native.get, routes)),
        "error": None,
    }


def _probe_engine(name: str, device_type: str) -> Report:
    try:
        identity = get_runtime_identity(name, device_type)
    except TesseraError as error:
        return {"part": f"engine {name}", "available": False, "detail": str(error)}
    versions = ", ".join(f"{library} {identity[library]}" for library in identity if library not in ("engine", "code"))
    return {"part": f"engine {name}", "available": True, "detail": versions}


def _probe_gpu() -> Report:
    if torch.cuda.is_available():
        detail = torch.cuda.get_device_name()
    elif torch.version.cuda:
        detail = "torch sees no CUDA device. Check the driver, and CUDA_VISIBLE_DEVICES."
    else:
        detail = "This torch is built for the CPU. For a GPU, install a CUDA build."
    return {"part": "GPU", "available": torch.cuda.is_available(), "detail": detail}


def _probe_extra(part: str, extra: str, module_name: str, distribution: str) -> Report:
    is_installed = find_spec(module_name) is not None
    detail = f"{distribution} {version(distribution)}" if is_installed else f'pip install ".[{extra}]"'
    return {"part": part, "available": is_installed, "detail": detail}


@bind_options(DoctorOptions)
def doctor(options: DoctorOptions) -> Report:
    """Report the device, the engines and the kernels that work here. `ok` says whether every family multiplies."""
    device = choose_device(options.device)
    home = resolve_home(options.home)
    existing_directory = next(path for path in (home, *home.parents) if path.exists())
    engines = [_probe_engine(name, device.type) for name in load_runtime_contract()["engines"]]
    routes = [_probe_routes(family, mode, device) for family, mode in product(FAMILIES, get_args(Mode))]
    return {
        "ok": not any(row["error"] for row in routes),
        "tessera": version("tessera-platform"),
        "python": platform.python_version(),
        "device": device.type,
        "architecture": get_architecture(device.type),
        "memory_bytes": get_memory_bytes(device),
        "home": str(home),
        "home_free_bytes": shutil.disk_usage(existing_directory).free,
        "parts": [_probe_gpu(), *engines, *(_probe_extra(*extra) for extra in EXTRAS)],
        "routes": routes,
    }
