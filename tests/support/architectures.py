"""Tiny random models of any Transformers model type, built by shrinking the type's default config.

`name` is a model type, such as "deepseek_v3" or "qwen3_vl", or a key of VARIANTS. A multimodal wrapper is built whole,
with its towers.
"""

import copy
import dataclasses
import itertools
import re
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from support.tiny import BASE_CONFIG, save_model

TABLE_PAGE = Path(__file__).parents[2] / "docs/models.md"
LAYER_COUNT = 4
FIRST_SPECIAL_TOKEN = 280  # image, audio and other placeholder tokens are numbered from here
LAYER_COUNT_FIELDS = (
    "num_hidden_layers n_layer n_layers num_layers num_blocks depth decoder_layers num_decoder_layers encoder_layers "
    "num_encoder_layers"
)
# For each value, the config fields that get it. A field that defaults to None or 0 keeps its default.
FIELDS_BY_VALUE = {
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers conf_num_hidden_layers "
    "num_global_layers",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token moe_k "
    "moe_topk n_groups o_groups zero_expert_num index_topk_blocks num_kv_shared_layers",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads index_n_heads index_num_heads "
    "indexer_n_heads linear_num_heads linear_num_key_heads linear_num_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts index_block_size",
    8: "mamba_n_heads mamba_num_heads patch_size hc_lowrank",
    16: "sliding_window sliding_window_size window_size attention_chunk_size attention_window_size local_attention "
    "qk_rope_head_dim rotary_dim router_hidden_size mamba_d_state ssm_state_size state_size chunk_size "
    "mamba_chunk_size index_topk indexer_budget num_position_embeddings position_embedding_size mm_tokens_per_image",
    32: "head_dim d_head d_kv dim_head kv_channels swa_head_dim qk_nope_head_dim v_head_dim index_head_dim "
    "indexer_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim "
    "query_pre_attn_scalar hidden_size_per_layer_input image_size",
    64: "q_lora_rank kv_lora_rank o_lora_rank shared_expert_intermediate_size shared_experts_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size",
    96: "moe_intermediate_size expert_ffn_hidden_size",
    128: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size out_hidden_size projection_dim projection_hidden_size projector_input_dim "
    "adapter_input_size adapter_in_dim adapter_out_dim hidden_size_global "
    "projector_output_dim vision_output_dim ple_embed_dim max_position_embeddings n_positions max_seq_len",
    256: "intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size ffn_dim d_ff "
    "mlp_only_intermediate_size ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff mlp_dim mamba_d_ssm "
    "projection_intermediate_size",
    300: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size ngram_vocab_size_base "
    "encoder_hash_byte_group_vocab shape_vocab_size",
}
TINY_VALUES = {field: value for value, fields in FIELDS_BY_VALUE.items() for field in fields.split()}
# These are set even if they default to None.
REQUIRED_FIELDS = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}

MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
PARTIAL_ROPE = {"rope_parameters": MULTIMODAL_ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
QWEN4_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
GEMMA4_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "position_embedding_size": 16}
# What the general rules get wrong, by the model type of a config or of a sub-config.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": MULTIMODAL_ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 48},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "hc_mult": 2,
        "o_lora_rank": 16,
    },
    "emu3": {"vocabulary_map": {"<image>": 290, "<|extra_200|>": 291}},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [96, 64],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]},
    },
    "gemma3n_text": {"laurel_rank": 16},
    "gemma4": {"vision_config": GEMMA4_VISION},
    "gemma4_text": {"global_head_dim": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_layers_per_stack": 2},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_compression": 2,
        "index_pool_size": 24,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "llama4_vision_model": {"intermediate_size": 512},  # four patches of the hidden size
    "mamba2": {"num_heads": 8},
    "qwen2_5_vl_text": {"rope_parameters": MULTIMODAL_ROPE},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen3_5_moe_text": PARTIAL_ROPE,
    "qwen3_5_text": PARTIAL_ROPE,
    "qwen3_vl_moe_text": {"rope_parameters": MULTIMODAL_ROPE},
    "qwen3_vl_moe_vision": {"deepstack_visual_indexes": [0]},
    "qwen3_vl_text": {"rope_parameters": MULTIMODAL_ROPE},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "qwen4_exp_text": PARTIAL_ROPE | QWEN4_INDEXER,
    "qwen4_moe_text": PARTIAL_ROPE,
    "qwen4_text": PARTIAL_ROPE,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [32, 96], "axial_pos_shape": [8, 16]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    # Smaller weights would hide the router state.
    "zaya": {"num_experts_per_tok": 1, "initializer_range": 0.12, "moe_intermediate_size": 128},
}
# Features that a type's default config lacks: the model type, and overrides for its decoder's config.
VARIANTS = {
    "gemma4_shared_kv": ("gemma4", {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "glm_moe_dsa_shared_indexer": ("glm_moe_dsa", {"indexer_types": ["full", "shared", "shared", "full"]}),
}


def _shrink_config(config, layer_count, special_tokens, overrides):
    """Return the constructor options of a tiny version of `config`.

    Args:
        layer_count: The new number of layers. Towers get one.
        special_tokens: An iterator of unused token ids.
        overrides: Options for the decoder's config, which is `config` or one of its sub-configs.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    values = {name: vars(config).get(config.attribute_map.get(name, name)) for name in defaults}
    original_layer_counts = {values.get(name) for name in LAYER_COUNT_FIELDS.split()}
    decoder_config = config.get_text_config(decoder=True) if "text_config" in values else config
    options = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            arguments = (layer_count, special_tokens, overrides) if value is decoder_config else (1, special_tokens, {})
            options[name] = _shrink_config(value, *arguments) | {"model_type": value.model_type}
        elif isinstance(value, list) and len(value) in original_layer_counts:
            # One entry per layer. Repeating the distinct entries keeps each kind of layer.
            entries = itertools.cycle(dict.fromkeys(value))
            options[name] = [TINY_VALUES.get(name, entry) for entry in itertools.islice(entries, layer_count)]
        elif name in LAYER_COUNT_FIELDS.split():
            options[name] = layer_count
        elif name in REQUIRED_FIELDS or (name in TINY_VALUES and value and defaults[name] is not None):
            options[name] = TINY_VALUES[name]
        elif name == "is_decoder":
            options[name] = True
        elif name in ("bos_token_id", "eos_token_id", "initializer_range"):
            options[name] = BASE_CONFIG[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= FIRST_SPECIAL_TOKEN:
            options[name] = next(special_tokens)
    if "kv_lora_rank" in options:  # latent attention has a key for each head, and derives `head_dim`
        options["num_key_value_heads"] = TINY_VALUES["num_attention_heads"]
        options.pop("head_dim", None)
    return options | OVERRIDES.get(config.model_type, {}) | (overrides if decoder_config is config else {})


def build_architecture_config(name, **overrides):
    """Build the tiny config of `name`. `overrides` apply to its decoder's config, and may set `num_hidden_layers`."""
    model_type, variant_overrides = VARIANTS.get(name, (name, {}))
    config_class = CONFIG_MAPPING[model_type]
    layer_count = overrides.pop("num_hidden_layers", LAYER_COUNT)
    special_tokens = itertools.count(FIRST_SPECIAL_TOKEN)
    options = _shrink_config(config_class(), layer_count, special_tokens, variant_overrides | overrides)
    return config_class(**copy.deepcopy(options))


def build_architecture(name, **overrides):
    """Build the seeded BF16 model of `name`, in evaluation mode. See `build_architecture_config` for `overrides`."""
    config = build_architecture_config(name, **overrides)
    is_wrapper = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_config(
        config, dtype=torch.bfloat16
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():  # a zero bias, gate or router hides a code path
                parameter.normal_(std=0.05)
    return model.eval()


def save_architecture(name, directory, **overrides):
    """Build the model of `name`, save it with the byte tokenizer, and return `directory`."""
    return save_model(build_architecture(name, **overrides), directory)


def read_architecture_table():
    """Return the manual's table of architectures: for each name, its cells by column title."""
    section = TABLE_PAGE.read_text(encoding="utf-8").split("## Architectures\n")[1].split("\n## ")[0]
    titles, _, *rows = ([cell.strip() for cell in row.split("|")] for row in re.findall(r"(?m)^\|(.*)\|$", section))
    return {row[0].strip("`"): dict(zip(titles[1:], row[1:], strict=True)) for row in rows}
