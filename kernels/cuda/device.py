"""GPU properties, and programmatic dependent launch (PDL), which overlaps consecutive kernels."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9
# By architecture, where it exceeds the 99 KiB that every supported GPU gives a program.
LARGE_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


@dataclass(frozen=True)
class DeviceProperties:
    """The properties of a GPU that select kernels and launch configurations.

    They may describe another architecture than the GPU's own. Hopper can run the configurations of all the others,
    except for their NVFP4 multiply.

    Attributes:
        architecture: The compute capability, such as 90 for sm_90.
        sm_count: The number of streaming multiprocessors.
        use_tuned_kernels: If False, only the portable kernels run, and without PDL.
    """

    architecture: int
    sm_count: int
    use_tuned_kernels: bool = True

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one program can allocate."""
        return 1024 * LARGE_SHARED_KIB.get(self.architecture, 99)

    @property
    def use_hopper_kernels(self) -> bool:
        """Whether to use the kernels that need wgmma and TMA."""
        return self.use_tuned_kernels and self.architecture == 90

    @property
    def use_pdl(self) -> bool:
        """Whether kernels are launched with PDL."""
        return self.use_tuned_kernels and self.architecture >= 90

    @property
    def supports_fp8(self) -> bool:
        """Whether the tensor cores multiply E4M3 operands."""
        return self.architecture >= 89

    @property
    def supports_fp8_mma(self) -> bool:
        """Whether mma does so. On sm_90 and sm_100, ptxas implements it by converting the operands to FP16."""
        return self.architecture == 89 or self.architecture >= 120

    @property
    def supports_nvfp4(self) -> bool:
        """Whether the installed Triton is known to compile the NVFP4 multiply for this architecture."""
        triton_version = tuple(map(int, triton.__version__.split(".")[:2]))
        return self.architecture in (100, 103, 120) or (self.architecture == 121 and triton_version >= (3, 9))

    @property
    def pdl_options(self) -> dict[str, bool]:
        """Keyword arguments for launching a kernel that has a USE_PDL parameter."""
        return {"USE_PDL": self.use_pdl, "launch_pdl": self.use_pdl}


@cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    """Return the properties of the CUDA `device`.

    Raises:
        ValueError: The architecture is older than sm_80.
    """
    properties = torch.cuda.get_device_properties(device)
    architecture = 10 * properties.major + properties.minor
    if architecture < 80:
        raise ValueError(f"{properties.name} is sm_{architecture}. The kernels need BF16: sm_80 or later.")
    return DeviceProperties(architecture, properties.multi_processor_count)


@cache
def set_shared_memory_carveout(function_handle: int) -> None:
    """Set the preferred shared memory carveout of the loaded kernel `function_handle` to 100%.

    Otherwise the kernel configures its SM's memory as L1, and a slab kernel cannot start on that SM until the
    kernel ends. Triton has no option for this attribute.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuFuncSetAttribute(ctypes.c_void_p(function_handle), CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)


def launch_small_kernel(
    kernel: Any, grid: tuple[int, ...], gpu: DeviceProperties, *arguments: object, **options: object
) -> None:
    """Launch a kernel so that its programs can share an SM with those of a slab kernel.

    Args:
        kernel: A Triton kernel with a USE_PDL parameter, which this function supplies.
        grid: The launch grid.
        gpu: The current device.
        *arguments: Positional arguments of `kernel`.
        **options: Its keyword arguments and launch options.
    """
    compiled = kernel[grid](*arguments, **options, **gpu.pdl_options)
    if gpu.use_pdl:
        set_shared_memory_carveout(compiled.function)


@triton.jit
def launch_dependents(USE_PDL: tl.constexpr) -> None:
    """Allow the next kernel to start. Before its wait_for_prior_grid it may read the weights, which are immutable."""
    if USE_PDL:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_prior_grid(USE_PDL: tl.constexpr) -> None:
    """Block until the previous kernel has completed. This must precede every store and every load of activations.

    Each kernel must execute it, so that its own completion implies that of all earlier kernels.
    """
    if USE_PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], tl.int32, False, 1)
