"""Tiny models whose sizes and configs vLLM's kernels accept, and quick checkpoints of them."""

import json

import tessera
from support.architectures import build_architecture_config, save_architecture
from support.tiny import BASE_CONFIG, build_byte_tokenizer, edit_json, generate_prose

# As in published configs. With unscaled RoPE, vLLM's CPU build computes latent attention wrongly, even unencoded.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
MLA_HEAD_SIZES = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# By a config field that identifies the kind of layer: sizes that vLLM's kernels accept.
KERNEL_SIZES = {
    "kv_lora_rank": {"kv_lora_rank": 512, "rope_parameters": YARN} | MLA_HEAD_SIZES,
    # vLLM ignores `mlp_layer_types`. None derives it from `first_k_dense_replace`, which vLLM reads.
    "index_topk": {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64, "mlp_layer_types": None},
    "attention_chunk_size": {"attention_chunk_size": 128},
    # With one value head for each key head, vLLM gives its GPU kernel strided gates, which that kernel rejects.
    "linear_key_head_dim": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 8},
}
# Published configs have these keys, which vLLM reads and the tiny configs lack.
PUBLISHED_KEYS = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "deepseek_v32": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "glm4_moe": {"head_dim": 32},
}
# vLLM normalizes pixels itself, and leaves them as bytes unless the file states these, as published ones do.
PIXEL_STATISTICS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_PATCHES = {"patch_size": 8, "merge_size": 2, "size": {"shortest_edge": 1024, "longest_edge": 1024}}
# By model type: the text of the placeholder token that each config key names, and processor_config.json.
PROCESSORS = {
    "kimi_k25": (
        {"image_token_id": "<|media_pad|>", "video_token_id": "<|kimi_k25_video_placeholder|>"},
        {
            "processor_class": "Kimi_K25Processor",
            "image_processor": {"image_processor_type": "Kimi_K25ImageProcessor"},
            "video_processor": {"video_processor_type": "Kimi_K25VideoProcessor"},
        },
    ),
    "qwen3_vl": (
        {
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        {
            "processor_class": "Qwen3VLProcessor",
            "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", **QWEN_PATCHES, **PIXEL_STATISTICS},
            "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor", **QWEN_PATCHES},
        },
    ),
}
UNIFORM_PLAN = {"default": "bf16@3"}  # the family in which engines differ least


def _save_processor(directory, config, token_texts, processor_config):
    texts_by_id = {config[key]: text for key, text in token_texts.items()}
    tokenizer = build_byte_tokenizer()
    token_ids = range(len(tokenizer), BASE_CONFIG["vocab_size"])
    tokenizer.add_tokens([texts_by_id.get(index, f"<unused{index}>") for index in token_ids], special_tokens=True)
    tokenizer.save_pretrained(directory)
    edit_json(directory / "processor_config.json", **processor_config)


def save_servable_architecture(name, directory, **overrides):
    """Call `save_architecture` with sizes that vLLM can run, and return `directory`."""
    decoder_config = build_architecture_config(name).get_text_config()
    for field, sizes in KERNEL_SIZES.items():
        if hasattr(decoder_config, field):
            overrides = sizes | overrides
    save_architecture(name, directory, **overrides)
    config = json.loads((directory / "config.json").read_text())
    published_keys = PUBLISHED_KEYS.get(decoder_config.model_type, {})
    updates = {"text_config": config["text_config"] | published_keys} if "text_config" in config else published_keys
    edit_json(directory / "config.json", **updates)
    if name in PROCESSORS:
        _save_processor(directory, config, *PROCESSORS[name])
    return directory


def encode_model(model, plan=UNIFORM_PLAN):
    """Encode `model` with `plan` on a short text, and return the checkpoint's directory, which is beside `model`."""
    plan_path = model.with_name("plan.json")
    plan_path.write_text(json.dumps(plan))
    text_path = model.with_name("calibration.txt")
    text_path.write_text(generate_prose(0), encoding="utf-8")
    checkpoint = model.with_name("checkpoint")
    options = {"calibration": text_path, "calibration_tokens": 256, "device": "cpu"}
    tessera.encode(model, plan=plan_path, out=checkpoint, **options)
    return checkpoint
