"""Load a checkpoint with vLLM's loader, and run it before and after vLLM compiles it with the fused ops, as on a GPU.

vLLM's interpreter runs this script, with the checkpoint's directory and a scratch directory. It prints a line of JSON.
It calls none of vLLM's own kernels, so it runs in a GPU build on a CPU, with Triton's interpreter.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import torch
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

from tessera.kernels.cuda.device import DeviceProperties
from tessera.serving.vllm import patches
from tessera.serving.vllm.fusion import ops
from tessera.serving.vllm.fusion.layers import select_overlapped_class

TOKEN_COUNT = 5


def copy_queries(layer, query, *arguments, output, **options):
    """Stand in for the attention kernel."""
    return output.copy_(query)


def create_config(checkpoint):
    config = EngineArgs(checkpoint, dtype="float32").create_engine_config()
    compilation_config = config.compilation_config
    compilation_config.mode = CompilationMode.VLLM_COMPILE  # a GPU's mode, which the CPU platform replaces
    compilation_config.splitting_ops = list(compilation_config._attention_ops)
    compilation_config.compile_sizes = []
    FixFunctionalizationPass.__call__ = lambda *_: None  # it only optimizes calls of vLLM's kernels, which are absent
    patches.register_fusion_pass(config)
    return config


@torch.inference_mode()
def compare_fused_model(model, config):
    """Return the calls of Tessera's ops in a compiled forward pass, and its error relative to an eager, unfused one."""
    for attention in config.compilation_config.static_forward_context.values():
        attention.impl.forward = copy_queries
    inputs = {"input_ids": torch.arange(TOKEN_COUNT), "positions": torch.arange(TOKEN_COUNT)}
    with set_forward_context(None, config, skip_compiled=True):
        expected = model(**inputs)
    for layer in model.modules():
        layer.__class__ = select_overlapped_class(layer, config.model_config.get_hidden_size()) or type(layer)
    ops.get_device_properties = lambda _: DeviceProperties(80, 1, False)
    with set_forward_context(None, config):
        model(**inputs)  # compiles it
        with torch.profiler.profile() as profile:
            actual = model(**inputs)
    return {
        "model": type(model).__name__,
        "calls": Counter(event.name for event in profile.events() if event.name.startswith("tessera::")),
        "error": float((actual - expected).norm() / expected.norm()),
    }


if __name__ == "__main__":
    checkpoint, scratch_directory = sys.argv[1:]
    config = create_config(checkpoint)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, Path(scratch_directory, "rendezvous").as_uri(), 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = get_model(vllm_config=config)
        print(json.dumps(compare_fused_model(model, config)))
