"""Run many checkpoints in vLLM while importing it only once. vLLM's interpreter runs this file as a script."""

import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file

from tessera.contracts.runtime import Target
from tessera.serving.vllm.client import build_engine_environment, build_engine_options

TOKENS = torch.randint(250, (1, 48), generator=torch.Generator().manual_seed(0))
TARGET = Target("vllm", "streamed", "cuda" if torch.cuda.is_available() else "cpu")


def run_vllm_cases(vllm_python, scratch_directory, cases, task):
    """Call `task` on each case, in a process of its own that can start vLLM.

    Args:
        vllm_python: The interpreter that has vLLM.
        scratch_directory: Receives a subdirectory for each case.
        cases: Maps each name to a checkpoint directory and additional options for `vllm.LLM`.
        task: A function of a module in `support`. It receives the case's subdirectory and all of its options.

    Returns:
        For each name, what `task` returned, or the traceback as a string if it failed.
    """
    output_directories = {name: scratch_directory / str(index) for index, name in enumerate(cases)}
    requests = []
    for name, (checkpoint, extra_options) in cases.items():
        output_directories[name].mkdir()
        options = build_engine_options(checkpoint, TARGET, TOKENS.shape[1]) | extra_options
        requests.append((f"{task.__module__}:{task.__name__}", str(output_directories[name]), options))
    environment = build_engine_environment(TARGET)
    search_path = [str(Path(__file__).parents[1]), *filter(None, [environment.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    subprocess.run([vllm_python, "-P", __file__, json.dumps(requests)], env=environment, check=True)
    return {name: torch.load(directory / "result") for name, directory in output_directories.items()}


def list_selected_cases(request):
    """Return the `name` parameter of each selected test that uses the fixture of `request`."""
    items = (item for item in request.session.items if item.module is request.module)
    return [item.callspec.params["name"] for item in items if request.fixturename in item.fixturenames]


def compute_vllm_logits(vllm_python, scratch_directory, cases):
    """Prefill TOKENS in each of the `cases` of `run_vllm_cases`. A result is float32 [48, vocabulary_size]."""
    return run_vllm_cases(vllm_python, scratch_directory, cases, prefill_tokens)


def start_engine_server(output_directory, options):
    """Load a model as the `vllm` engine does, in this process."""
    from tessera.serving.vllm.process import EngineServer

    server = EngineServer()
    server.load_model(output_directory, options)
    return server


def read_logits(output_directory):
    return load_file(f"{output_directory}/logits")["logits"].float()


def prefill_tokens(output_directory, options):
    server = start_engine_server(output_directory, options)
    server.compute_logits(f"{output_directory}/logits", TOKENS[0].tolist())
    server.llm.llm_engine.engine_core.shutdown()
    return read_logits(output_directory)


def _run_case(task_name, output_directory, options):
    from vllm import ModelRegistry

    try:
        (architecture,) = json.loads(Path(options["model"], "config.json").read_text())["architectures"]
        if architecture in ModelRegistry.models:  # otherwise vLLM starts another interpreter to inspect the class
            ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
        result = pkgutil.resolve_name(task_name)(output_directory, options)
    except Exception:
        result = traceback.format_exc()
    torch.save(result, Path(output_directory, "result"))


if __name__ == "__main__":
    start_method = "fork" if TARGET.device == "cpu" else "spawn"  # CUDA does not survive a fork
    if start_method == "fork":  # so that no case imports these again
        import vllm.v1.executor.multiproc_executor
        import vllm.v1.worker.gpu_worker  # noqa: F401

        import tessera.serving.vllm.process  # noqa: F401

    for request in json.loads(sys.argv[1]):
        child = multiprocessing.get_context(start_method).Process(target=_run_case, args=request)
        child.start()
        child.join()
