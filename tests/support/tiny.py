"""Tiny random models and a byte-level tokenizer, saved as save_pretrained writes them, and random text."""

import json
import random
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tessera.format.inventory import Inventory, Matrix
from tessera.format.tensorfile import TensorSpec

CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
BASE_CONFIG = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 128,
    "initializer_range": 0.05,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
MOE_CONFIG = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
SINK_TOKEN = 256


class TinyModelSpec(NamedTuple):
    config_overrides: dict  # applied to BASE_CONFIG
    unit_count: int  # in the two layers


MODEL_TYPES = {
    "llama": TinyModelSpec({}, 14),
    "qwen2": TinyModelSpec({}, 14),
    "qwen3": TinyModelSpec({"head_dim": 32}, 14),
    "mistral": TinyModelSpec({"sliding_window": 16}, 14),
    "gemma2": TinyModelSpec({"head_dim": 32, "sliding_window": 16}, 14),
    "gemma3_text": TinyModelSpec(
        {"head_dim": 32, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}, 14
    ),
    "phi3": TinyModelSpec({}, 8),
    "lfm2": TinyModelSpec({"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128}, 12),
    "gpt2": TinyModelSpec({}, 8),
    "gptj": TinyModelSpec({"rotary_dim": 16}, 12),
    "falcon": TinyModelSpec({}, 8),
    "mixtral": TinyModelSpec(MOE_CONFIG, 32),
    "granitemoe": TinyModelSpec(MOE_CONFIG | {"residual_multiplier": 0.22, "logits_scaling": 2}, 32),
    "qwen3_moe": TinyModelSpec(MOE_CONFIG | {"moe_intermediate_size": 96, "head_dim": 32}, 32),
    "qwen2_moe": TinyModelSpec(
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 96,
            "shared_expert_intermediate_size": 64,
        },
        38,
    ),
}


def build_byte_tokenizer():
    """Build a tokenizer with one token per byte, CHAT_TEMPLATE, and token 256 as both BOS and EOS."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<s>", chat_template=CHAT_TEMPLATE
    )


def build_tiny_model(model_type="llama", **config_overrides):
    """Build a seeded BF16 model of `model_type` from BASE_CONFIG and `config_overrides`, with nonzero biases."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **BASE_CONFIG | config_overrides))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.to(torch.bfloat16)


def save_model(model, directory, **options):
    """Save `model` and the byte tokenizer, and return `directory`. `options` are passed to save_pretrained."""
    model.save_pretrained(directory, **options)
    build_byte_tokenizer().save_pretrained(directory)
    return directory


def save_tiny_model(model_type, directory, **config_overrides):
    """Build and save the model of `model_type` in MODEL_TYPES, and return `directory`."""
    save_model(build_tiny_model(model_type, **MODEL_TYPES[model_type].config_overrides | config_overrides), directory)
    if model_type == "gpt2":  # as on the hub, where the tensor names lack the base model's prefix
        path = directory / "model.safetensors"
        tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors, path, {"format": "pt"})
    return directory


def edit_json(path, **updates):
    """Set the keys `updates` in the JSON object at `path`, which is created if it is missing."""
    document = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(document | updates))


def add_custom_code(directory):
    """Add code and a pickle to the model in `directory`, wherever a loader searches for them.

    Returns:
        The path of a marker file that is created if any of them is executed.
    """
    marker_path = directory.parent / "ran"
    (directory / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (directory / name).write_text(f"open({str(marker_path)!r}, 'w')", encoding="utf-8")
    pickle_bytes = b"cio\nopen\n(V%b\nVw\ntR." % str(marker_path).encode("raw-unicode-escape")
    (directory / "pytorch_model.bin").write_bytes(pickle_bytes)
    classes = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForCausalLM"], "own.Class")
    edit_json(directory / "config.json", auto_map=classes)
    edit_json(directory / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Class", "own.Class"]})
    return marker_path


def add_to_hub_cache(model_directory, cache_directory):
    """Cache a model as `owner/tiny`, and return its snapshot directory. The hub's listing has an uncached README."""
    repository = cache_directory / "models--owner--tiny"
    commit = "0" * 40
    snapshot = repository / "snapshots" / commit
    names = [path.relative_to(model_directory).as_posix() for path in model_directory.rglob("*") if path.is_file()]
    for subdirectory in ("blobs", "refs", "trees"):
        (repository / subdirectory).mkdir(parents=True)
    for index, name in enumerate(names):
        link = snapshot / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(model_directory / name, repository / "blobs" / str(index)))
    (repository / "refs/main").write_text(commit)
    listing = {name: {"size": 1, "blob_id": commit} for name in [*names, "README.md"]}
    edit_json(repository / f"trees/{commit}.json", format_version=1, files=listing)
    return snapshot


def generate_prose(seed, word_count=1500):
    """Generate `word_count` random words, ten to a line. Texts with different seeds share no long n-gram."""
    generator = random.Random(seed)

    def generate_word():
        return "".join(generator.choice("abcdeéfghü") for _ in range(5))

    lines = (" ".join(generate_word() for _ in range(10)) for _ in range(word_count // 10))
    return "\n".join(lines) + "\n"


def build_bf16_inventory(shapes):
    """Build an inventory of BF16 matrices from `shapes` by name. Each matrix is a separate runtime module."""
    matrices = {name: Matrix(*shape, f"{name}.weight", 0, False, name, "layer") for name, shape in shapes.items()}
    return Inventory(matrices, {}, {f"{name}.weight": TensorSpec("BF16", shape) for name, shape in shapes.items()})


@torch.no_grad()
def build_attention_sink_model():
    """Build two layers in which SINK_TOKEN gets massive activations, and then receives most of the attention.

    As in real models, one large weight of `down_proj` writes them from a neuron that fires only on that token, and
    the sink's value vector is near zero only while they have the right magnitude.
    """
    sizes = {"hidden_size": 1536, "intermediate_size": 1536, "num_attention_heads": 4, "num_key_value_heads": 1}
    model = build_tiny_model(**sizes, head_dim=32, initializer_range=0.02, attention_bias=True).float()
    first_layer, second_layer = model.model.layers
    trigger_channel = 9
    massive_channel = 300
    neuron = 700
    embedding = model.model.embed_tokens.weight.mul_(10)
    embedding[:, trigger_channel] = 0
    embedding[SINK_TOKEN, trigger_channel] = 2 * 1536
    first_layer.self_attn.o_proj.weight[trigger_channel] = 0
    for projection in (first_layer.mlp.gate_proj, first_layer.mlp.up_proj):
        projection.weight[:, trigger_channel] = 0
        projection.weight[neuron, trigger_channel] = 1
    # The neuron outputs 1536, since the norm scales the trigger channel to the square root of that.
    first_layer.mlp.down_proj.weight[massive_channel, neuron] = 2
    attention = second_layer.self_attn
    attention.v_proj.weight[:, massive_channel] = torch.randn(32)
    attention.v_proj.weight[:, trigger_channel] = -attention.v_proj.weight[:, massive_channel]
    attention.k_proj.weight[15, trigger_channel] = 0.5  # the dimension that rotates most slowly with the position
    attention.q_proj.bias[15::32] = 3
    return model.bfloat16()
