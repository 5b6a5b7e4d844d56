"""External checkpoints and task requests in vLLM, against the `torch` engine."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support.tasks import LLM_COMPRESSOR_DIRECTORY, copy_llm_compressor_checkpoints, write_tasks
from support.tiny import edit_json, generate_prose
from tessera.checkpoint.external import read_quantization_config
from tessera.contracts.runtime import Target
from tessera.serving.engine import start_engine
from tessera.serving.task_requests import GenerationRequest, ScoringRequest
from tessera.serving.torch_engine import TorchEngine

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("vllm_python")]

AWQ_NIBBLE_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
GROUP_SIZE = 64
TORCH_ARGUMENTS = "--engine", "torch", "--device", "cpu"
VLLM_ARGUMENTS = "--engine", "vllm", "--eager"
FORMAT_SETTINGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE, "zero_point": True, "version": "gemm"},
    "compressed-tensors": read_quantization_config(LLM_COMPRESSOR_DIRECTORY / "gptq"),
}


def pack_int4(levels, order=range(8)):
    """Pack each eight columns of `levels` into an int32, with the nibbles in `order`."""
    nibbles = levels.unflatten(1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def store_int4(levels, scales, method):
    """Return a module's tensors in the layout of `method`. `levels` are from 0 to 15, with a zero point of 8."""
    if method == "compressed-tensors":
        return {"weight_packed": pack_int4(levels), "weight_scale": scales, "weight_shape": torch.tensor(levels.shape)}
    zero_points = torch.full(scales.T.shape, 8)
    if method == "awq":
        return {"qweight": pack_int4(levels.T, AWQ_NIBBLE_ORDER), "qzeros": pack_int4(zero_points), "scales": scales.T}
    group_indices = torch.arange(levels.shape[1], dtype=torch.int32) // GROUP_SIZE
    return {
        "qweight": pack_int4(levels).T,
        "qzeros": pack_int4(zero_points - 1),
        "scales": scales.T,
        "g_idx": group_indices,
    }


def write_int4_checkpoint(source, output_directory, method=None):
    """Round the projections of `source` to int4, and store them as `method` does, or else dequantized."""
    shutil.copytree(source, output_directory)
    tensors = load_file(source / "model.safetensors")
    for name in [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]:
        groups = tensors.pop(f"{name}.weight").unflatten(1, (-1, GROUP_SIZE))
        scales = groups.abs().amax(-1, keepdim=True) / 7
        steps = (groups / scales).round()
        parts = {"weight": (steps * scales).flatten(1)}
        if method:
            parts = store_int4(steps.flatten(1).long() + 8, scales[..., 0], method)
        tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in parts.items()}
    save_file(tensors, output_directory / "model.safetensors", {"format": "pt"})
    if method:
        edit_json(output_directory / "config.json", quantization_config=FORMAT_SETTINGS[method])
    return output_directory


def test_task_responses_equal_those_of_the_torch_engine(llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    reference = TorchEngine(llama, Target("torch", "streamed", "cpu"), concurrency=8)
    prompts = [list(range(start, 2 * start + 1)) for start in range(20)]
    continuations = [reference.generate_greedy(prompt, 12) for prompt in prompts]
    stop_strings = list(map(chr, range(33, 55)))
    generation = [GenerationRequest(prompt, 12, [continuations[0][4]], stop_strings) for prompt in prompts]
    scoring = [ScoringRequest([*prompt, *tokens[:2]], 2) for prompt, tokens in zip(prompts, continuations, strict=True)]
    scoring += [ScoringRequest([*prompt, 5, 6, 7], 3) for prompt in prompts]
    with start_engine(llama, Target("vllm", "streamed", "cpu"), 64, tmp_path / "log", lambda: None, 8) as engine:
        generations = [engine.generate_until(generation, tokenizer) for _ in range(2)]
        scores = engine.score_continuations(scoring)
    assert generations == [reference.generate_until(generation, tokenizer)] * 2
    assert min(map(len, generations[0])) < max(map(len, generations[0])) == 12
    expected = [score.log_likelihood for score in reference.score_continuations(scoring)]
    assert [score.log_likelihood for score in scores] == pytest.approx(expected, abs=1e-3)
    assert [score.is_greedy for score in scores] == [True] * 20 + [False] * 20


@pytest.fixture
def evaluate(cli, tmp_path):
    """Returns the report of `tessera eval`, on one text whatever the device."""
    text_path = tmp_path / "evaluation.txt"
    text_path.write_text(generate_prose(0), encoding="utf-8")

    def run_eval(checkpoint, teacher, *arguments):
        text_arguments = "--eval-text", text_path, "--eval-tokens", 1024
        status, report, error = cli("eval", checkpoint, "--teacher", teacher, *text_arguments, *arguments, "--json")
        assert status == 0, error
        return report

    return run_eval


def test_task_scores_equal_those_of_the_torch_engine(evaluate, encoded, llama, tmp_path):
    pytest.importorskip("lm_eval")
    task_arguments = "--tasks", "both,generate,perplexity", "--task-path", write_tasks(tmp_path)
    report = evaluate(encoded, llama, *VLLM_ARGUMENTS, *task_arguments)
    expected = evaluate(encoded, llama, *TORCH_ARGUMENTS, *task_arguments)
    assert (report["engine"], expected["engine"]) == ("vllm", "torch")
    for row, expected_row in zip(report["tasks"]["scores"], expected["tasks"]["scores"], strict=True):
        for column in ("source_score", "score"):
            assert row[column] == pytest.approx(expected_row[column], rel=0.05)
    assert report["tasks"]["generations"] == expected["tasks"]["generations"]


# The CPU build of vLLM lacks int4 kernels on some processors.
@pytest.mark.parametrize("method", [None, *(pytest.param(name, marks=pytest.mark.gpu) for name in FORMAT_SETTINGS)])
def test_checkpoint_has_the_kl_of_its_dequantized_weights_in_transformers(evaluate, llama, tmp_path, method):
    expected = evaluate(write_int4_checkpoint(llama, tmp_path / "dequantized"), llama, *TORCH_ARGUMENTS)
    report = evaluate(write_int4_checkpoint(llama, tmp_path / "served", method), llama, *VLLM_ARGUMENTS)
    assert (report["engine"], report["format"].split()[0]) == ("vllm", method or "BF16")
    assert report["kl_mean"] == pytest.approx(expected["kl_mean"], rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gptq", "fp8"])
def test_checkpoint_of_llm_compressor_has_the_kl_of_the_torch_engine(evaluate, tmp_path, name):
    copy_llm_compressor_checkpoints(tmp_path)
    report = evaluate(tmp_path / name, tmp_path / "source", *VLLM_ARGUMENTS)
    expected = evaluate(tmp_path / name, tmp_path / "source", *TORCH_ARGUMENTS)
    assert report["kl_mean"] == pytest.approx(expected["kl_mean"], rel=0.15)  # BF16 activations add to a small KL
