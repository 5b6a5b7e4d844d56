"""Tasks for `run_vllm_cases`. They run in vLLM's interpreter, and return tensors and plain values."""

import json
from contextlib import suppress
from pathlib import Path

import torch

from support.vllm_loads import TOKENS, read_logits, start_engine_server

PREFILL_LENGTH = 40
BATCH_SIZE = 16
PREFIX_LENGTHS = [5, 12, 20, 33, 48]
GENERATED_TOKEN_COUNT = 12
ADAPTER_SUFFIX = ".adapter"
IMAGE_SUFFIX = "Describe it."  # one token for each character


def _enable_gpu_code_paths(model_type):
    """Make vLLM construct a model of `model_type` as it would on a Hopper GPU, where that affects the plugin."""
    if model_type == "deepseek_v3":  # at the real model's size, this layer bypasses its quantization method
        from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear

        original_init = DeepSeekV2FusedQkvAProjLinear.__init__

        def construct_layer(layer, *args, **kwargs):
            original_init(layer, *args, **kwargs)
            layer._use_min_latency_gemm = True

        DeepSeekV2FusedQkvAProjLinear.__init__ = construct_layer
    if model_type == "nemotron_h":  # the config rejects ungated experts, for which vLLM has no CPU kernel of its own
        from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

        original_post_init = FusedMoEConfig.__post_init__

        def validate_config(config):
            with suppress(NotImplementedError):
                original_post_init(config)

        FusedMoEConfig.__post_init__ = validate_config


def prefill_and_decode(output_directory, options):
    """Return the logits of TOKENS in prefill and in a full batch of decoding, and the route counts of both phases."""
    _enable_gpu_code_paths(json.loads(Path(options["model"], "config.json").read_text())["model_type"])
    server = start_engine_server(output_directory, options)
    server.compute_logits(f"{output_directory}/logits", TOKENS[0].tolist())
    prefill_logits = read_logits(output_directory).clone()
    server.collect_route_counts()
    (prefill_routes,) = server.decode_teacher_forced(
        f"{output_directory}/logits", TOKENS.tolist() * BATCH_SIZE, PREFILL_LENGTH
    )
    routes = {"prefill": prefill_routes, "decode": server.collect_route_counts()[0]}
    return {"prefill": prefill_logits, "decode": read_logits(output_directory)[-1], "routes": routes}


def generate_with_drafter(output_directory, options):
    """Return the greedy continuation of half of TOKENS, and the drafter's logits for its first proposal."""
    from vllm import LLM, SamplingParams

    llm = LLM(**options)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    drafter = (getattr(runner, "drafter", None) or runner.speculator).model
    draft_logits = []

    def record_logits(*args, **kwargs):
        draft_logits.append(type(drafter).compute_logits(drafter, *args, **kwargs))
        return draft_logits[-1]

    drafter.compute_logits = record_logits
    sampling_params = SamplingParams(temperature=0, max_tokens=GENERATED_TOKEN_COUNT, ignore_eos=True, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": TOKENS[0, :24].tolist()}, sampling_params, use_tqdm=False)
    return {"tokens": list(output.outputs[0].token_ids), "draft_logits": draft_logits[0].float().cpu()}


def predict_with_adapter(output_directory, options):
    """Predict the token after each of PREFIX_LENGTHS, without and with the adapter beside the checkpoint, in one batch.

    Returns:
        Log-probabilities [2, len(PREFIX_LENGTHS), vocabulary_size].
    """
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    # On a CPU, vLLM's own linear layers apply the last slot to requests without an adapter, so that slot stays empty.
    llm = LLM(**options, enable_lora=True, max_loras=2, max_lora_rank=8, max_logprobs=-1)
    adapter = LoRARequest("adapter", 1, str(Path(options["model"]).with_suffix(ADAPTER_SUFFIX)))
    outputs = llm.generate(
        [{"prompt_token_ids": TOKENS[0, :length].tolist()} for length in PREFIX_LENGTHS for _ in range(2)],
        SamplingParams(max_tokens=1, logprobs=-1, detokenize=False),
        lora_request=[None, adapter] * len(PREFIX_LENGTHS),
        use_tqdm=False,
    )
    llm.llm_engine.engine_core.shutdown()
    logprobs = [[entry.logprob for _, entry in sorted(output.outputs[0].logprobs[0].items())] for output in outputs]
    return torch.tensor([logprobs[::2], logprobs[1::2]])


def score_image_prompts(output_directory, options):
    """Return the log-probabilities of the tokens of IMAGE_SUFFIX after each of two images.

    Returns:
        vLLM's and Transformers', each [2, len(IMAGE_SUFFIX)]. Only vLLM's environment has the image libraries.
    """
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from vllm import LLM, SamplingParams

    processor = AutoProcessor.from_pretrained(options["model"])
    prompt = f"{processor.vision_start_token}{processor.image_token}{processor.vision_end_token}{IMAGE_SUFFIX}"
    pixels = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    images = [Image.fromarray(image_pixels.numpy()) for image_pixels in pixels]

    llm = LLM(**options | {"language_model_only": False}, limit_mm_per_prompt={"image": 1, "video": 0})
    requests = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
    outputs = llm.generate(requests, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    positions = range(-len(IMAGE_SUFFIX), 0)
    actual = [
        [output.prompt_logprobs[index][output.prompt_token_ids[index]].logprob for index in positions]
        for output in outputs
    ]

    import tessera.transformers  # noqa: F401

    inputs = processor(text=[prompt] * len(images), images=images, return_tensors="pt")
    with torch.inference_mode():
        logits = AutoModelForImageTextToText.from_pretrained(options["model"], dtype=torch.float32)(**inputs).logits
    expected = logits[:, :-1].log_softmax(-1).gather(-1, inputs["input_ids"][:, 1:, None])
    return torch.tensor(actual), expected[:, positions, 0]
